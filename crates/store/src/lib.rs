//! Ashloom's checkpoint format, and the streaming of tensors to and from storage within a memory budget.
//!
//! `ashloom::store` exports what is meant for use, and introduces it.
//!
//! The format's words, from the largest thing to the smallest:
//!
//! | Word | Meaning | Module |
//! |---|---|---|
//! | series | The numbered checkpoints of one run | `series` |
//! | manifest | The file that lists a checkpoint's tensors and files | `manifest` |
//! | writer | A rank that saves; its safetensors files are its shard | `writer` |
//! | part | A slice of a tensor along one dimension, as tensor parallelism cuts it | `split` |
//! | share, piece | The range of a part's values that one writer saves, as ZeRO cuts it | `split` |
//! | entry | A piece, or a stretch of a long one, as one tensor of a file | `entry` |
//! | block | The bytes of an entry that one checksum covers | `shard_file` |
//!
//! Nothing that is read from storage is trusted: sizes and names are checked before they are used
//! to allocate, index or open.

#[cfg(target_endian = "big")]
compile_error!(
    "safetensors files are little-endian, and are read and written without swapping bytes"
);

mod budget;
mod checkpoint;
mod checksum;
mod dtype;
mod durable;
mod entry;
mod error;
mod header;
mod lease;
mod location;
mod manifest;
mod published;
mod region;
mod series;
mod shard_file;
mod shard_header;
mod shard_reader;
mod split;
pub mod storage;
mod stream;
mod writer;

pub use budget::{Budget, parse_size};
pub use checkpoint::Checkpoint;
pub use dtype::Dtype;
pub use error::{Error, Result};
#[doc(hidden)]
pub use lease::Lease;
pub use location::Location;
#[doc(hidden)]
pub use location::is_tagged_name;
pub use manifest::{Base, FileRecord, MANIFEST, Manifest, TensorRecord};
#[doc(hidden)]
pub use published::names as published_names;
#[doc(hidden)]
pub use published::write_single_file;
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
