//! The layers of a transformer.
//!
//! A layer is used in two steps. While the model is built, the layer declares its parameters in a
//! [`Scope`](crate::Scope). In each forward pass, the layer gets their values from the
//! [`Context`](crate::Context). Each example in this module shows both steps, for a batch of 2
//! sequences of 4 tokens.
//!
//! Layers take and return two kinds of value:
//!
//! - A *whole* value is a Burn tensor, `[batch, seq, features]`, with all of its features.
//! - A [`Split`](crate::Split) lies along an axis that tensor parallelism may cut, such as `heads`
//!   or `mlp`. A rank may hold only a shard of that axis.
//!
//! Each layer derives the collectives that it needs from its axes, so a model is written once for
//! every layout.
//!
//! For a mixture of experts, start at [`Moe`], and for linear attention at [`DeltaRule`].

mod activation;
mod attention;
mod delta_rule;
mod dropout;
mod embedding;
mod experts;
mod head_groups;
mod linear;
mod norm;
mod rope_scaling;
mod rotary;
mod score_terms;
mod short_conv;
mod stock;

pub use activation::{clamped_swiglu, exact_gelu, gelu, silu, swiglu};
pub use attention::Attention;
pub use delta_rule::{DeltaGates, DeltaRule};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use experts::{
    BalancingBias, Dispatched, ExpertLinear, Experts, Moe, MoeConfig, Router, RouterConfig, Routing,
};
pub use linear::{Linear, LinearConfig};
pub use norm::{LayerNorm, RmsNorm};
pub use rope_scaling::RopeParameters;
pub use rotary::Rotary;
pub use score_terms::ScoreTerms;
pub use short_conv::{ShortConv, ShortConvConfig};
pub use stock::Stock;
