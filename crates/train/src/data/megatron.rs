//! Megatron's pair of files: bare tokens in a `.bin`, and where each sequence and document lies in an `.idx`.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::files::suffixed;
use super::partial::PartialFile;
use crate::{Error, Result};

/// The magic and the version.
const START: &[u8] = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0";
const HEADER_BYTES: u64 = 34;
/// Each type's code, and its bytes per token.
const TYPES: [(u8, u64); 2] = [(8, 2), (4, 4)];
/// A length is an `i32`, so a longer document becomes several sequences.
const LONGEST_SEQUENCE: u64 = if cfg!(test) { 1000 } else { 1 << 30 };

/// The bytes per token that an index states, and the size that its `.bin` must have.
pub(super) fn read_index(path: &Path) -> io::Result<(u64, u64)> {
    let mut file = File::open(path)?;
    let file_bytes = file.metadata()?.len();
    let mut number_at = |offset: u64, bytes: usize| {
        let mut number = [0; 8];
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut number[..bytes])
            .map(|()| u64::from_le_bytes(number))
    };
    let start = [
        number_at(0, 8)?.to_le_bytes(),
        number_at(8, 8)?.to_le_bytes(),
        number_at(16, 2)?.to_le_bytes(),
    ]
    .concat();
    let found = TYPES
        .into_iter()
        .find(|&(code, _)| start.starts_with(START) && start[START.len()] == code);
    let (_, token_bytes) =
        found.ok_or_else(|| io::Error::other("its header is not one of 16- or 32-bit tokens"))?;
    let (sequences, boundaries) = (number_at(18, 8)?, number_at(26, 8)?);
    if u128::from(file_bytes - HEADER_BYTES)
        < 12 * u128::from(sequences) + 8 * u128::from(boundaries)
    {
        return Err(io::Error::other("it is cut short"));
    }
    let Some(last) = sequences.checked_sub(1) else {
        return Ok((token_bytes, 0));
    };
    let (length, offset) = (
        number_at(HEADER_BYTES + 4 * last, 4)?,
        number_at(HEADER_BYTES + 4 * sequences + 8 * last, 8)?,
    );
    Ok((token_bytes, offset.saturating_add(length * token_bytes)))
}

/// Writes the pair in constant memory. The `.bin` appears last, so one that exists is whole.
pub(super) struct MegatronWriter {
    tokens: PartialFile,
    /// Scratch space for the sequences' lengths, which the index lists twice.
    lengths: PartialFile,
    prefix: PathBuf,
    kind: (u8, u64),
    sequences: u64,
    /// The sequences that do not start a document.
    continuations: Vec<u64>,
    /// Tokens of the document so far.
    open: u64,
    pub token_count: u64,
}

impl MegatronWriter {
    pub(super) fn create(prefix: &Path, vocab_size: usize) -> Result<Self> {
        Ok(Self {
            tokens: PartialFile::create(suffixed(prefix, "bin"))?,
            lengths: PartialFile::create(suffixed(prefix, "lengths"))?,
            prefix: prefix.to_owned(),
            kind: TYPES[usize::from(vocab_size >= 65_500)],
            sequences: 0,
            continuations: Vec::new(),
            open: 0,
            token_count: 0,
        })
    }

    pub(super) fn documents(&self) -> u64 {
        self.sequences - self.continuations.len() as u64
    }

    pub(super) fn extend(&mut self, tokens: &[u32]) -> Result<()> {
        (self.open, self.token_count) = (
            self.open + tokens.len() as u64,
            self.token_count + tokens.len() as u64,
        );
        self.tokens.write(&match self.kind.1 {
            2 => tokens
                .iter()
                .flat_map(|&token| (token as u16).to_le_bytes())
                .collect::<Vec<_>>(),
            _ => tokens
                .iter()
                .flat_map(|token| token.to_le_bytes())
                .collect(),
        })
    }

    pub(super) fn end_document(&mut self) -> Result<()> {
        while self.open > 0 {
            let length = self.open.min(LONGEST_SEQUENCE);
            self.lengths.write(&(length as u32).to_le_bytes())?;
            (self.open, self.sequences) = (self.open - length, self.sequences + 1);
            self.continuations
                .extend((self.open > 0).then_some(self.sequences));
        }
        Ok(())
    }

    /// `is_durable` makes the files survive a power cut.
    pub(super) fn finish(mut self, is_durable: bool) -> Result<()> {
        let (path, (code, token_bytes)) = (suffixed(&self.prefix, "idx"), self.kind);
        let mut index = PartialFile::create(path.clone())?;
        index.write(
            &[
                START,
                &[code],
                &self.sequences.to_le_bytes(),
                &(self.documents() + 1).to_le_bytes(),
            ]
            .concat(),
        )?;
        let mut lengths = BufReader::new(self.lengths.flushed()?);
        let mut for_each_length = |visit: &mut dyn FnMut([u8; 4]) -> Result<()>| {
            lengths.rewind().map_err(Error::io("write", &path))?;
            (0..self.sequences).try_for_each(|_| {
                let mut length = [0; 4];
                lengths
                    .read_exact(&mut length)
                    .map_err(Error::io("write", &path))
                    .and_then(|()| visit(length))
            })
        };
        for_each_length(&mut |length| index.write(&length))?;
        let mut end = 0;
        for_each_length(&mut |length| {
            let offset: u64 = end;
            end += u64::from(u32::from_le_bytes(length)) * token_bytes;
            index.write(&offset.to_le_bytes())
        })?;
        let mut boundaries = (0..=self.sequences)
            .filter(|sequence| self.continuations.binary_search(sequence).is_err());
        boundaries.try_for_each(|sequence| index.write(&sequence.to_le_bytes()))?;
        if is_durable {
            index.sync().and_then(|()| self.tokens.sync())?;
        }
        // Or an older one would for a moment lie beside the new index.
        let _ = fs::remove_file(suffixed(&self.prefix, "bin"));
        index.commit().and_then(|()| self.tokens.commit())
    }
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
    let wide = |numbers: &[u64]| {
        numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let lengths = [3u32, 1000, 1000, 500, 1000].map(u32::to_le_bytes).concat();
    let expected = [
        START,
        &[4],
        &wide(&[5, 4]),
        &lengths,
        &wide(&[0, 12, 4012, 8012, 10_012]),
        &wide(&[0, 1, 4, 5]),
    ];
    assert_eq!(
        fs::read(folder.path().join("a.b.idx")).unwrap(),
        expected.concat()
    );
    assert_eq!(
        read_index(&folder.path().join("a.b.idx")).unwrap(),
        (4, 14_012)
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
