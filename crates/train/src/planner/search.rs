//! Goes through every layout of some number of ranks, and estimates each.

use ashloom_core::Param;
use ashloom_parallel::estimate::{Estimate, Estimator, Memory, Workload};
use ashloom_parallel::{Layout, ScheduleKind, Training};

use super::options::PlanOptions;
use super::table::Candidate;
use crate::config::RunConfig;
use crate::source::ModelSource;

/// Memory that a process takes whatever it trains: its code, its threads and its data.
pub(crate) const PROCESS_BYTES: u64 = 36 << 20;

/// Context parallelism is tried only where it leaves each rank at least this many tokens of a sequence.
const LEAST_CONTEXT_SHARD: usize = 1024;

/// The chunks on each stage that are tried under the interleaved schedule.
const INTERLEAVES: [usize; 3] = [2, 3, 4];

/// Under hybrid sharding, the numbers of machines that are tried for one sharded copy.
const MACHINES_PER_COPY: [usize; 3] = [1, 8, 64];

/// A GPU is at full speed with about this many tokens in a micro-batch.
const GPU_MICRO_BATCH_TOKENS: usize = 8192;

/// One way to run.
pub(crate) struct Found {
    pub layout: Layout,
    pub micro_batch: usize,
    pub estimate: Estimate,
}

impl Found {
    /// The memory of the rank that needs most, as a process of its own.
    pub(super) fn peak(&self) -> Memory {
        let largest = self
            .estimate
            .stages
            .iter()
            .max_by_key(|memory| memory.total);
        let mut memory = largest.copied().unwrap_or_default();
        memory.total += PROCESS_BYTES;
        memory
    }

    /// What to give `ashloom train`.
    pub(crate) fn flags(&self) -> String {
        let Layout {
            dp,
            tp,
            pp,
            cp,
            ep,
            zero,
            schedule,
            ..
        } = self.layout;
        let mut flags = format!(
            "--dp {dp} --tp {tp} --pp {pp} --micro-batch {}",
            self.micro_batch
        );
        if cp > 1 {
            flags += &format!(" --cp {cp}");
        }
        if ep > 1 {
            flags += &format!(" --ep {ep}");
        }
        if zero > 0 {
            flags += &format!(" --zero {zero}");
        }
        if pp > 1 {
            flags += &format!(" --schedule {schedule}");
        }
        if self.layout.sequence_parallel {
            flags += " --sequence-parallel";
        }
        if self.layout.recompute {
            flags += " --recompute";
        }
        if let Some(group) = self.layout.shard_group {
            flags += &format!(" --set parallel.shard_group={group}");
        }
        if schedule == ScheduleKind::Interleaved
            && self.layout.interleave != Layout::default().interleave
        {
            flags += &format!(" --set parallel.interleave={}", self.layout.interleave);
        }
        flags
    }
}

