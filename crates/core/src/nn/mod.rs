//! The layers of a transformer. Each derives whatever communication it needs from its axes.

mod activation;
mod attention;
mod dropout;
mod embedding;
mod linear;
mod norm;
mod rotary;
mod stock;

pub use activation::{gelu, swiglu};
pub use attention::Attention;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use linear::{Linear, LinearConfig};
pub use norm::{LayerNorm, RmsNorm};
pub use rotary::Rotary;
pub use stock::Stock;
