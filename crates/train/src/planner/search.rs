//! Goes through every layout of some number of ranks, and estimates each.

use ashloom_core::Param;
use ashloom_parallel::estimate::{Estimate, Estimator, Memory, Workload};
use ashloom_parallel::{Layout, ScheduleKind, Training};

use super::table::Candidate;
use crate::config::RunConfig;
use crate::source::ModelSource;

/// Memory that a process takes whatever it trains: its code, its threads and its data.
pub(crate) const PROCESS_BYTES: u64 = 36 << 20;

/// Context parallelism is tried only where it leaves each rank at least this many tokens of a sequence.
const LEAST_CONTEXT_SHARD: usize = 1024;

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
        flags
    }
}

pub(crate) struct Search<'a> {
    source: &'a ModelSource,
    config: &'a RunConfig,
    pub estimator: Estimator<'a>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(
        source: &'a ModelSource,
        config: &'a RunConfig,
        training: &'a [Option<Training>],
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
            budget: config.checkpoint.memory_budget.bytes(),
        };
        Self {
            source,
            config,
            estimator: Estimator::new(work),
        }
    }

    /// Every way to run on `ranks` ranks, fastest first.
    pub(crate) fn all(&mut self, ranks: usize) -> Vec<Found> {
        let mut found = Vec::new();
        for tp in divisors(ranks) {
            for pp in divisors(ranks / tp) {
                for sizes in self.ways_to_divide_data(Layout::new(ranks / tp / pp, tp, pp)) {
                    for layout in self.with_schedules(&sizes) {
                        self.add_variants(layout, &mut found);
                    }
                }
            }
        }
        // Times within a thousandth count as equal, and then the simpler layout, which came first, wins.
        found.sort_by_key(|found| (found.estimate.time.ln() * 1000.0) as i64);
        found
    }

    pub(super) fn candidate(&self, found: Found) -> Candidate {
        Candidate {
            flags: found.flags(),
            memory: found.peak(),
            micro_batch: found.micro_batch,
            communication_bytes: found.estimate.communication_bytes,
            pipeline_idle: found.estimate.idle,
            checkpoint_bytes: self.estimator.checkpoint_bytes(),
            layout: found.layout,
        }
    }

    /// Each `cp` and `ep` that is worth trying, on the ranks that `plain` uses for data parallelism.
    fn ways_to_divide_data(&self, plain: Layout) -> Vec<Layout> {
        let model = self.source.model();
        let seq_len = self.config.seq_len(model);
        let experts = model.experts().unwrap_or(1);

        // With more ranks than heads, some would have nothing to do in attention.
        let mut axes = model.params().iter().flat_map(Param::axes);
        let heads = axes
            .find(|axis| axis.name() == "heads")
            .map_or(1, |axis| axis.size());
        let most_cp = match self.config.run.graphs {
            true => 1,
            false => (heads / plain.tp).min(seq_len / LEAST_CONTEXT_SHARD).max(1),
        };

        let mut layouts = Vec::new();
        for cp in divisors(plain.dp).take_while(|&cp| cp <= most_cp) {
            for ep in divisors(experts).filter(|&ep| plain.dp.is_multiple_of(ep)) {
                let mut layout = plain.clone();
                layout.dp /= cp;
                layout.cp = cp;
                layout.ep = ep;
                layouts.push(layout);
            }
        }
        layouts
    }

    /// A layout of these `sizes` for each schedule that is worth trying.
    fn with_schedules(&self, sizes: &Layout) -> Vec<Layout> {
        let &Layout { dp, tp, pp, .. } = sizes;
        let model = self.source.model();
        let run = &self.config.run;
        if !run.batch.is_multiple_of(dp) || pp > model.block_count() || (run.graphs && tp > 1) {
            return Vec::new();
        }

        // GPipe is never better than 1F1B, and graphs cannot split the backward pass.
        let mut schedules = vec![ScheduleKind::OneFOneB];
        if pp > 1 {
            schedules.push(ScheduleKind::Interleaved);
            if !run.graphs {
                schedules.push(ScheduleKind::ZeroBubble);
            }
        }

        let with_schedule = |schedule| {
            let mut layout = sizes.clone();
            layout.schedule = schedule;
            layout.sequence_parallel = tp > 1 && self.config.seq_len(model).is_multiple_of(tp);
            layout
                .split_axes
                .clone_from(&self.config.parallel.split_axes);
            layout
        };
        schedules.into_iter().map(with_schedule).collect()
    }

    /// Adds `layout` with each way to save memory: ZeRO, recomputation and smaller micro-batches.
    fn add_variants(&mut self, mut layout: Layout, found: &mut Vec<Found>) {
        let model = self.source.model();
        let run = &self.config.run;
        if layout.check(model).is_err() {
            return;
        }
        let Ok(usual_size) =
            layout.micro_batch_size(run.batch, self.config.seq_len(model), run.micro_batch)
        else {
            return;
        };
        let mut micro_batches = vec![usual_size];
        if usual_size > 1 && run.micro_batch.is_none() {
            micro_batches.push(1);
        }
        let highest_zero = match layout.dp * layout.cp {
            1 => 0,
            _ if run.graphs => 2,
            _ => 3,
        };

        for zero in 0..=highest_zero {
            for recompute in [false, true] {
                layout.zero = zero;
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
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}
