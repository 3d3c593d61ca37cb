//! How a model is spread over ranks, as data.

use std::fmt;

use ashloom_core::Model;
use serde::{Deserialize, Serialize};

use crate::pipeline::Stages;
use crate::{Error, Result, ScheduleKind, tensor};

/// Without a stated micro-batch size, one holds about this many tokens: enough for full speed on a CPU.
const MICRO_BATCH_TOKENS: usize = 1024;

/// How a model is spread over `dp * tp * pp` ranks. It changes where work is done, never what is computed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Layout {
    /// Data parallelism: how many ranks divide the batch.
    pub dp: usize,
    /// Tensor parallelism: how many ranks divide each of `split_axes`.
    pub tp: usize,
    /// Pipeline parallelism: how many ranks divide the blocks.
    pub pp: usize,
    /// What data-parallel ranks shard: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights.
    pub zero: u8,
    /// How many data-parallel ranks share one sharded copy; by default all. It must divide `dp`.
    pub shard_group: Option<usize>,
    /// Whether tensor-parallel ranks also divide the positions, in blocks that allow it.
    pub sequence_parallel: bool,
    /// Whether blocks keep only their input, and run again in the backward pass.
    pub recompute: bool,
    /// The order of a pipeline's work.
    pub schedule: ScheduleKind,
    /// How many chunks of blocks each stage has under the interleaved schedule.
    pub interleave: usize,
    /// The number of blocks in each chunk; by default balanced by cost.
    pub blocks_per_chunk: Option<Vec<usize>>,
    /// The axes that tensor parallelism cuts.
    pub split_axes: Vec<String>,
}

/// A rank's place in a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Coordinates {
    pub dp: usize,
    pub tp: usize,
    pub stage: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self::new(1, 1, 1)
    }
}

impl Layout {
    /// A layout with no sharding, no recomputation and the 1F1B schedule.
    pub fn new(dp: usize, tp: usize, pp: usize) -> Self {
        Self {
            dp,
            tp,
            pp,
            zero: 0,
            shard_group: None,
            sequence_parallel: false,
            recompute: false,
            schedule: ScheduleKind::default(),
            interleave: 2,
            blocks_per_chunk: None,
            split_axes: ["heads", "kv_heads", "mlp", "vocab"]
                .map(String::from)
                .into(),
        }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.dp.saturating_mul(self.tp).saturating_mul(self.pp)
    }

    /// The number of chunks that the blocks are divided into. Chunk `c` runs on stage `c % pp`.
    pub fn chunks(&self) -> usize {
        self.pp
            .saturating_mul(if self.schedule == ScheduleKind::Interleaved {
                self.interleave
            } else {
                1
            })
    }

    /// Checks that the layout can run `model`.
    pub fn check(&self, model: &Model) -> Result<()> {
        for (name, size) in [
            ("dp", self.dp),
            ("tp", self.tp),
            ("pp", self.pp),
            ("interleave", self.interleave),
        ] {
            if size == 0 {
                return Err(Error::Layout(format!("{name} is 0; give at least 1")));
            }
        }
        if self.ranks() > 1 << 20 {
            return Err(Error::Layout(format!(
                "{self} has more than 2^20 ranks; use fewer"
            )));
        }
        if self.zero > 3 {
            return Err(Error::Layout(format!(
                "there is no ZeRO stage {}; use 0, 1, 2 or 3",
                self.zero
            )));
        }
        match self.shard_group {
            Some(_) if self.zero == 0 => {
                return Err(Error::Layout(
                    "shard_group needs sharding; set zero to 1, 2 or 3".into(),
                ));
            }
            Some(group) if !self.dp.is_multiple_of(group) => {
                return Err(Error::Layout(format!(
                    "shard_group {group} must divide dp {}; use {}",
                    self.dp,
                    divisors(self.dp)
                )));
            }
            _ => {}
        }
        tensor::check(self, model)?;
        Stages::new(self, model).map(drop)
    }

    /// Checks that the ranks and the schedule can divide a global batch, and returns the sequences per micro-batch:
    /// `wanted`, or else a size that saves memory and fills the pipeline.
    pub fn micro_batch_size(
        &self,
        batch: usize,
        seq_len: usize,
        wanted: Option<usize>,
    ) -> Result<usize> {
        self.check_seq_len(seq_len)?;
        if batch == 0 || !batch.is_multiple_of(self.dp) {
            let dp = self.dp;
            return Err(Error::Layout(format!(
                "dp {dp} cannot divide a batch of {batch}; use a batch that is a multiple of {dp}"
            )));
        }
        let local = batch / self.dp;
        let rounds = self.schedule.micro_batch_multiple(self.pp);
        if !local.is_multiple_of(rounds) {
            return Err(Error::Layout(format!(
                "the interleaved schedule needs a multiple of pp micro-batches; use a batch that is a multiple of {}",
                self.dp * rounds
            )));
        }
        let most = local / rounds;
        match wanted {
            Some(size) if most.is_multiple_of(size) => Ok(size),
            Some(size) => Err(Error::Layout(format!(
                "micro-batches of {size} cannot make up each data-parallel rank's {local} sequences{}; use {}",
                if rounds > 1 {
                    " in whole rounds of pp"
                } else {
                    ""
                },
                divisors(most)
            ))),
            None => {
                let fills_pipeline = if self.pp > 1 {
                    local / (2 * self.pp)
                } else {
                    local
                };
                let limit = fills_pipeline.min(MICRO_BATCH_TOKENS / seq_len.max(1));
                Ok((1..=limit)
                    .rev()
                    .find(|&size| most.is_multiple_of(size))
                    .unwrap_or(1))
            }
        }
    }

    pub(crate) fn check_seq_len(&self, seq_len: usize) -> Result<()> {
        if self.sequence_parallel && !seq_len.is_multiple_of(self.tp) {
            let tp = self.tp;
            return Err(Error::Layout(format!(
                "sequence parallelism cannot divide a sequence of {seq_len} among tp {tp}; use a multiple of {tp}"
            )));
        }
        Ok(())
    }

    /// How many ranks divide one copy of the optimizer's state.
    pub(crate) fn shards(&self) -> usize {
        if self.zero == 0 {
            1
        } else {
            self.shard_group.unwrap_or(self.dp)
        }
    }

    /// Tensor-parallel ranks are neighbours, since they communicate most; stages are farthest apart.
    pub(crate) fn rank_at(&self, at: Coordinates) -> usize {
        (at.stage * self.dp + at.dp) * self.tp + at.tp
    }

    pub(crate) fn coordinates(&self, rank: usize) -> Coordinates {
        Coordinates {
            tp: rank % self.tp,
            dp: rank / self.tp % self.dp,
            stage: rank / self.tp / self.dp,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "dp {} x tp {} x pp {}", self.dp, self.tp, self.pp)?;
        let options = [
            (self.zero > 0, format!("ZeRO {}", self.zero)),
            (self.pp > 1, self.schedule.to_string()),
            (self.sequence_parallel, "sequence parallel".into()),
            (self.recompute, "recompute".into()),
        ];
        options
            .iter()
            .filter(|(on, _)| *on)
            .try_for_each(|(_, option)| write!(f, ", {option}"))
    }
}

/// The divisors of `number` up to 4,096, for a message: `1, 2, 3 or 6`.
pub(crate) fn divisors(number: usize) -> String {
    let all: Vec<_> = (1..=number.min(4096))
        .filter(|&d| number.is_multiple_of(d))
        .map(|d| d.to_string())
        .collect();
    match all.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => "1".into(),
    }
}
