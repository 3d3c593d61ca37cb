//! The format's checksums, which are all XXH3-64.

use xxhash_rust::xxh3::xxh3_64;

/// A shard file's last entry: a checksum for each block of each other entry. The table comes last
/// so that a file can be written in one pass.
pub(crate) const CHECKSUMS: &str = "__checksums__";

/// The bytes of one checksum in that table.
pub(crate) const CHECKSUM_BYTES: usize = 8;

/// A checksum as a shard file stores it.
pub(crate) fn block_checksum(block: &[u8]) -> [u8; CHECKSUM_BYTES] {
    xxh3_64(block).to_le_bytes()
}

/// A checksum as the manifest stores it.
pub(crate) fn hex_checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// What the manifest records of a shard file. Through the table of block checksums, the digest
/// covers every byte of the file.
pub(crate) fn file_digest(header: &[u8], block_checksums: &[u8]) -> String {
    hex_checksum(&[header, block_checksums].concat())
}
