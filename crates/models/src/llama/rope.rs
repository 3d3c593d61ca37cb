//! What the rotary settings of a `config.json` mean for every block's attention.

use ashloom_core::Result;
use ashloom_core::nn::{RopeParameters, Rotary};

use super::config::FamilyConfig;
use crate::check::require_whole_heads;

pub(super) struct Rope {
    pub rotary: Rotary,
    /// Multiplies attention's scores: `1 / sqrt(head_dim)`, unless YaRN sharpens them.
    pub score_scale: f32,
}

impl Rope {
    pub(super) fn new<V>(config: &FamilyConfig<V>) -> Result<Self> {
        let parameters = RopeParameters::of_config(
            config.rope_scaling.as_ref(),
            config.rope_parameters.as_ref(),
        );
        require_whole_heads(&parameters)?;
        let head_dim = config.head_size();
        let theta = config.rope_theta.unwrap_or(10_000.0);
        let frequencies =
            parameters.frequencies(head_dim, theta, config.max_position_embeddings)?;

        // The attention factor multiplies both queries and keys, and so the scores twice.
        let attention_factor = parameters.attention_factor()?;
        let usual_scale = (head_dim as f32).sqrt().recip();
        Ok(Self {
            rotary: Rotary::new(frequencies),
            score_scale: (attention_factor * attention_factor) as f32 * usual_scale,
        })
    }
}