pub(crate) struct Search<'a> {
    source: &'a ModelSource,
    config: &'a RunConfig,
    options: PlanOptions,
    pub estimator: Estimator<'a>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(
        source: &'a ModelSource,
        config: &'a RunConfig,
        training: &'a [Option<Training>],
    ) -> Self {
        Self::with_options(source, config, training, PlanOptions::default())
    }

    pub(super) fn with_options(
        source: &'a ModelSource,
        config: &'a RunConfig,
        training: &'a [Option<Training>],
        options: PlanOptions,
    ) -> Self {
        let model = source.model();
        let run = &config.run;
        let work = Workload {
            model,
            training,
            batch: run.batch,
            seq_len: config.seq_len(model),
            precision: run.precision,
            is_on_cpu: run.device.is_cpu(),
            has_graphs: run.graphs,
            is_exact: run.exact,
            budget: config.checkpoint.memory_budget.bytes(),
            hardware: options.hardware_for(config),
        };
        Self {
            source,
            config,
            options,
            estimator: Estimator::new(work),
        }
    }

    /// Every way to run on `ranks` ranks, fastest first.
    pub(crate) fn all(&mut self, ranks: usize) -> Vec<Found> {
        let mut found = Vec::new();
        for sizes in self.ways_to_divide(ranks) {
            for layout in self.with_schedules(&sizes) {
                self.add_variants(layout, &mut found);
            }
        }
        // Times within a thousandth count as equal, and then the simpler layout, which came first, wins.
        found.sort_by_key(|found| (found.estimate.seconds.ln() * 1000.0).floor() as i64);
        found
    }

    pub(super) fn candidate(&self, found: Found) -> Candidate {
        Candidate {
            flags: found.flags(),
            memory: found.peak(),
            micro_batch: found.micro_batch,
            step_seconds: found.estimate.seconds,
            communication_bytes: found.estimate.communication_bytes,
            pipeline_idle: found.estimate.idle,
            checkpoint_bytes: self.estimator.checkpoint_bytes(),
            layout: found.layout,
        }
    }

    /// A plain layout for each `dp`, `cp`, `tp`, `pp` and `ep` that is worth trying.
    fn ways_to_divide(&self, ranks: usize) -> Vec<Layout> {
        let stated = &self.config.parallel;
        let model = self.source.model();
        let factors = |key, stated: usize, of: usize, usual: Vec<usize>| {
            let mut values = self.options.values(key, stated, usual);
            values.retain(|&value| value > 0 && of.is_multiple_of(value));
            values
        };
        let experts: Vec<usize> = match model.experts() {
            Some(count) if !self.config.run.exact => divisors(count).collect(),
            _ => vec![1],
        };

        let mut layouts = Vec::new();
        for tp in factors("tp", stated.tp, ranks, divisors(ranks).collect()) {
            for pp in factors(
                "pp",
                stated.pp,
                ranks / tp,
                (1..=model.block_count()).collect(),
            ) {
                let data_ranks = ranks / tp / pp;
                for cp in factors(
                    "cp",
                    stated.cp,
                    data_ranks,
                    (1..=self.most_cp(tp)).collect(),
                ) {
                    for ep in factors("ep", stated.ep, data_ranks, experts.clone()) {
                        let mut layout = Layout::new(data_ranks / cp, tp, pp);
                        layout.cp = cp;
                        layout.ep = ep;
                        layout.split_axes.clone_from(&stated.split_axes);
                        layouts.push(layout);
                    }
                }
            }
        }
        if self.options.fixed.contains("dp") {
            layouts.retain(|layout| layout.dp == stated.dp);
        }
        layouts
    }

    fn most_cp(&self, tp: usize) -> usize {
        if self.config.run.graphs {
            return 1;
        }
        // With more ranks than heads, some would have nothing to do in attention.
        let model = self.source.model();
        let mut axes = model.params().iter().flat_map(Param::axes);
        let heads = axes
            .find(|axis| axis.name() == "heads")
            .map_or(1, |axis| axis.size());
        (heads / tp)
            .min(self.config.seq_len(model) / LEAST_CONTEXT_SHARD)
            .max(1)
    }

    /// A layout of these `sizes` for each schedule that is worth trying.
    fn with_schedules(&self, sizes: &Layout) -> Vec<Layout> {
        let &Layout { dp, tp, pp, .. } = sizes;
        let stated = &self.config.parallel;
        let run = &self.config.run;
        if !run.batch.is_multiple_of(dp) || (run.graphs && tp > 1) {
            return Vec::new();
        }

        let mut plain = sizes.clone();
        let can_split_sequence =
            tp > 1 && self.config.seq_len(self.source.model()).is_multiple_of(tp);
        plain.sequence_parallel = self.options.values(
            "sequence_parallel",
            stated.sequence_parallel,
            [can_split_sequence],
        )[0];
        if self.options.fixed.contains("blocks_per_chunk") {
            plain.blocks_per_chunk.clone_from(&stated.blocks_per_chunk);
        }

        // GPipe is never better than 1F1B, and graphs cannot split the backward pass.
        let mut usual = vec![ScheduleKind::OneFOneB];
        if pp > 1 {
            usual.push(ScheduleKind::Interleaved);
            if !run.graphs {
                usual.push(ScheduleKind::ZeroBubble);
            }
        }

        let mut layouts = Vec::new();
        for schedule in self.options.values("schedule", stated.schedule, usual) {
            let tried = if schedule == ScheduleKind::Interleaved {
                INTERLEAVES.len()
            } else {
                1
            };
            for interleave in self.options.values(
                "interleave",
                stated.interleave,
                INTERLEAVES.into_iter().take(tried),
            ) {
                let mut layout = plain.clone();
                layout.schedule = schedule;
                layout.interleave = interleave;
                layouts.push(layout);
            }
        }
        layouts
    }

    /// Adds `layout` with each way to save memory: ZeRO, recomputation and smaller micro-batches.
    fn add_variants(&mut self, mut layout: Layout, found: &mut Vec<Found>) {
        if layout.check(self.source.model()).is_err() {
            return;
        }
        let micro_batches = self.micro_batches(&layout);
        let recomputes =
            self.options
                .values("recompute", self.config.parallel.recompute, [false, true]);

        for (zero, shard_group) in self.shardings(&layout) {
            for &recompute in &recomputes {
                layout.zero = zero;
                layout.shard_group = shard_group;
                layout.recompute = recompute;
                for &micro_batch in &micro_batches {
                    if let Ok(estimate) = self.estimator.of(&layout, micro_batch) {
                        found.push(Found {
                            layout: layout.clone(),
                            micro_batch,
                            estimate,
                        });
                    }
                }
            }
        }
    }

    /// The sizes to try, which are none if `layout` cannot divide the batch.
    fn micro_batches(&self, layout: &Layout) -> Vec<usize> {
        let run = &self.config.run;
        let seq_len = self.config.seq_len(self.source.model());
        let size_for = |wanted| layout.micro_batch_size(run.batch, seq_len, wanted).ok();

        if run.exact {
            return Vec::from_iter(size_for(Some(1)));
        }
        let mut sizes = Vec::from_iter(size_for(run.micro_batch));
        if run.micro_batch.is_none() {
            sizes.extend(size_for(Some(1)));
            if !run.device.is_cpu() {
                let most = GPU_MICRO_BATCH_TOKENS * layout.cp / seq_len;
                let possible = divisors(run.batch / layout.dp).take_while(|&size| size <= most);
                sizes.extend(possible.filter_map(|size| size_for(Some(size))).last());
            }
        }
        sizes.sort_by(|a, b| b.cmp(a));
        sizes.dedup();
        sizes
    }

    /// Each ZeRO stage to try, with its `shard_group`.
    fn shardings(&self, layout: &Layout) -> Vec<(u8, Option<usize>)> {
        let stated = &self.config.parallel;
        let data_ranks = layout.dp * layout.cp;
        let highest_zero = match data_ranks {
            1 => 0,
            _ if self.config.run.graphs => 2,
            _ => 3,
        };

        let in_machine = (self.options.hardware_for(self.config).machine_ranks / layout.tp).max(1);
        let hybrid = MACHINES_PER_COPY
            .map(|machines| machines * in_machine)
            .into_iter();
        let hybrid = hybrid
            .filter(|group| (2..data_ranks).contains(group))
            .map(Some);
        let groups = self.options.values(
            "shard_group",
            stated.shard_group,
            [None].into_iter().chain(hybrid),
        );

        let mut shardings = Vec::new();
        for zero in self.options.values("zero", stated.zero, 0..=highest_zero) {
            let is_possible = |group: &&Option<usize>| {
                group.is_none_or(|group| zero > 0 && data_ranks.is_multiple_of(group))
            };
            shardings.extend(
                groups
                    .iter()
                    .filter(is_possible)
                    .map(|&group| (zero, group)),
            );
        }
        shardings
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}
