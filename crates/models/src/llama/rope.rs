//! Rotary frequencies from the several ways in which a `config.json` states them.

use ashloom_core::nn::Rotary;
use ashloom_core::{Error, Result};
use serde_json::Value;

use super::LlamaConfig;
use crate::require;

pub(super) fn frequencies(config: &LlamaConfig) -> Result<Vec<f32>> {
    // transformers lets the older key win too.
    let settings =
        config.rope_scaling.as_ref().filter(|settings| !settings.is_empty()).or(config.rope_parameters.as_ref());
    let get = |key: &str| settings.and_then(|settings| settings.get(key)).filter(|value| !value.is_null());
    let positive = |key: &str, default: Option<f64>| {
        let number = get(key).map_or(default, Value::as_f64).filter(|number| *number > 0.0);
        number.ok_or_else(|| Error::Config(format!("the rotary settings need a positive number as `{key}`")))
    };
    require(positive("partial_rotary_factor", Some(1.0))? == 1.0, || {
        "`partial_rotary_factor` is not implemented; use a model that rotates whole heads".into()
    })?;
    let plain = Rotary::frequencies(config.head_size(), positive("rope_theta", config.rope_theta.or(Some(10_000.0)))?);

    let kind = get("rope_type").or(get("type"));
    match kind.map_or(Some("default"), Value::as_str) {
        Some("default") => Ok(plain),
        Some("linear") => {
            let factor = positive("factor", None)? as f32;
            Ok(plain.iter().map(|frequency| frequency / factor).collect())
        }
        // Slow pairs are stretched, fast ones kept, and those between blended.
        Some("llama3") => {
            let (factor, low, high) =
                (positive("factor", None)?, positive("low_freq_factor", None)?, positive("high_freq_factor", None)?);
            let original = positive("original_max_position_embeddings", Some(config.max_position_embeddings as f64))?;
            require(low < high, || "`low_freq_factor` must be less than `high_freq_factor`".into())?;
            let scaled = |frequency: f64| {
                let kept = ((original * frequency / std::f64::consts::TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            Ok(plain.iter().map(|&frequency| scaled(frequency.into()) as f32).collect())
        }
        _ => Err(Error::Config(format!(
            "the rotary scaling {} is not implemented; use `default`, `linear` or `llama3`",
            kind.unwrap_or(&Value::Null)
        ))),
    }
}
