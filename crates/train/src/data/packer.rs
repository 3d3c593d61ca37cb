//! Sequence packing: puts fine-tuning examples side by side in samples of one length.
//!
//! This is best-fit bin packing with a bounded number of open bins, so it takes one pass and
//! constant memory. An example is never divided between samples. [`super::packed`] describes the
//! file that is written.

use super::examples::ExampleEncoder;
use super::files::DataFile;
use super::meter::Watch;
use super::packed::{EXAMPLE_START, IGNORED_TARGET, Tally};
use super::partial::PartialFile;
use super::shapes::Example;
use crate::Result;

/// The most unfinished samples that an example can choose among.
const MAX_OPEN_SAMPLES: usize = 32;

/// Each position of padding is an example of its own, with no target.
const PADDING: Position = Position {
    input: EXAMPLE_START,
    target: IGNORED_TARGET,
};

/// Tokenizes and packs the examples in `files`, and writes the samples to `output`.
pub(super) fn pack(
    files: &[DataFile],
    encoder: &ExampleEncoder,
    seq_len: usize,
    output: &mut PartialFile,
    watch: &Watch,
) -> Result<()> {
    let mut packer = Packer {
        output,
        seq_len,
        open_samples: Vec::new(),
        tally: Tally::default(),
    };
    encoder.encode_all(files, watch, ExampleEncoder::encode, |example| {
        packer.add(&example)
    })?;
    packer.finish()
}

#[derive(Clone, Copy)]
struct Position {
    input: u32,
    target: u32,
}

struct Packer<'a> {
    output: &'a mut PartialFile,
    seq_len: usize,
    /// The samples that are not written yet, oldest first.
    open_samples: Vec<Vec<Position>>,
    tally: Tally,
}

impl Packer<'_> {
    fn add(&mut self, example: &Example) -> Result<()> {
        let Example { tokens, is_answer } = example;

        // Position `i` predicts token `i + 1`. Tokens after the last answer teach nothing, so the
        // index of the last answer token is the number of positions that the example needs.
        let needed_len = is_answer.iter().rposition(|&answer| answer).unwrap_or(0);
        let len = needed_len.min(self.seq_len);

        self.tally.examples += 1;
        if len < needed_len {
            self.tally.truncated += 1;
        }
        let has_target = (0..len).any(|i| is_answer[i + 1]);
        if !has_target {
            self.tally.dropped += 1;
            return Ok(());
        }

        let chosen = match self.fullest_with_room(len) {
            Some(index) => index,
            None => self.open_sample()?,
        };
        for i in 0..len {
            let start_bit = if i == 0 { EXAMPLE_START } else { 0 };
            let target = if is_answer[i + 1] {
                tokens[i + 1]
            } else {
                IGNORED_TARGET
            };
            self.open_samples[chosen].push(Position {
                input: tokens[i] | start_bit,
                target,
            });
        }
        Ok(())
    }

    /// The index of the fullest open sample that has room for `len` more positions.
    fn fullest_with_room(&self, len: usize) -> Option<usize> {
        (0..self.open_samples.len())
            .filter(|&index| self.open_samples[index].len() + len <= self.seq_len)
            .max_by_key(|&index| self.open_samples[index].len())
    }

    /// Opens an empty sample and returns its index. At the limit, the fullest sample makes way.
    fn open_sample(&mut self) -> Result<usize> {
        if self.open_samples.len() == MAX_OPEN_SAMPLES
            && let Some(fullest) = self.fullest_with_room(0)
        {
            self.write_sample(fullest)?;
        }
        self.open_samples.push(Vec::new());
        Ok(self.open_samples.len() - 1)
    }

    /// Closes an open sample: pads it to the sequence length and writes it.
    fn write_sample(&mut self, index: usize) -> Result<()> {
        let mut sample = self.open_samples.remove(index);
        sample.resize(self.seq_len, PADDING);
        self.tally.samples += 1;

        let bytes: Vec<u8> = sample
            .into_iter()
            .flat_map(|position| [position.input, position.target])
            .flat_map(u32::to_le_bytes)
            .collect();
        self.output.write(&bytes)
    }

    fn finish(mut self) -> Result<()> {
        while !self.open_samples.is_empty() {
            self.write_sample(0)?;
        }
        self.output.write(&self.tally.to_bytes())
    }
}
