//! Rotary positions (RoPE), from the several ways in which a `config.json` states them.
//!
//! Pair `i` of a head's values turns by `theta^(-2i / head_dim)` radians per position. To reach
//! past the context that a model was first trained on, a scaling slows some or all of the pairs by
//! a `factor`. The scalings differ in which pairs they slow. Each follows transformers'
//! `modeling_rope_utils.py`.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::rotary::Rotary;
use crate::{Error, Result};

/// The base and scaling of rotary positions, as the object `rope_parameters` or `rope_scaling` of a
/// `config.json` states them. The default states nothing, and so does not scale.
///
/// Its `rope_type` is `default`, `linear`, `dynamic`, `llama3` or `yarn`.
///
/// # Example
/// ```
/// # use ashloom_core::nn::RopeParameters;
/// // Heads of 64 values, first trained on 1,024 positions, now for 4,096.
/// let parameters = RopeParameters::yarn(4.0, 1024);
/// let rotary = parameters.rotary(64, 10_000.0, 4096)?;
/// assert!(parameters.attention_factor()? > 1.0);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RopeParameters(Map<String, Value>);

impl From<Map<String, Value>> for RopeParameters {
    fn from(object: Map<String, Value>) -> Self {
        Self(object)
    }
}

impl RopeParameters {
    /// Position interpolation: all pairs turn `factor` times as slowly.
    pub fn linear(factor: f64) -> Self {
        Self::default()
            .with("rope_type", "linear")
            .with("factor", factor)
    }

    /// Llama 3.1's scaling, for a model that was first trained on `original_len` positions.
    pub fn llama3(factor: f64, original_len: usize) -> Self {
        let bands = Self::yarn(factor, original_len)
            .with("low_freq_factor", 1.0)
            .with("high_freq_factor", 4.0);
        bands.with("rope_type", "llama3")
    }

    /// YaRN, for a model that was first trained on `original_len` positions.
    pub fn yarn(factor: f64, original_len: usize) -> Self {
        Self::linear(factor)
            .with("rope_type", "yarn")
            .with("original_max_position_embeddings", original_len)
    }

    /// Sets any other key, such as YaRN's `beta_fast`.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    /// What a `config.json` with both keys means: the older `rope_scaling` wins, as in transformers.
    pub fn of_config(
        rope_scaling: Option<&Map<String, Value>>,
        rope_parameters: Option<&Map<String, Value>>,
    ) -> Self {
        let stated = rope_scaling
            .filter(|scaling| !scaling.is_empty())
            .or(rope_parameters);
        Self(stated.cloned().unwrap_or_default())
    }

    /// The share of a head that is rotated: `partial_rotary_factor`, or else `default`.
    ///
    /// # Errors
    /// [`Error::Config`] if the stated share is not a positive number.
    pub fn rotated_share(&self, default: f64) -> Result<f64> {
        self.positive_or("partial_rotary_factor", default)
    }

    /// A rotation of `width` values, with the [attention factor](Self::attention_factor) applied to them.
    /// `theta` and `max_positions` count where the parameters state no base or original length.
    ///
    /// # Errors
    /// Those of [`RopeParameters::frequencies`] and [`RopeParameters::attention_factor`].
    pub fn rotary(&self, width: usize, theta: f64, max_positions: usize) -> Result<Rotary> {
        let frequencies = self.frequencies(width, theta, max_positions)?;
        Ok(Rotary::new(frequencies).with_amplitude(self.attention_factor()?))
    }

    /// The scaled frequencies of [`RopeParameters::rotary`].
    ///
    /// # Errors
    /// [`Error::Config`] if `width` is not an even number from 2 to 65,536, if the `rope_type` is
    /// not implemented, or if a number that the scaling needs is missing or out of range.
    pub fn frequencies(&self, width: usize, theta: f64, max_positions: usize) -> Result<Vec<f32>> {
        if !width.is_multiple_of(2) || !(2..=65_536).contains(&width) {
            return Err(Error::Config(format!(
                "rotary positions need an even number of values from 2 to 65,536, not {width}; change the size of a head"
            )));
        }
        let unscaled = Unscaled {
            head_dim: width,
            theta: self.positive_or("rope_theta", theta)?,
            context: self.positive_or("original_max_position_embeddings", max_positions as f64)?,
        };

        let mut frequencies = Rotary::frequencies(width, unscaled.theta);
        let rope_type = self.rope_type();
        match rope_type.as_str() {
            // Dynamic scaling begins past the model's positions, where sequences are refused.
            Some("default" | "dynamic") => {}
            Some("linear") => scale_linear(&mut frequencies, self)?,
            Some("llama3") => scale_llama3(&mut frequencies, self, &unscaled)?,
            Some("yarn") => scale_yarn(&mut frequencies, self, &unscaled)?,
            _ => {
                return Err(Error::Config(format!(
                    "the rotary scaling {rope_type} is not implemented; use `default`, `linear`, \
                     `dynamic`, `llama3` or `yarn`"
                )));
            }
        }
        Ok(frequencies)
    }

    /// What the rotated values of queries and keys are multiplied by: 1, unless YaRN sharpens attention.
    ///
    /// # Errors
    /// [`Error::Config`] if a number that YaRN needs is missing or out of range.
    pub fn attention_factor(&self) -> Result<f64> {
        if self.rope_type() == "yarn" {
            yarn_attention_factor(self)
        } else {
            Ok(1.0)
        }
    }

    fn rope_type(&self) -> Value {
        let stated = self.get("rope_type").or(self.get("type"));
        stated.cloned().unwrap_or_else(|| "default".into())
    }

    /// The value of `key`. A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn positive(&self, key: &str) -> Result<f64> {
        check_positive(key, self.get(key).and_then(Value::as_f64))
    }

    fn positive_or(&self, key: &str, default: f64) -> Result<f64> {
        match self.get(key) {
            Some(value) => check_positive(key, value.as_f64()),
            None => check_positive(key, Some(default)),
        }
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
fn scale_linear(frequencies: &mut [f32], settings: &RopeParameters) -> Result<()> {
    let factor = settings.positive("factor")?;
    for frequency in frequencies {
        *frequency = slowed(*frequency, factor, 0.0);
    }
    Ok(())
}

/// Llama 3.1's scaling. A pair that makes fewer than `low` turns over the original context is
/// slowed, one that makes more than `high` is kept, and those between are blended.
fn scale_llama3(
    frequencies: &mut [f32],
    settings: &RopeParameters,
    unscaled: &Unscaled,
) -> Result<()> {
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
fn scale_yarn(
    frequencies: &mut [f32],
    settings: &RopeParameters,
    unscaled: &Unscaled,
) -> Result<()> {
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
fn yarn_attention_factor(settings: &RopeParameters) -> Result<f64> {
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

fn check_positive(key: &str, number: Option<f64>) -> Result<f64> {
    match number {
        Some(number) if number > 0.0 => Ok(number),
        _ => Err(Error::Config(format!(
            "the rotary settings need a positive number as `{key}`"
        ))),
    }
}
