//! Refuses a run that cannot fit, which the system would otherwise kill without a word.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ashloom_core::{Model, Param};
use ashloom_parallel::estimate::Estimate;
use ashloom_parallel::{Job, Layout, Training};
use indicatif::BinaryBytes;

use crate::objective::Choice;
use crate::planner::search::{PROCESS_BYTES, Search};
use crate::{Error, ModelSource, Result, RunConfig};

/// What each further rank in a process takes whatever it trains: the stacks of its threads, and the
/// pages that the allocator reserves for each.
const THREAD_RANK_BYTES: u64 = 5 << 20;

/// The memory that this machine's ranks have together.
#[derive(Clone, Copy)]
struct Limit {
    bytes: u64,
    /// Whose limit it is, for messages.
    holder: &'static str,
}

impl Limit {
    /// `None` if it is unknown, or not to be checked.
    fn for_run(config: &RunConfig) -> Option<Self> {
        let is_checked = config.run.check_memory && config.run.device.is_cpu();
        if is_checked {
            Self::under(Path::new("/"))
        } else {
            None
        }
    }

    /// The tightest of the machine's memory and the limits of this process's control groups and their
    /// parents, from the system's files under `root`.
    fn under(root: &Path) -> Option<Self> {
        let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
        let mut limits = Vec::new();
        if let Some(bytes) = bytes_in(&read("proc/meminfo".as_ref()), "MemTotal:") {
            limits.push(Self {
                bytes,
                holder: "this machine",
            });
        }

        // A line is `id:controllers:path`. Version 2 of control groups names no controllers.
        for line in read("proc/self/cgroup".as_ref()).lines() {
            let fields: Vec<_> = line.splitn(3, ':').collect();
            let (mount, file, group) = match fields[..] {
                [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
                [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group)
                }
                _ => continue,
            };
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                if let Ok(bytes) = read(&Path::new(mount).join(group).join(file))
                    .trim()
                    .parse()
                {
                    limits.push(Self {
                        bytes,
                        holder: "this job's control group",
                    });
                }
            }
        }
        limits.into_iter().min_by_key(|limit| limit.bytes)
    }
}

/// The size on the line `KEY 123 kB` of a file in `/proc`.
pub(crate) fn bytes_in(text: &str, key: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    let kib: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kib << 10)
}

/// What the ranks on this machine need together.
fn needed_here(job: &Job, layout: &Layout, estimate: &Estimate) -> u64 {
    let ranks = if job.processes() > 1 {
        job.here()
    } else {
        0..layout.ranks()
    };
    let ranks_per_stage = layout.ranks() / layout.pp;
    let processes = job.here().len() as u64;
    let further_ranks = ranks.len() as u64 - processes;
    let of_ranks: u64 = ranks
        .map(|rank| estimate.stages[rank / ranks_per_stage].total)
        .sum();
    of_ranks + processes * PROCESS_BYTES + further_ranks * THREAD_RANK_BYTES
}

/// Checks that training fits, and returns a note for the log. If it does not fit, the error names the
/// fastest layout that does.
pub(crate) fn check_training(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    training: &[Option<Training>],
    micro_batch: usize,
) -> Result<Option<String>> {
    check_with_extra(job, source, config, training, micro_batch, 0)
}

/// [`check_training`] with what an objective adds: a frozen model, and the second answer of each pair.
pub(crate) fn check_objective(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    training: &[Option<Training>],
    micro_batch: usize,
    choice: &Choice,
    holds_pairs: bool,
) -> Result<Option<String>> {
    let own_params = source.model().params().iter();
    let frozen_bytes = match &choice.other_model {
        Some(other) => weight_bytes_here(other.model().params().iter(), config)?,
        None if choice.needs_frozen_model() => weight_bytes_here(
            own_params.filter(|param| training[param.index()].is_some()),
            config,
        )?,
        None => 0,
    };

    let mut config = config.clone();
    if holds_pairs {
        config.run.seq_len = Some(2 * config.seq_len(source.model()));
    }
    check_with_extra(job, source, &config, training, micro_batch, frozen_bytes)
}

