//! The weights of a Hugging Face folder.

mod read;
mod write;

pub use read::Published;
pub use write::write_published;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
