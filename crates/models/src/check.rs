//! Checks that the configurations of several models need.

use ashloom_core::nn::RopeParameters;
use ashloom_core::{Error, Result};

/// Refuses a size of zero, naming its key.
pub(crate) fn require_positive(sizes: &[(&str, usize)]) -> Result<()> {
    for &(key, size) in sizes {
        if size == 0 {
            return Err(Error::Config(format!("`{key}` is 0; give at least 1")));
        }
    }
    Ok(())
}

/// Refuses a size that is no multiple of another. Each comes with its key.
pub(crate) fn require_divides(
    (key, divisor): (&str, usize),
    (of_key, multiple): (&str, usize),
) -> Result<()> {
    if multiple.is_multiple_of(divisor) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "`{key}` ({divisor}) must divide `{of_key}` ({multiple}); change one"
    )))
}

/// Refuses an activation that is not among the `implemented` ones.
pub(crate) fn require_activation(key: &str, activation: &str, implemented: &[&str]) -> Result<()> {
    if implemented.contains(&activation) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "`{key}` is `{activation}`, which is not implemented; use `{}`",
        implemented[0]
    )))
}

/// Refuses a partial rotation, in a family that has none.
pub(crate) fn require_whole_heads(rope: &RopeParameters) -> Result<()> {
    if rope.rotated_share(1.0)? == 1.0 {
        return Ok(());
    }
    Err(Error::Config(
        "`partial_rotary_factor` is not implemented; use a model that rotates whole heads".into(),
    ))
}

/// Checks `layer_types`, and says for each layer whether it slides.
pub(crate) fn sliding_flags(
    layer_types: &[String],
    has_window: bool,
    layers: usize,
) -> Result<Vec<bool>> {
    let slides = |kind: &String| kind == "sliding_attention";
    let is_allowed = |kind: &String| kind == "full_attention" || (has_window && slides(kind));
    if layer_types.len() != layers || !layer_types.iter().all(is_allowed) {
        return Err(Error::Config(format!(
            "`layer_types` must list `full_attention`, or with a sliding window also \
             `sliding_attention`, for each of the {layers} layers; correct it"
        )));
    }
    Ok(layer_types.iter().map(slides).collect())
}
