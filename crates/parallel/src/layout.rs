//! How a model is spread over ranks, as data.
//!
//! Ranks form a grid with one dimension for each [`MeshAxis`]. This file knows nothing of models:
//! whether a layout suits one is checked in `plan/check.rs`.
//!
//! Data and context parallelism both give ranks different tokens for the same weights. So the grid
//! has one axis for the two, of `dp * cp` *data ranks*, over which gradients are summed and ZeRO
//! shards. Expert parallelism adds no ranks: each run of `ep` data ranks divides the experts.

use std::fmt;

use ashloom_core::Param;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The most ranks that a layout may have.
pub(crate) const MOST_RANKS: usize = 1 << 20;

/// Without a stated micro-batch size, one holds about this many tokens: enough for full speed on a CPU.
const MICRO_BATCH_TOKENS: usize = 1024;

/// How a model is spread over `dp * cp * tp * pp` ranks. It changes where work is done, never what is computed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias = "DeviceMesh")]
pub struct Layout {
    /// Data parallelism: how many ranks divide the batch.
    pub dp: usize,
    /// Tensor parallelism: how many ranks divide each of `split_axes`.
    pub tp: usize,
    /// Pipeline parallelism: how many ranks divide the blocks.
    pub pp: usize,
    /// Context parallelism: how many ranks divide the positions of each sequence.
    #[doc(alias = "ulysses")]
    pub cp: usize,
    /// Expert parallelism: how many of the `dp * cp` ranks divide one copy of the experts.
    pub ep: usize,
    /// What the `dp * cp` ranks shard: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights.
    #[doc(alias = "fsdp")]
    pub zero: u8,
    /// How many of those ranks share one sharded copy; by default all. It must divide `dp * cp`.
    #[doc(alias = "hsdp", alias = "hybrid_shard")]
    pub shard_group: Option<usize>,
    /// Whether tensor-parallel ranks also divide the positions, in blocks that allow it.
    pub sequence_parallel: bool,
    /// Whether blocks keep only their input, and run again in the backward pass.
    #[doc(alias = "activation_checkpointing", alias = "gradient_checkpointing")]
    pub recompute: bool,
    /// The order of a pipeline's work.
    pub schedule: ScheduleKind,
    /// How many chunks of blocks each stage has under the interleaved schedule.
    #[doc(alias = "virtual_pipeline")]
    pub interleave: usize,
    /// The number of blocks in each chunk; by default balanced by cost.
    pub blocks_per_chunk: Option<Vec<usize>>,
    /// The axes that tensor parallelism cuts.
    pub split_axes: Vec<String>,
}

/// A built-in pipeline schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ScheduleKind {
    /// All forward passes, then all backward passes. It holds every micro-batch's activations.
    Gpipe,
    /// Alternates forward and backward once the pipeline is full, and so holds at most `pp` micro-batches.
    #[default]
    #[serde(rename = "1f1b")]
    OneFOneB,
    /// 1F1B with several chunks per stage, which divides the idle time by their number.
    Interleaved,
    /// 1F1B with weight gradients put off to fill idle time (ZB-H1): a third of the idle time at the same peak memory.
    ZeroBubble,
}

impl ScheduleKind {
    /// What the number of micro-batches must be a multiple of.
    pub(crate) fn micro_batch_multiple(self, pp: usize) -> usize {
        if self == Self::Interleaved { pp } else { 1 }
    }
}

impl fmt::Display for ScheduleKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Gpipe => "gpipe",
            Self::OneFOneB => "1f1b",
            Self::Interleaved => "interleaved",
            Self::ZeroBubble => "zero-bubble",
        })
    }
}

/// A dimension of the grid of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MeshAxis {
    Pipeline,
    Data,
    Tensor,
}

/// A rank's place in the grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Coordinates {
    /// Among the `dp * cp` data ranks, where those of one context-parallel group are neighbours.
    pub data: usize,
    pub tp: usize,
    pub stage: usize,
}

impl Coordinates {
    /// The same place, but at `index` along `axis`.
    pub(crate) fn with(self, axis: MeshAxis, index: usize) -> Self {
        match axis {
            MeshAxis::Pipeline => Self {
                stage: index,
                ..self
            },
            MeshAxis::Data => Self {
                data: index,
                ..self
            },
            MeshAxis::Tensor => Self { tp: index, ..self },
        }
    }
}

