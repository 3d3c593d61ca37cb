//! Megatron's indexed dataset: bare tokens in a `.bin`, and an `.idx` that tells where each
//! sequence and document lies.
//!
//! The index has these fields, all little-endian:
//!
//! | offset | type | content |
//! |---|---|---|
//! | 0 | 17 bytes | the magic and the version |
//! | 17 | `u8` | the code of the tokens' type |
//! | 18 | `u64` | the number of sequences |
//! | 26 | `u64` | the number of document boundaries, which is one more than of documents |
//! | 34 | `i32` each | every sequence's length in tokens |
//! | | `i64` each | every sequence's offset in the `.bin`, in bytes |
//! | | `i64` each | every document's first sequence, and then the number of sequences |

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::partial::PartialFile;
use crate::{Error, Result};

const MAGIC_AND_VERSION: &[u8] = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0";
const SEQUENCE_COUNT_OFFSET: u64 = 18;
const BOUNDARY_COUNT_OFFSET: u64 = 26;
const HEADER_BYTES: u64 = 34;
/// A length is an `i32`, so a longer document becomes several sequences.
const MAX_SEQUENCE_LEN: u64 = if cfg!(test) { 1000 } else { 1 << 30 };
/// From this size of vocabulary on, tokens are written in 32 bits.
const MIN_VOCAB_FOR_32_BITS: usize = 65_500;

/// The size of one token id in a `.bin`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenWidth {
    Bits8,
    Bits16,
    Bits32,
    Bits64,
}

impl TokenWidth {
    pub(super) const ALL: [Self; 4] = [Self::Bits8, Self::Bits16, Self::Bits32, Self::Bits64];

    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Bits8 => 1,
            Self::Bits16 => 2,
            Self::Bits32 => 4,
            Self::Bits64 => 8,
        }
    }

    /// Megatron's code for `uint8`, `uint16`, `int32` or `int64`.
    fn code(self) -> u8 {
        match self {
            Self::Bits8 => 1,
            Self::Bits16 => 8,
            Self::Bits32 => 4,
            Self::Bits64 => 5,
        }
    }
}

/// What an index states about its `.bin`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct IndexSummary {
    pub width: TokenWidth,
    pub bin_bytes: u64,
}

/// Reads an index's header and its last sequence, which is all that a stream of tokens needs.
pub(super) fn read_index(path: &Path) -> io::Result<IndexSummary> {
    let mut file = File::open(path)?;
    let file_bytes = file.metadata()?.len();

    let [magic_and_version @ .., code] = read_at::<18>(&mut file, 0)?;
    let width = TokenWidth::ALL
        .into_iter()
        .find(|width| magic_and_version == MAGIC_AND_VERSION && code == width.code())
        .ok_or_else(|| io::Error::other("its header is not one of whole numbers"))?;

    let sequences = u64::from_le_bytes(read_at(&mut file, SEQUENCE_COUNT_OFFSET)?);
    let boundaries = u64::from_le_bytes(read_at(&mut file, BOUNDARY_COUNT_OFFSET)?);
    // The counts of a damaged file could overflow a `u64` here.
    let table_bytes = (4 + 8) * u128::from(sequences) + 8 * u128::from(boundaries);
    if u128::from(file_bytes - HEADER_BYTES) < table_bytes {
        return Err(io::Error::other("it is cut short"));
    }

    // The `.bin` ends where its last sequence does.
    let mut bin_bytes = 0;
    if let Some(last) = sequences.checked_sub(1) {
        let lengths_start = HEADER_BYTES;
        let offsets_start = lengths_start + 4 * sequences;
        let length = u32::from_le_bytes(read_at(&mut file, lengths_start + 4 * last)?);
        let offset = u64::from_le_bytes(read_at(&mut file, offsets_start + 8 * last)?);
        bin_bytes = offset.saturating_add(u64::from(length) * width.bytes());
    }
    Ok(IndexSummary { width, bin_bytes })
}

