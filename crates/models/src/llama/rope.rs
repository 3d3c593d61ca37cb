//! Rotary positions (RoPE), from the several ways in which a `config.json` states them.
//!
//! Pair `i` of a head's values turns by `theta^(-2i / head_dim)` radians per position. To reach
//! past the context that a model was first trained on, a scaling slows some or all of the pairs by
//! a `factor`. The scalings differ in which pairs they slow. Each follows transformers'
//! `modeling_rope_utils.py`.

use std::f64::consts::TAU;

use ashloom_core::nn::Rotary;
use ashloom_core::{Error, Result};
use serde_json::{Map, Value};

use super::config::FamilyConfig;

/// What the rotary settings mean for every block's attention.
pub(super) struct Rope {
    pub rotary: Rotary,
    /// Multiplies attention's scores: `1 / sqrt(head_dim)`, unless YaRN sharpens them.
    pub score_scale: f32,
}

impl Rope {
    pub(super) fn new<V>(config: &FamilyConfig<V>) -> Result<Self> {
        let settings = Settings::of(config);
        if settings.positive_or("partial_rotary_factor", 1.0)? != 1.0 {
            return Err(Error::Config(
                "`partial_rotary_factor` is not implemented; use a model that rotates whole heads"
                    .into(),
            ));
        }
        let max_positions = config.max_position_embeddings as f64;
        let unscaled = Unscaled {
            head_dim: config.head_size(),
            theta: settings.positive_or("rope_theta", config.rope_theta.unwrap_or(10_000.0))?,
            context: settings.positive_or("original_max_position_embeddings", max_positions)?,
        };

        let mut frequencies = Rotary::frequencies(unscaled.head_dim, unscaled.theta);
        let mut attention_factor = 1.0;
        let default_type = Value::from("default");
        let rope_type = settings.get("rope_type").or(settings.get("type"));
        let rope_type = rope_type.unwrap_or(&default_type);
        match rope_type.as_str() {
            // Dynamic scaling begins past the model's positions, where sequences are refused.
            Some("default" | "dynamic") => {}
            Some("linear") => scale_linear(&mut frequencies, settings)?,
            Some("llama3") => scale_llama3(&mut frequencies, settings, &unscaled)?,
            Some("yarn") => {
                scale_yarn(&mut frequencies, settings, &unscaled)?;
                attention_factor = yarn_attention_factor(settings)?;
            }
            _ => {
                return Err(Error::Config(format!(
                    "the rotary scaling {rope_type} is not implemented; use `default`, `linear`, \
                     `dynamic`, `llama3` or `yarn`"
                )));
            }
        }

        // The attention factor multiplies both queries and keys, and so the scores twice.
        let usual_scale = (unscaled.head_dim as f32).sqrt().recip();
        Ok(Self {
            rotary: Rotary::new(frequencies),
            score_scale: (attention_factor * attention_factor) as f32 * usual_scale,
        })
    }
}

/// The rotation that the model was first trained with.
struct Unscaled {
    head_dim: usize,
    theta: f64,
    /// The length of the sequences in that training.
    context: f64,
}

/// Position interpolation: every pair is slowed.
fn scale_linear(frequencies: &mut [f32], settings: Settings) -> Result<()> {
    let factor = settings.positive("factor")?;
    for frequency in frequencies {
        *frequency = slowed(*frequency, factor, 0.0);
    }
    Ok(())
}

/// Llama 3.1's scaling. A pair that makes fewer than `low` turns over the original context is
/// slowed, one that makes more than `high` is kept, and those between are blended.
fn scale_llama3(frequencies: &mut [f32], settings: Settings, unscaled: &Unscaled) -> Result<()> {
    let low = settings.positive("low_freq_factor")?;
    let high = settings.positive("high_freq_factor")?;
    if low >= high {
        return Err(Error::Config(
            "`low_freq_factor` must be less than `high_freq_factor`".into(),
        ));
    }

    let factor = settings.positive("factor")?;
    for frequency in frequencies {
        let turns = unscaled.context * f64::from(*frequency) / TAU;
        let kept = (turns - low) / (high - low);
        *frequency = slowed(*frequency, factor, kept);
    }
    Ok(())
}

/// YaRN. The blend is linear in the pair's index: from the pair that makes `beta_fast` turns over
/// the original context, which is kept, to the pair that makes `beta_slow`, which is slowed.
fn scale_yarn(frequencies: &mut [f32], settings: Settings, unscaled: &Unscaled) -> Result<()> {
    let head_dim = unscaled.head_dim as f64;
    let pair_with_turns = |turns: f64| {
        head_dim * (unscaled.context / (turns * TAU)).ln() / (2.0 * unscaled.theta.ln())
    };
    let mut first = pair_with_turns(settings.positive_or("beta_fast", 32.0)?);
    let mut last = pair_with_turns(settings.positive_or("beta_slow", 1.0)?);
    if settings.get("truncate") != Some(&Value::Bool(false)) {
        first = first.floor();
        last = last.ceil();
    }
    let first = first.max(0.0);
    let last = last.min(head_dim - 1.0);

    let factor = settings.positive("factor")?;
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let ramp = (pair as f64 - first) / (last - first).max(1e-3);
        *frequency = slowed(*frequency, factor, 1.0 - ramp);
    }
    Ok(())
}

/// What YaRN multiplies queries and keys by, to keep attention as sharp over a longer context.
fn yarn_attention_factor(settings: Settings) -> Result<f64> {
    let factor = settings.positive("factor")?;
    let growth = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();

    let mscale = settings.positive("mscale");
    let mscale_all_dim = settings.positive("mscale_all_dim");
    let default = match (mscale, mscale_all_dim) {
        (Ok(mscale), Ok(mscale_all_dim)) => growth(mscale) / growth(mscale_all_dim),
        _ => growth(1.0),
    };
    settings.positive_or("attention_factor", default)
}

/// A blend from `frequency / factor`, where `kept` is 0 or less, to `frequency` at 1 or more.
fn slowed(frequency: f32, factor: f64, kept: f64) -> f32 {
    let kept = kept.clamp(0.0, 1.0);
    (f64::from(frequency) * (kept + (1.0 - kept) / factor)) as f32
}

/// The object `rope_scaling` or `rope_parameters`, if the configuration has either.
#[derive(Clone, Copy)]
struct Settings<'a>(Option<&'a Map<String, Value>>);

impl<'a> Settings<'a> {
    /// Where both objects are given, the older `rope_scaling` wins, as it does in transformers.
    fn of<V>(config: &'a FamilyConfig<V>) -> Self {
        match &config.rope_scaling {
            Some(scaling) if !scaling.is_empty() => Self(Some(scaling)),
            _ => Self(config.rope_parameters.as_ref()),
        }
    }

    /// A null counts as absent.
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0?.get(key).filter(|value| !value.is_null())
    }

    fn positive(self, key: &str) -> Result<f64> {
        check_positive(key, self.get(key).and_then(Value::as_f64))
    }

    fn positive_or(self, key: &str, default: f64) -> Result<f64> {
        match self.get(key) {
            Some(value) => check_positive(key, value.as_f64()),
            None => check_positive(key, Some(default)),
        }
    }
}

fn check_positive(key: &str, number: Option<f64>) -> Result<f64> {
    match number {
        Some(number) if number > 0.0 => Ok(number),
        _ => Err(Error::Config(format!(
            "the rotary settings need a positive number as `{key}`"
        ))),
    }
}
