//! Ashloom's checkpoint format, and the streaming of tensors to and from storage within a memory budget.
//!
//! `ashloom::store` exports what is meant for use, and introduces it.

#[cfg(target_endian = "big")]
compile_error!(
    "safetensors files are little-endian, and are read and written without swapping bytes"
);

mod budget;
mod checkpoint;
mod dtype;
mod error;
mod header;
mod location;
mod manifest;
mod published;
mod region;
mod series;
mod shard_file;
mod split;
pub mod storage;
mod stream;
mod writer;

pub use budget::{Budget, parse_size};
pub use checkpoint::Checkpoint;
pub use dtype::Dtype;
pub use error::{Error, Result};
pub use location::Location;
pub use manifest::{FileRecord, MANIFEST, Manifest, TensorRecord};
pub use published::{Published, write_published};
pub use region::Region;
pub use series::{Retention, Series};
pub use split::{SplitRule, balanced};
pub use writer::{Written, write_shard};

#[cfg(test)]
mod tests;
// For the fuzzer's harness, which the tests share.
#[cfg(test)]
extern crate self as ashloom_store;
