//! Where bytes are kept. Implement [`Storage`] to put checkpoints somewhere of your own.

#[cfg(feature = "s3")]
mod aws_profile;
mod buffer;
mod disk;
mod interface;
#[cfg(feature = "s3")]
mod s3;

pub use buffer::Buffer;
pub(crate) use buffer::PAGE;
pub(crate) use disk::Disk;
pub use interface::{FileSystem, Kind, ObjectStore, Sink, Source, Storage};
#[cfg(feature = "s3")]
pub(crate) use s3::S3;
