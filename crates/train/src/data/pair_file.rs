//! A file of tokenized pairs of answers, written and read.
//!
//! Each pair is three lengths and then as many tokens: of the prompt, the chosen answer and the rejected one. All
//! these are `u32`. After the pairs come the offset of each, and a [`Tally`], as `u64`. All are little-endian.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ashloom_core::Sample;
use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use super::data_source::{DataSource, check_index, fingerprint_windows};
use super::examples::ExampleEncoder;
use super::files::DataFile;
use super::mapped;
use super::meter::Watch;
use super::pair::preference_pair;
use super::pair_encoder::TokenizedPair;
use super::partial::PartialFile;
use super::split::Split;
use crate::{Error, Result};

const TALLY_BYTES: usize = 40;

/// What became of the records.
#[derive(Clone, Copy, Default)]
struct Tally {
    kept: u64,
    /// Of those, the pairs that lost the end of an answer.
    truncated: u64,
    /// Of those, the pairs whose answers are the same within the sequence length.
    identical: u64,
    /// The pairs that have no token of an answer within the sequence length.
    dropped: u64,
    /// The bytes before the offsets.
    pair_bytes: u64,
}

/// Tokenizes the pairs in `files`, and writes them to `output`.
pub(super) fn write(
    files: &[DataFile],
    encoder: &ExampleEncoder,
    seq_len: usize,
    output: &mut PartialFile,
    watch: &Watch,
) -> Result<()> {
    let mut tally = Tally::default();
    let mut offsets = Vec::new();
    let add = |mut pair: TokenizedPair| {
        let is_truncated = pair.truncate(seq_len);
        if !pair.has_both_answers() {
            tally.dropped += 1;
            return Ok(());
        }
        tally.kept += 1;
        tally.truncated += u64::from(is_truncated);
        tally.identical += u64::from(pair.chosen == pair.rejected);

        let pieces = [pair.prompt, pair.chosen, pair.rejected];
        let lens = pieces.each_ref().map(|piece| piece.len() as u32);
        let bytes: Vec<u8> = lens
            .into_iter()
            .chain(pieces.concat())
            .flat_map(u32::to_le_bytes)
            .collect();
        offsets.extend(tally.pair_bytes.to_le_bytes());
        tally.pair_bytes += bytes.len() as u64;
        output.write(&bytes)
    };
    encoder.encode_all(files, watch, ExampleEncoder::encode_pair, add)?;

    output.write(&offsets)?;
    let counts = [
        tally.kept,
        tally.truncated,
        tally.identical,
        tally.dropped,
        tally.pair_bytes,
    ];
    output.write(&counts.map(u64::to_le_bytes).concat())
}

#[derive(Clone)]
pub(super) struct PairFile {
    map: Arc<Mmap>,
    tally: Tally,
    seq_len: usize,
    /// The file's pairs that this source serves: all of them, or one split.
    pairs: Range<u64>,
}

fn damaged() -> Error {
    Error::Input(
        "a file of pairs in the cache is damaged; delete the files that end in .pairs".into(),
    )
}

impl PairFile {
    pub(super) fn open(path: &Path, seq_len: usize) -> Result<Self> {
        let map = mapped::map(path)?;
        let (before_tally, tally_bytes) =
            map.split_last_chunk::<TALLY_BYTES>().ok_or_else(damaged)?;
        let count = |index: usize| u64::from_le_bytes(tally_bytes.as_chunks().0[index]);
        let tally = Tally {
            kept: count(0),
            truncated: count(1),
            identical: count(2),
            dropped: count(3),
            pair_bytes: count(4),
        };
        if tally
            .kept
            .saturating_mul(8)
            .saturating_add(tally.pair_bytes)
            != before_tally.len() as u64
        {
            return Err(damaged());
        }
        Ok(Self {
            map: Arc::new(map),
            tally,
            seq_len,
            pairs: 0..tally.kept,
        })
    }

    /// A line for the log on what became of the pairs. `name` is what messages call the data.
    pub(super) fn note(&self, name: &str) -> String {
        let Tally {
            kept,
            truncated,
            identical,
            dropped,
            ..
        } = self.tally;
        let prefix = if truncated + identical + dropped > 0 {
            "warning: "
        } else {
            ""
        };
        format!(
            "{prefix}kept {kept} pairs of {name}, of which {truncated} are truncated at {} tokens and {identical} have \
             identical answers; dropped {dropped} for having no answer within those tokens",
            self.seq_len
        )
    }

    /// One split of the whole file's pairs. An empty split is an error.
    pub(super) fn split(&self, split: Split, name: &str) -> Result<Self> {
        let pairs = split.range(self.tally.kept);
        if pairs.is_empty() {
            return Err(Error::Input(format!(
                "{} has no pair ({}); {} raise --seq-len",
                split.describe(name),
                self.note(name).replace("warning: ", ""),
                split.remedy()
            )));
        }
        Ok(Self {
            pairs,
            ..self.clone()
        })
    }

    /// The bytes of a range of the file's pairs, or `None` if the offsets are damaged.
    fn bytes_of(&self, pairs: Range<u64>) -> Option<&[u8]> {
        let (data, rest) = self.map.split_at(self.tally.pair_bytes as usize);
        let offsets = &rest.as_chunks().0[..self.tally.kept as usize];
        let offset = |pair: u64| {
            offsets
                .get(pair as usize)
                .map_or(data.len(), |&bytes| u64::from_le_bytes(bytes) as usize)
        };
        data.get(offset(pairs.start)..offset(pairs.end))
    }

    fn read(&self, pair: u64) -> Option<Sample> {
        let (words, _) = self.bytes_of(pair..pair + 1)?.as_chunks();
        let words: Vec<u32> = words.iter().copied().map(u32::from_le_bytes).collect();
        let (&[prompt_len, chosen_len, _], tokens) = words.split_first_chunk()?;
        let (prompt, answers) = tokens.split_at_checked(prompt_len as usize)?;
        let (chosen, rejected) = answers.split_at_checked(chosen_len as usize)?;
        preference_pair(prompt, chosen, rejected, self.seq_len)
    }
}

impl DataSource for PairFile {
    fn count(&self) -> u64 {
        self.pairs.end - self.pairs.start
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        check_index(self, index)?;
        self.read(self.pairs.start + index).ok_or_else(damaged)
    }

    fn fingerprint(&self) -> String {
        let (words, _) = self
            .bytes_of(self.pairs.clone())
            .unwrap_or_default()
            .as_chunks::<4>();
        let mut hash = Xxh3::new();
        for window in fingerprint_windows(words.len() as u64) {
            hash.update(words[window.start as usize..window.end as usize].as_flattened());
        }
        format!(
            "{} pairs with checksum {:016x}",
            self.count(),
            hash.digest()
        )
    }
}
