//! Which layouts fit, and which is likely fastest.

use std::collections::BTreeMap;
use std::fmt;

pub use ashloom_parallel::estimate::Memory;
use ashloom_parallel::estimate::{Estimate, Estimator, Workload};
use ashloom_parallel::{Layout, ScheduleKind, Training};
use indicatif::BinaryBytes;
use serde::Serialize;

use crate::{Error, ModelSource, Result, RunConfig, optim};

/// The layouts of one model that fit some ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The number of the model's values.
    pub parameters: u64,
    /// The sequences per step that were planned for.
    pub batch: usize,
    /// Their length.
    pub seq_len: usize,
    /// The best way to run each `dp`, `tp` and `pp` that fits, best first.
    pub layouts: Vec<Candidate>,
}

/// One layout, and what it needs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The layout.
    #[serde(flatten)]
    pub layout: Layout,
    /// Sequences per forward pass.
    pub micro_batch: usize,
    /// That of the rank which needs most.
    pub memory: Memory,
    /// The most that one rank sends in a step.
    pub communication_bytes: u64,
    /// The share of a step that the average rank waits for other stages.
    pub pipeline_idle: f64,
    /// The size of a checkpoint.
    pub checkpoint_bytes: u64,
    /// What to give `ashloom train`.
    pub flags: String,
}

/// Memory that a process takes whatever it trains: its code, its threads and its data.
pub(crate) const PROCESS_BYTES: u64 = 36 << 20;

/// Lists the layouts of `ranks` ranks in which none needs more than `memory` bytes. It allocates no weights.
///
/// `config` gives the batch, the sequence length, the optimizer, the precision and the device, and may fix the
/// micro-batch. The list is empty if nothing fits.
pub fn plan(source: &ModelSource, config: &RunConfig, ranks: usize, memory: u64) -> Result<Plan> {
    let (source, training) = prepared(source, config, ranks)?;
    let mut search = Search::new(&source, config, &training);
    let mut layouts = search.all(ranks);
    layouts.retain(|(_, _, estimate)| peak(estimate).total + PROCESS_BYTES <= memory);
    let mut seen = BTreeMap::new();
    layouts.retain(|(layout, ..)| seen.insert((layout.dp, layout.tp), ()).is_none());
    let layouts = layouts
        .into_iter()
        .map(|found| search.candidate(found))
        .collect();
    Ok(Plan {
        parameters: source.model().param_count(),
        batch: config.run.batch,
        seq_len: config.seq_len(source.model()),
        layouts,
    })
}

/// The layout of `ranks` ranks that needs the least memory, or `None` if they cannot divide the model and the batch.
pub fn leanest(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
) -> Result<Option<Candidate>> {
    let (source, training) = prepared(source, config, ranks)?;
    let mut search = Search::new(&source, config, &training);
    Ok(search
        .all(ranks)
        .into_iter()
        .min_by_key(|(.., estimate)| peak(estimate).total)
        .map(|found| search.candidate(found)))
}

fn prepared(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
) -> Result<(ModelSource, Vec<Option<Training>>)> {
    if !(1..=1 << 20).contains(&ranks) || !(1..=1 << 28).contains(&config.run.batch) {
        return Err(Error::Input(
            "--ranks must be 1 to 2^20, and --batch 1 to 2^28; change them".into(),
        ));
    }
    let source = source.configured(config)?;
    config.check_seq_len(source.model())?;
    let training = optim::assign(source.model(), &config.optim, &BTreeMap::new())?;
    Ok((source, training))
}

fn peak(estimate: &Estimate) -> Memory {
    estimate
        .stages
        .iter()
        .copied()
        .max_by_key(|memory| memory.total)
        .unwrap_or_default()
}

