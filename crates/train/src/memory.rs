//! Refuses a run that cannot fit, which the system would otherwise kill without a word.

use std::fs;
use std::path::Path;

use ashloom_core::Model;
use ashloom_parallel::estimate::Estimate;
use ashloom_parallel::{Job, Layout, Training};
use indicatif::BinaryBytes;

use crate::planner::{PROCESS_BYTES, Search};
use crate::{Error, ModelSource, Result, RunConfig};

/// The memory that this machine's ranks have together, and what to call it; `None` if it is unknown or not to be checked.
fn available(config: &RunConfig) -> Option<(u64, &'static str)> {
    limit_under(Path::new("/")).filter(|_| config.run.check_memory && config.run.device.is_cpu())
}

/// The tightest of the machine's memory and the limits of this process's control groups and their parents.
fn limit_under(root: &Path) -> Option<(u64, &'static str)> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let (about, groups) = (
        read("proc/meminfo".as_ref()),
        read("proc/self/cgroup".as_ref()),
    );
    let kib = about.lines().find_map(|line| {
        line.strip_prefix("MemTotal:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    });
    let mut limits: Vec<_> = kib
        .map(|kib| (kib << 10, "this machine"))
        .into_iter()
        .collect();
    for (controllers, group) in groups
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
    {
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => continue,
        };
        let of_group = |group: &Path| {
            read(&Path::new(mount).join(group).join(file))
                .trim()
                .parse()
                .ok()
        };
        let found = Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(of_group);
        limits.extend(found.map(|bytes| (bytes, "this job's control group")));
    }
    limits.into_iter().min_by_key(|&(bytes, _)| bytes)
}

/// What the ranks on this machine need together.
fn needed_here(job: &Job, layout: &Layout, estimate: &Estimate) -> u64 {
    let (ranks, processes) = if job.processes() > 1 {
        (job.here(), job.here().len())
    } else {
        (0..layout.ranks(), 1)
    };
    ranks
        .map(|rank| estimate.stages[rank / (layout.dp * layout.tp)].total)
        .sum::<u64>()
        + processes as u64 * PROCESS_BYTES
}

/// For training; returns a note for the log. If the run does not fit, the error names the fastest layout that does.
pub(crate) fn check_training(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    training: &[Option<Training>],
    micro_batch: usize,
) -> Result<Option<String>> {
    let Some((limit, holder)) = available(config) else {
        return Ok(None);
    };
    let needed = needed_here(
        job,
        &config.parallel,
        &Search::new(source, config, training)
            .estimator
            .of(&config.parallel, micro_batch)?,
    );
    if needed <= limit {
        return Ok(Some(format!(
            "expected peak memory on this machine: {} MiB of {}",
            needed >> 20,
            limit >> 20
        )));
    }
    let mut free = config.clone();
    free.run.micro_batch = None;
    let mut search = Search::new(source, &free, training);
    // Threads can as well be one rank.
    let counts = [
        Some(config.parallel.ranks()),
        (job.processes() == 1).then_some(1),
    ];
    let mut all = counts
        .into_iter()
        .flatten()
        .flat_map(|ranks| search.all(ranks))
        .collect::<Vec<_>>()
        .into_iter();
    let remedy = match all.find(|(layout, _, estimate)| needed_here(job, layout, estimate) <= limit) {
        Some(found) => format!("it would fit with {}", search.candidate(found).flags),
        None => {
            "no layout fits here, so use a smaller model or sequence, or more machines, as `ashloom plan` shows".into()
        }
    };
    Err(Error::Input(format!(
        "training {} parameters under {} needs about {} here, and {holder} has {}; {remedy}. To try it anyway, add --no-memory-check",
        source.model().param_count(),
        config.parallel,
        BinaryBytes(needed),
        BinaryBytes(limit)
    )))
}

/// For running a model, of whose weights all ranks together hold `copies`.
pub(crate) fn check_weights(model: &Model, config: &RunConfig, copies: f64) -> Result<()> {
    let share = match config.parallel.ranks() {
        1 => 1.0,
        _ => Job::current().map(|job| job.here().len() as f64 / job.processes() as f64)?,
    };
    let needed = (4.0 * copies * share * model.param_count() as f64) as u64;
    match available(config) {
        Some((limit, holder)) if needed > limit => Err(Error::Input(format!(
            "the model's {} parameters need at least {} here, and {holder} has {}; use a smaller model, a lower dp or \
             --zero 3. To try it anyway, add --no-memory-check",
            model.param_count(),
            BinaryBytes(needed),
            BinaryBytes(limit)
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
        limit_under(root.path()).unwrap().0
    };
    let (groups, unlimited) = (
        "proc/self/cgroup",
        ("sys/fs/cgroup/job/step/memory.max", "max\n"),
    );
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