fn read_at<const N: usize>(file: &mut File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Writes the pair of files in constant memory. The `.bin` appears last, so a `.bin` that exists is
/// whole and has its index.
pub(super) struct MegatronWriter {
    bin: PartialFile,
    /// A scratch file with each sequence's length, from which the index is made at the end.
    lengths: PartialFile,
    prefix: PathBuf,
    width: TokenWidth,
    sequence_count: u64,
    /// The sequences that continue a long document rather than start one, in ascending order.
    continuations: Vec<u64>,
    /// The tokens that were written since the last document ended.
    document_len: u64,
    pub token_count: u64,
    /// Whether files at the prefix may hold other tokens, which is never so in the cache.
    pub replaces: bool,
}

impl MegatronWriter {
    /// Starts `PREFIX.bin`, after waiting for any other process that is writing the same file.
    pub(super) fn create(prefix: &Path, vocab_size: usize) -> Result<Self> {
        let width = if vocab_size < MIN_VOCAB_FOR_32_BITS {
            TokenWidth::Bits16
        } else {
            TokenWidth::Bits32
        };
        Ok(Self {
            bin: PartialFile::create(prefix.with_added_extension("bin"))?,
            lengths: PartialFile::create(prefix.with_added_extension("lengths"))?,
            prefix: prefix.to_owned(),
            width,
            sequence_count: 0,
            continuations: Vec::new(),
            document_len: 0,
            token_count: 0,
            replaces: false,
        })
    }

    pub(super) fn document_count(&self) -> u64 {
        self.sequence_count - self.continuations.len() as u64
    }

    /// Appends tokens to the current document.
    pub(super) fn extend(&mut self, tokens: &[u32]) -> Result<()> {
        self.document_len += tokens.len() as u64;
        self.token_count += tokens.len() as u64;

        let width = self.width.bytes() as usize;
        let mut bytes = Vec::with_capacity(tokens.len() * width);
        for &id in tokens {
            bytes.extend_from_slice(&u64::from(id).to_le_bytes()[..width]);
        }
        self.bin.write(&bytes)
    }

    /// Records the current document as one or more sequences. An empty document leaves no trace.
    pub(super) fn end_document(&mut self) -> Result<()> {
        while self.document_len > 0 {
            let length = self.document_len.min(MAX_SEQUENCE_LEN);
            self.lengths.write(&(length as u32).to_le_bytes())?;
            self.document_len -= length;
            self.sequence_count += 1;
            if self.document_len > 0 {
                self.continuations.push(self.sequence_count);
            }
        }
        Ok(())
    }

    /// Writes the index and gives both files their names. `is_durable` makes the files survive a
    /// power cut.
    pub(super) fn finish(mut self, is_durable: bool) -> Result<()> {
        let mut index = self.write_index()?;
        if is_durable {
            index.sync()?;
            self.bin.sync()?;
        }

        // A failed write must show before anything is replaced.
        index.flushed()?;
        self.bin.flushed()?;

        // An older `.bin` would otherwise lie beside the new index for a moment.
        if self.replaces {
            let _ = fs::remove_file(self.prefix.with_added_extension("bin"));
        }
        index.commit()?;
        self.bin.commit()
    }

    fn write_index(&mut self) -> Result<PartialFile> {
        let path = self.prefix.with_added_extension("idx");
        let mut index = PartialFile::create(path.clone())?;

        let boundary_count = self.document_count() + 1;
        index.write(MAGIC_AND_VERSION)?;
        index.write(&[self.width.code()])?;
        index.write(&self.sequence_count.to_le_bytes())?;
        index.write(&boundary_count.to_le_bytes())?;

        // The scratch file is read twice: to copy the lengths, and to sum them into offsets.
        let mut lengths = BufReader::new(self.lengths.flushed()?);
        let write_error = || Error::io("write", &path);

        lengths.rewind().map_err(write_error())?;
        for _ in 0..self.sequence_count {
            let length = read_u32(&mut lengths).map_err(write_error())?;
            index.write(&length.to_le_bytes())?;
        }

        lengths.rewind().map_err(write_error())?;
        let mut offset: u64 = 0;
        for _ in 0..self.sequence_count {
            let length = read_u32(&mut lengths).map_err(write_error())?;
            index.write(&offset.to_le_bytes())?;
            offset += u64::from(length) * self.width.bytes();
        }

        for sequence in 0..=self.sequence_count {
            let is_boundary = self.continuations.binary_search(&sequence).is_err();
            if is_boundary {
                index.write(&sequence.to_le_bytes())?;
            }
        }
        Ok(index)
    }
}

fn read_u32(reader: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    reader.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}

#[test]
fn a_long_document_becomes_several_sequences() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = MegatronWriter::create(&folder.path().join("a.b"), 70_000).unwrap();
    for len in [3, 0, 2500, 1000] {
        writer.extend(&vec![69_999; len]).unwrap();
        writer.end_document().unwrap();
    }
    writer.finish(true).unwrap();

    let counts = [5u64, 4].map(u64::to_le_bytes).concat();
    let lengths = [3u32, 1000, 1000, 500, 1000].map(u32::to_le_bytes).concat();
    let offsets = [0u64, 12, 4012, 8012, 10_012]
        .map(u64::to_le_bytes)
        .concat();
    let boundaries = [0u64, 1, 4, 5].map(u64::to_le_bytes).concat();
    let expected = [
        MAGIC_AND_VERSION,
        &[4],
        &counts,
        &lengths,
        &offsets,
        &boundaries,
    ];

    let index = folder.path().join("a.b.idx");
    assert_eq!(fs::read(&index).unwrap(), expected.concat());
    let summary = read_index(&index).unwrap();
    assert_eq!(summary.width, TokenWidth::Bits32);
    assert_eq!(summary.bin_bytes, 14_012);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