/// A layout, its micro-batch size and its estimate.
pub(crate) type Found = (Layout, usize, Estimate);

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
        let (model, run) = (&**source.model(), &config.run);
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
        let (model, run, mut found) = (self.source.model(), &self.config.run, Vec::new());
        let (seq_len, divisors) = (self.config.seq_len(model), |number: usize| {
            (1..=number).filter(move |&d| number.is_multiple_of(d))
        });
        let shapes = divisors(ranks)
            .flat_map(|tp| divisors(ranks / tp).map(move |pp| (ranks / tp / pp, tp, pp)));
        for (dp, tp, pp) in shapes.filter(|&(dp, tp, pp)| {
            run.batch.is_multiple_of(dp) && pp <= model.block_count() && !(run.graphs && tp > 1)
        }) {
            let schedules = [
                ScheduleKind::OneFOneB,
                ScheduleKind::Interleaved,
                ScheduleKind::ZeroBubble,
            ];
            for &schedule in &schedules[..if pp == 1 {
                1
            } else {
                3 - usize::from(run.graphs)
            }] {
                let mut layout = Layout::new(dp, tp, pp);
                (layout.schedule, layout.sequence_parallel) =
                    (schedule, tp > 1 && seq_len.is_multiple_of(tp));
                layout
                    .split_axes
                    .clone_from(&self.config.parallel.split_axes);
                let Ok(usual) = layout
                    .check(model)
                    .and_then(|()| layout.micro_batch_size(run.batch, seq_len, run.micro_batch))
                else {
                    continue;
                };
                let sizes = [
                    Some(usual),
                    (usual > 1 && run.micro_batch.is_none()).then_some(1),
                ];
                for (zero, recompute) in (0..if dp == 1 { 1 } else { 4 - u8::from(run.graphs) })
                    .flat_map(|zero| [(zero, false), (zero, true)])
                {
                    (layout.zero, layout.recompute) = (zero, recompute);
                    found.extend(sizes.iter().flatten().filter_map(|&size| {
                        Some((layout.clone(), size, self.estimator.of(&layout, size).ok()?))
                    }));
                }
            }
        }
        // Times within a thousandth count as equal, and then the simpler layout, which came first, wins.
        found.sort_by_key(|(.., estimate)| (estimate.time.ln() * 1000.0) as i64);
        found
    }

    pub(crate) fn candidate(&self, (layout, micro_batch, estimate): Found) -> Candidate {
        let options = [
            (layout.zero > 0, format!(" --zero {}", layout.zero)),
            (layout.pp > 1, format!(" --schedule {}", layout.schedule)),
            (layout.sequence_parallel, " --sequence-parallel".into()),
            (layout.recompute, " --recompute".into()),
        ];
        let options: String = options
            .into_iter()
            .filter_map(|(is_on, flag)| is_on.then_some(flag))
            .collect();
        let mut memory = peak(&estimate);
        memory.total += PROCESS_BYTES;
        Candidate {
            flags: format!(
                "--dp {} --tp {} --pp {} --micro-batch {micro_batch}{options}",
                layout.dp, layout.tp, layout.pp
            ),
            layout,
            micro_batch,
            memory,
            communication_bytes: estimate.communication_bytes,
            pipeline_idle: estimate.idle,
            checkpoint_bytes: self.estimator.checkpoint_bytes(),
        }
    }
}

impl fmt::Display for Plan {
    /// A table of the ten best layouts.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} parameters, with --batch {} --seq-len {}",
            self.parameters, self.batch, self.seq_len
        )?;
        let Some(best) = self.layouts.first() else {
            return writeln!(f, ": no layout fits");
        };
        writeln!(
            f,
            "; a checkpoint takes {}. For each rank:\n",
            BinaryBytes(best.checkpoint_bytes)
        )?;
        [
            "memory",
            "weights",
            "gradients",
            "optimizer",
            "activations",
            "sent/step",
        ]
        .iter()
        .try_for_each(|title| write!(f, "{title:>11} "))?;
        writeln!(f, " idle  flags")?;
        for Candidate {
            memory,
            communication_bytes,
            pipeline_idle,
            flags,
            ..
        } in self.layouts.iter().take(10)
        {
            let sizes = [
                memory.total,
                memory.weights,
                memory.gradients,
                memory.optimizer,
                memory.activations,
                *communication_bytes,
            ];
            sizes
                .iter()
                .try_for_each(|&bytes| write!(f, "{:>11} ", BinaryBytes(bytes).to_string()))?;
            writeln!(f, "{:>4.0}%  {flags}", 100.0 * pipeline_idle)?;
        }
        Ok(())
    }
}
