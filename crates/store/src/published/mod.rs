//! The weights of a Hugging Face folder: one safetensors file, or several with an index that maps
//! each tensor's name to its file. Every tensor is stored whole, and there are no checksums.

pub mod names;
mod pickle;
mod read;
mod tensor;
mod torch;
mod write;

pub use read::Published;
pub use write::write_published;