/// Which of the data ranks hold a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holders {
    /// All of them.
    All,
    /// Every `ep`-th one holds the same experts.
    SameExperts,
}

/// How the data ranks that hold the same values divide the storing of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sharding {
    /// From one such rank to the next, among the data ranks.
    pub stride: usize,
    /// How many neighbouring holders divide one copy of the optimizer's state.
    pub shards: usize,
    /// How many holders store the same shard.
    pub replicas: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self::new(1, 1, 1)
    }
}

impl Layout {
    /// A layout with `cp` and `ep` 1, no sharding, no recomputation and the 1F1B schedule.
    pub fn new(dp: usize, tp: usize, pp: usize) -> Self {
        Self {
            dp,
            tp,
            pp,
            cp: 1,
            ep: 1,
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
        self.data_ranks()
            .saturating_mul(self.tp)
            .saturating_mul(self.pp)
    }

    /// The number of ranks that compute with the same weights on different tokens.
    pub(crate) fn data_ranks(&self) -> usize {
        self.dp.saturating_mul(self.cp)
    }

    /// The number of chunks that the blocks are divided into. Chunk `c` runs on stage `c % pp`.
    pub fn chunks(&self) -> usize {
        match self.schedule {
            ScheduleKind::Interleaved => self.pp.saturating_mul(self.interleave),
            _ => self.pp,
        }
    }

    /// Checks that the layout's own numbers agree with each other.
    pub(crate) fn check_sizes(&self) -> Result<()> {
        for (name, size) in [
            ("dp", self.dp),
            ("tp", self.tp),
            ("pp", self.pp),
            ("cp", self.cp),
            ("ep", self.ep),
            ("interleave", self.interleave),
        ] {
            if size == 0 {
                return Err(Error::Layout(format!("{name} is 0; give at least 1")));
            }
        }
        if self.ranks() > MOST_RANKS {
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

        let data_ranks = self.data_ranks();
        let data_name = if self.cp == 1 {
            format!("dp {}", self.dp)
        } else {
            format!("dp {} x cp {}", self.dp, self.cp)
        };
        if !data_ranks.is_multiple_of(self.ep) {
            let ep = self.ep;
            let dp_step = ep / greatest_common_divisor(ep, self.cp);
            return Err(Error::Layout(format!(
                "ep {ep} must divide {data_name}, whose ranks hold the experts; use dp {}, or ep {}",
                self.dp.next_multiple_of(dp_step),
                divisors(data_ranks)
            )));
        }
        match self.shard_group {
            Some(_) if self.zero == 0 => {
                return Err(Error::Layout(
                    "shard_group needs sharding; set zero to 1, 2 or 3".into(),
                ));
            }
            Some(group) if !data_ranks.is_multiple_of(group) => {
                return Err(Error::Layout(format!(
                    "shard_group {group} must divide {data_name}; use {}",
                    divisors(data_ranks)
                )));
            }
            _ => {}
        }
        Ok(())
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
        self.divide_batch(batch, seq_len.div_ceil(self.cp.max(1)), wanted)
    }

    /// [`Layout::micro_batch_size`] for sequences of which a rank holds `seq_len` tokens.
    pub(crate) fn divide_batch(
        &self,
        batch: usize,
        seq_len: usize,
        wanted: Option<usize>,
    ) -> Result<usize> {
        if batch == 0 || !batch.is_multiple_of(self.dp) {
            let dp = self.dp;
            return Err(Error::Layout(format!(
                "dp {dp} cannot divide a batch of {batch}; use a batch that is a multiple of {dp}"
            )));
        }

        let local_batch = batch / self.dp;
        let round = self.schedule.micro_batch_multiple(self.pp);
        if !local_batch.is_multiple_of(round) {
            return Err(Error::Layout(format!(
                "the interleaved schedule needs a multiple of pp micro-batches; use a batch that is a multiple of {}",
                self.dp * round
            )));
        }

        // Every possible size divides this one.
        let largest = local_batch / round;
        let Some(size) = wanted else {
            return Ok(self.default_micro_batch_size(local_batch, largest, seq_len));
        };
        if !largest.is_multiple_of(size) {
            let condition = if round > 1 {
                " in whole rounds of pp"
            } else {
                ""
            };
            return Err(Error::Layout(format!(
                "micro-batches of {size} cannot make up each data-parallel rank's {local_batch} sequences{condition}; use {}",
                divisors(largest)
            )));
        }
        Ok(size)
    }

    /// The largest divisor of `largest` that is small enough for memory and for the pipeline.
    fn default_micro_batch_size(
        &self,
        local_batch: usize,
        largest: usize,
        seq_len: usize,
    ) -> usize {
        let mut limit = local_batch.min(MICRO_BATCH_TOKENS / seq_len.max(1));
        if self.pp > 1 {
            // Two micro-batches for each stage keep a pipeline mostly busy.
            limit = limit.min(local_batch / (2 * self.pp));
        }
        (1..=limit)
            .rev()
            .find(|&size| largest.is_multiple_of(size))
            .unwrap_or(1)
    }

    pub(crate) fn check_seq_len(&self, seq_len: usize) -> Result<()> {
        if self.sequence_parallel && !seq_len.is_multiple_of(self.tp) {
            let tp = self.tp;
            return Err(Error::Layout(format!(
                "sequence parallelism cannot divide a sequence of {seq_len} among tp {tp}; use a multiple of {tp}"
            )));
        }

        let unit = if self.sequence_parallel { self.tp } else { 1 };
        let most_shards = seq_len / unit.max(1);
        if self.cp > most_shards.max(1) {
            let cp = self.cp;
            return Err(Error::Layout(format!(
                "cp {cp} cannot divide a sequence of {seq_len}; use cp {most_shards} or less, or at least {} tokens",
                cp.saturating_mul(unit)
            )));
        }
        Ok(())
    }

    /// The holders of `param`. Without expert parallelism, experts are held like all else.
    pub(crate) fn holders_of(&self, param: &Param) -> Holders {
        if self.ep > 1 && param.experts().is_some() {
            Holders::SameExperts
        } else {
            Holders::All
        }
    }

    /// The kinds of holders that there are.
    pub(crate) fn all_holders(&self) -> &'static [Holders] {
        if self.ep > 1 {
            &[Holders::All, Holders::SameExperts]
        } else {
            &[Holders::All]
        }
    }

    pub(crate) fn sharding(&self, holders: Holders) -> Sharding {
        let stride = match holders {
            Holders::All => 1,
            Holders::SameExperts => self.ep,
        };
        let group = match self.zero {
            0 => 1,
            _ => self.shard_group.unwrap_or(self.data_ranks()),
        };
        // Expert parallelism has divided the experts among some ranks of a shard group already.
        let shards = group / greatest_common_divisor(group, stride);
        Sharding {
            stride,
            shards,
            replicas: self.data_ranks() / stride / shards,
        }
    }

    /// The chunks that run on `stage`, in the order of the forward pass.
    pub(crate) fn chunks_on(&self, stage: usize) -> Vec<usize> {
        (stage..self.chunks()).step_by(self.pp).collect()
    }

    /// Tensor-parallel ranks are neighbours, since they communicate most; stages are farthest apart.
    pub(crate) fn rank_at(&self, at: Coordinates) -> usize {
        (at.stage * self.data_ranks() + at.data) * self.tp + at.tp
    }

    pub(crate) fn coordinates(&self, rank: usize) -> Coordinates {
        Coordinates {
            tp: rank % self.tp,
            data: rank / self.tp % self.data_ranks(),
            stage: rank / self.tp / self.data_ranks(),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "dp {}", self.dp)?;
        if self.cp != 1 {
            write!(f, " x cp {}", self.cp)?;
        }
        write!(f, " x tp {} x pp {}", self.tp, self.pp)?;
        if self.ep != 1 {
            write!(f, ", ep {}", self.ep)?;
        }
        if self.zero > 0 {
            write!(f, ", ZeRO {}", self.zero)?;
        }
        if self.pp > 1 {
            write!(f, ", {}", self.schedule)?;
        }
        if self.sequence_parallel {
            write!(f, ", sequence parallel")?;
        }
        if self.recompute {
            write!(f, ", recompute")?;
        }
        Ok(())
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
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
