//! Ashloom's checkpoint format, and the streaming of tensors to and from disk within a memory budget.
//!
//! A checkpoint is a folder of safetensors files and a [`Manifest`], written last. Each writer streams the pieces
//! that the manifest's rules give it ([`write_shard`]). A reader asks for any [`Region`] of any tensor
//! ([`Checkpoint::read`]), whatever the rules were, and a Hugging Face folder answers the same request
//! ([`Published::read`]).

#[cfg(target_endian = "big")]
compile_error!("safetensors files are little-endian, and are read and written without swapping bytes");

mod budget;
mod checkpoint;
mod dtype;
mod error;
mod file;
mod header;
mod manifest;
mod published;
mod region;
mod shard_file;
mod split;
mod writer;

pub use budget::Budget;
pub use checkpoint::Checkpoint;
pub use dtype::Dtype;
pub use error::{Error, Result};
pub use file::{sync_folder, write_atomically};
pub use manifest::{FileRecord, MANIFEST, Manifest, TensorRecord};
pub use published::Published;
pub use region::Region;
pub use split::{SplitRule, balanced};
pub use writer::write_shard;

#[cfg(test)]
mod tests;
