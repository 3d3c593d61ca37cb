//! The weights of a Hugging Face folder: one safetensors file, or several with an index that maps
//! each tensor's name to its file. Every tensor is stored whole, and there are no checksums. Tensors in fp8 or
//! MXFP4 are widened as they are read.

mod files;
mod fp8;
mod json;
mod mxfp4;
pub mod names;
mod pickle;
mod read;
mod tensor;
mod torch;
mod write;

pub use read::Published;
pub use write::{write_published, write_single_file};