fn check_with_extra(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    training: &[Option<Training>],
    micro_batch: usize,
    extra_bytes: u64,
) -> Result<Option<String>> {
    let Some(limit) = Limit::for_run(config) else {
        return Ok(None);
    };
    let layout = &config.parallel;
    let estimate = Search::new(source, config, training)
        .estimator
        .of(layout, micro_batch)?;
    let needed = needed_here(job, layout, &estimate) + extra_bytes;
    if needed <= limit.bytes {
        let mut note = format!(
            "expected peak memory on this machine: {} MiB of {}",
            needed >> 20,
            limit.bytes >> 20
        );
        if source.model().has_own_code() {
            note += &format!("; {}", crate::planner::OWN_OPERATIONS_NOTE);
        }
        return Ok(Some(note));
    }

    let left = Limit {
        bytes: limit.bytes.saturating_sub(extra_bytes),
        ..limit
    };
    let remedy = match flags_that_fit(job, source, config, training, left) {
        Some(flags) => format!("it would fit with {flags}"),
        None => "no layout fits here, so use a smaller model or sequence, or more machines, as `ashloom plan` shows".into(),
    };
    Err(Error::Input(format!(
        "training {} parameters under {layout} needs about {} here, and {} has {}; {remedy}. To try it anyway, add --no-memory-check",
        source.model().param_count(),
        BinaryBytes(needed),
        limit.holder,
        BinaryBytes(limit.bytes)
    )))
}

fn flags_that_fit(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    training: &[Option<Training>],
    limit: Limit,
) -> Option<String> {
    let mut config = config.clone();
    config.run.micro_batch = None;
    let mut search = Search::new(source, &config, training);

    let mut ways = search.all(config.parallel.ranks());
    if job.processes() == 1 {
        // Threads can as well be one rank.
        ways.extend(search.all(1));
    }
    let fastest = ways
        .iter()
        .find(|way| needed_here(job, &way.layout, &way.estimate) <= limit.bytes)?;
    Some(fastest.flags())
}

/// What the ranks on this machine need to hold `params`.
fn weight_bytes_here<'a>(
    params: impl Iterator<Item = &'a Param>,
    config: &RunConfig,
) -> Result<u64> {
    let layout = &config.parallel;
    let mut values = 0.0;
    for param in params {
        let copies = match param.experts() {
            _ if layout.zero == 3 => 1,
            Some(_) => layout.dp * layout.cp / layout.ep,
            None => layout.dp * layout.cp,
        };
        values += copies as f64 * param.count() as f64;
    }

    let mut share_here = 1.0;
    if config.parallel.ranks() > 1 {
        let job = Job::current()?;
        share_here = job.here().len() as f64 / job.processes() as f64;
    }
    Ok((size_of::<f32>() as f64 * share_here * values) as u64)
}

/// Checks that the ranks on this machine can hold their weights, to run a model without training it. The parameters
/// with the indices `in_bf16` take half as much as the others.
pub(crate) fn check_weights(
    model: &Model,
    in_bf16: &BTreeSet<usize>,
    config: &RunConfig,
) -> Result<()> {
    let narrow = in_bf16.iter().map(|&index| &model.params()[index]);
    let needed =
        weight_bytes_here(model.params().iter(), config)? - weight_bytes_here(narrow, config)? / 2;
    match Limit::for_run(config) {
        Some(Limit { bytes, holder }) if needed > bytes => Err(Error::Input(format!(
            "the model's {} parameters need at least {} here, and {holder} has {}; use a smaller model, a lower dp or \
             --zero 3. To try it anyway, add --no-memory-check",
            model.param_count(),
            BinaryBytes(needed),
            BinaryBytes(bytes)
        ))),
        _ => Ok(()),
    }
}

#[test]
fn the_tightest_limit_of_any_enclosing_group_counts() {
    let limit = |files: &[(&str, &str)]| {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal:     100 kB\n")]
            .iter()
            .chain(files)
        {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        Limit::under(root.path()).unwrap().bytes
    };
    let groups = "proc/self/cgroup";
    let unlimited = ("sys/fs/cgroup/job/step/memory.max", "max\n");
    assert_eq!(limit(&[(groups, "0::/job/step\n"), unlimited]), 102_400);
    assert_eq!(
        limit(&[
            (groups, "0::/job/step\n"),
            unlimited,
            ("sys/fs/cgroup/job/memory.max", "5000\n")
        ]),
        5000
    );
    // In a container, only its own group is mounted.
    assert_eq!(
        limit(&[
            (groups, "0::/elsewhere\n"),
            ("sys/fs/cgroup/memory.max", "6000\n")
        ]),
        6000
    );
    assert_eq!(
        limit(&[
            (groups, "5:cpu:/a\n4:blkio,memory:/b\n"),
            ("sys/fs/cgroup/memory/b/memory.limit_in_bytes", "7000")
        ]),
        7000
    );
}
