//! Rotary positions from the several ways in which a `config.json` states them.

use std::f64::consts::TAU;

use ashloom_core::nn::Rotary;
use ashloom_core::{Error, Result};
use serde_json::{Map, Value};

use super::FamilyConfig;
use crate::require;

pub(super) struct Rope {
    pub rotary: Rotary,
    /// Multiplies attention's scores.
    pub score_scale: f32,
}

#[derive(Clone, Copy)]
struct Settings<'a>(Option<&'a Map<String, Value>>);

impl<'a> Settings<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0?.get(key).filter(|value| !value.is_null())
    }

    fn positive(self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self
            .get(key)
            .map_or(default, Value::as_f64)
            .filter(|number| *number > 0.0);
        number.ok_or_else(|| {
            Error::Config(format!(
                "the rotary settings need a positive number as `{key}`"
            ))
        })
    }
}

pub(super) fn of<V>(config: &FamilyConfig<V>) -> Result<Rope> {
    // transformers lets the older key win too.
    let settings = Settings(
        config
            .rope_scaling
            .as_ref()
            .filter(|settings| !settings.is_empty())
            .or(config.rope_parameters.as_ref()),
    );
    require(
        settings.positive("partial_rotary_factor", Some(1.0))? == 1.0,
        || {
            "`partial_rotary_factor` is not implemented; use a model that rotates whole heads"
                .into()
        },
    )?;
    let (head_size, theta) = (
        config.head_size(),
        settings.positive("rope_theta", config.rope_theta.or(Some(10_000.0)))?,
    );
    let original = settings.positive(
        "original_max_position_embeddings",
        Some(config.max_position_embeddings as f64),
    )?;
    let mut frequencies = Rotary::frequencies(head_size, theta);
    // Slows each pair by the factor, but for the share of its frequency that `kept` gives.
    let mut stretch = |kept: &dyn Fn(usize, f64) -> f64| {
        let factor = settings.positive("factor", None)?;
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let kept = kept(pair, f64::from(*frequency)).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (kept + (1.0 - kept) / factor)) as f32;
        }
        Ok::<_, Error>(factor)
    };

    let (kind, mut amplitude) = (settings.get("rope_type").or(settings.get("type")), 1.0);
    match kind.map_or(Some("default"), Value::as_str) {
        // Dynamic scaling begins past the model's positions, where sequences are refused.
        Some("default" | "dynamic") => {}
        Some("linear") => drop(stretch(&|_, _| 0.0)?),
        Some("llama3") => {
            let (low, high) = (
                settings.positive("low_freq_factor", None)?,
                settings.positive("high_freq_factor", None)?,
            );
            require(low < high, || {
                "`low_freq_factor` must be less than `high_freq_factor`".into()
            })?;
            stretch(&|_, frequency| (original * frequency / TAU - low) / (high - low))?;
        }
        Some("yarn") => {
            let pair_turning = |turns: f64| {
                head_size as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln())
            };
            let mut first = pair_turning(settings.positive("beta_fast", Some(32.0))?);
            let mut last = pair_turning(settings.positive("beta_slow", Some(1.0))?);
            if settings.get("truncate") != Some(&Value::Bool(false)) {
                (first, last) = (first.floor(), last.ceil());
            }
            let (first, last) = (first.max(0.0), last.min(head_size as f64 - 1.0));
            let factor =
                stretch(&|pair, _| 1.0 - (pair as f64 - first) / (last - first).max(1e-3))?;
            let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
            let usual = match ["mscale", "mscale_all_dim"].map(|key| settings.positive(key, None)) {
                [Ok(own), Ok(all)] => growth(own) / growth(all),
                _ => growth(1.0),
            };
            amplitude = settings.positive("attention_factor", Some(usual))?;
        }
        _ => {
            return Err(Error::Config(format!(
                "the rotary scaling {} is not implemented; use `default`, `linear`, `dynamic`, `llama3` or `yarn`",
                kind.unwrap_or(&Value::Null)
            )));
        }
    }
    // The amplitude multiplies both queries and keys.
    let score_scale = (amplitude * amplitude) as f32 * (head_size as f32).sqrt().recip();
    Ok(Rope {
        rotary: Rotary::new(frequencies),
        score_scale,
    })
}
