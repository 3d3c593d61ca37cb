//! Examples for fine-tuning, packed into samples of one length.
//!
//! The file holds two little-endian `u32` for each position, its input and its target, and then three `u64`: the
//! [`Tally`].

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ashloom_core::Sample;
use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use super::batches::map_in_order;
use super::examples::{Example, ExampleEncoder};
use super::files::DataFile;
use super::meter::Meter;
use super::partial::PartialFile;
use super::{DataSource, Part, mapped, probes, records};
use crate::{Error, Result};

/// Set in the input of an example's first position.
const STARTS: u32 = 1 << 31;
const MASKED: u32 = u32::MAX;
const POSITION_BYTES: usize = 8;
const TALLY_BYTES: usize = 24;
/// An example goes to the fullest of this many unfinished samples that has room for it.
const OPEN_SAMPLES: usize = 32;

#[derive(Default)]
struct Tally {
    examples: u64,
    truncated: u64,
    /// Those with no answer token, at least within the sequence length.
    dropped: u64,
}

struct Packer<'a> {
    file: &'a mut PartialFile,
    seq_len: usize,
    open: Vec<Vec<[u32; 2]>>,
    tally: Tally,
}

/// Writes the examples of `files` to `file`.
pub(super) fn pack(
    files: &[DataFile],
    encoder: &ExampleEncoder,
    seq_len: usize,
    file: &mut PartialFile,
    is_shown: bool,
) -> Result<()> {
    let meter = Meter::default();
    let mut show_progress = meter.display(files, is_shown);
    let mut all = files.iter().flat_map(|file| {
        records::open(file, &records::OF_EXAMPLES, &meter)
            .unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    });
    let next = || {
        show_progress();
        Ok(all
            .next()
            .transpose()?
            .map(|record| (record.bytes, record))
            .map(|(bytes, record)| (record, bytes)))
    };
    let mut packer = Packer {
        file,
        seq_len,
        open: Vec::new(),
        tally: Tally::default(),
    };
    map_in_order(
        next,
        |record| encoder.encode(&record),
        |example| packer.add(&example),
    )?;
    while !packer.open.is_empty() {
        packer.close(0)?;
    }
    let Tally {
        examples,
        truncated,
        dropped,
    } = packer.tally;
    file.write(
        &[examples, truncated, dropped]
            .map(u64::to_le_bytes)
            .concat(),
    )
}

impl Packer<'_> {
    fn add(&mut self, Example { tokens, is_answer }: &Example) -> Result<()> {
        // What follows the last answer teaches nothing.
        let needed = is_answer
            .iter()
            .rposition(|&is_answer| is_answer)
            .unwrap_or(0);
        let len = needed.min(self.seq_len);
        self.tally.examples += 1;
        self.tally.truncated += u64::from(len < needed);
        if !(1..=len).any(|at| is_answer[at]) {
            self.tally.dropped += 1;
            return Ok(());
        }
        let fullest = |open: &[Vec<_>], room: usize| {
            (0..open.len())
                .filter(|&at| open[at].len() + room <= self.seq_len)
                .max_by_key(|&at| open[at].len())
        };
        let (fitting, fullest) = (fullest(&self.open, len), fullest(&self.open, 0));
        if let Some(fullest) =
            fullest.filter(|_| fitting.is_none() && self.open.len() == OPEN_SAMPLES)
        {
            self.close(fullest)?;
        }
        let chosen = fitting.unwrap_or_else(|| {
            self.open.push(Vec::new());
            self.open.len() - 1
        });
        self.open[chosen].extend((0..len).map(|at| {
            [
                tokens[at] | if at == 0 { STARTS } else { 0 },
                if is_answer[at + 1] {
                    tokens[at + 1]
                } else {
                    MASKED
                },
            ]
        }));
        Ok(())
    }

    fn close(&mut self, index: usize) -> Result<()> {
        let mut sample = self.open.remove(index);
        sample.resize(self.seq_len, [STARTS, MASKED]);
        self.file.write(
            &sample
                .into_iter()
                .flatten()
                .flat_map(u32::to_le_bytes)
                .collect::<Vec<_>>(),
        )
    }
}

#[derive(Clone)]
pub(super) struct PackedExamples {
    map: Arc<Mmap>,
    seq_len: usize,
    samples: Range<u64>,
}

impl PackedExamples {
    pub(super) fn open(path: &Path, seq_len: usize) -> Result<Self> {
        let (map, sample_bytes) = (mapped::map(path)?, seq_len * POSITION_BYTES);
        let Some(bytes) = map
            .len()
            .checked_sub(TALLY_BYTES)
            .filter(|bytes| bytes.is_multiple_of(sample_bytes))
        else {
            return Err(Error::Input(format!(
                "{} in the cache is damaged; delete it",
                path.display()
            )));
        };
        Ok(Self {
            map: Arc::new(map),
            seq_len,
            samples: 0..(bytes / sample_bytes) as u64,
        })
    }

    /// How the examples of the data called `name` fitted.
    pub(super) fn note(&self, name: &str) -> String {
        let tally = self.map[self.map.len() - TALLY_BYTES..].as_chunks().0;
        let [examples, truncated, dropped] = [0, 1, 2].map(|at| u64::from_le_bytes(tally[at]));
        format!(
            "{}packed the {examples} examples of {name} into {} samples; {truncated} truncated at {} tokens, \
             {dropped} left out for having no answer within them",
            if truncated + dropped > 0 {
                "warning: "
            } else {
                ""
            },
            self.samples.end,
            self.seq_len
        )
    }

    /// A part of the samples, which must not be empty.
    pub(super) fn part(&self, part: Part, name: &str) -> Result<Self> {
        let samples = part.of(self.samples.end);
        if samples.is_empty() {
            let ((what, remedy), note) = (
                part.describe(name),
                self.note(name).replace("warning: ", ""),
            );
            return Err(Error::Input(format!(
                "{what} has no sample ({note}); {remedy} change --seq-len"
            )));
        }
        Ok(Self {
            samples,
            ..self.clone()
        })
    }

    fn positions(&self, range: Range<u64>) -> &[u8] {
        let start = self.samples.start as usize * self.seq_len + range.start as usize;
        mapped::window(
            &self.map,
            start * POSITION_BYTES,
            (range.end - range.start) as usize * POSITION_BYTES,
        )
    }
}

impl DataSource for PackedExamples {
    fn count(&self) -> u64 {
        self.samples.end - self.samples.start
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        super::check_index(self, index)?;
        let (len, mut documents) = (self.seq_len as u64, Vec::new());
        let words: Vec<_> = self
            .positions(index * len..(index + 1) * len)
            .as_chunks()
            .0
            .iter()
            .map(|word| u32::from_le_bytes(*word))
            .collect();
        let position = |&[input, target]: &[u32; 2]| {
            documents.push(
                documents
                    .last()
                    .map_or(0, |last| last + u32::from(input & STARTS != 0)),
            );
            (input & !STARTS, (target != MASKED).then_some(target))
        };
        let (inputs, targets) = words.as_chunks().0.iter().map(position).unzip();
        let mut sample = Sample::new(inputs, targets);
        sample.documents = Some(documents);
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        probes(self.count() * self.seq_len as u64)
            .for_each(|window| hash.update(self.positions(window)));
        format!(
            "{} packed samples with checksum {:016x}",
            self.count(),
            hash.digest()
        )
    }
}
