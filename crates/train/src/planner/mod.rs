//! Which layouts fit, and which is likely fastest.

mod options;
pub(crate) mod search;
mod table;

use std::collections::{BTreeMap, BTreeSet};

pub use ashloom_parallel::estimate::{Hardware, Memory};
use ashloom_parallel::{Layout, Training};
pub use options::PlanOptions;
use search::Search;
pub(crate) use table::OWN_OPERATIONS_NOTE;
pub use table::{Candidate, Plan};

use crate::{Error, ModelSource, Result, RunConfig, optim};

/// The share of each rank's memory that a plan may fill. The rest is for what no estimate foresees, such as the buffers of
/// libraries.
#[doc(hidden)]
pub const USABLE_MEMORY: f64 = 0.9;

/// Without a budget of tokens, days are estimated for this many tokens for each parameter, as in Chinchilla.
const TOKENS_PER_PARAMETER: u64 = 20;

/// Lists the layouts of `ranks` ranks that leave a tenth of each rank's `memory` bytes free, fastest first. It allocates
/// no weights.
///
/// `config` gives the batch, the sequence length, the optimizer, the precision and the device, and may
/// fix the micro-batch. The list is empty if nothing fits.
pub fn plan(source: &ModelSource, config: &RunConfig, ranks: usize, memory: u64) -> Result<Plan> {
    plan_with(source, config, ranks, memory, &PlanOptions::default())
}

/// [`plan`] for machines of your own, or with part of the layout fixed.
///
/// # Errors
/// [`Error::Input`] if `ranks` or the batch size is out of range, or if `options` fixes a key that
/// `[parallel]` does not have. [`Error::Engine`] if a figure of the hardware is out of range. If no
/// layout fits, the plan has no layouts, which is no error.
///
/// # Example
/// ```no_run
/// # use ashloom_train::{ModelSource, RunConfig, planner::{Hardware, PlanOptions, plan_with}};
/// # fn example(source: &ModelSource, mut config: RunConfig) -> ashloom_train::Result<()> {
/// config.parallel.tp = 8;
/// let mut options = PlanOptions::default();
/// options.fixed.insert("tp".into());
/// options.hardware = Some(Hardware::a100(config.run.precision));
/// println!("{}", plan_with(source, &config, 512, 80 << 30, &options)?);
/// # Ok(())
/// # }
/// ```
pub fn plan_with(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
    memory: u64,
    options: &PlanOptions,
) -> Result<Plan> {
    let (source, training) = prepared(source, config, ranks, options)?;
    let mut search = Search::with_options(&source, config, &training, options.clone());
    let usable = (USABLE_MEMORY * memory as f64) as u64;

    let mut layouts: Vec<Candidate> = Vec::new();
    let mut sizes_seen = BTreeSet::new();
    for found in search.all(ranks) {
        let Layout { cp, tp, pp, .. } = found.layout;
        if found.peak().total > usable || !sizes_seen.insert((cp, tp, pp)) {
            continue;
        }
        let candidate = search.candidate(found);
        let is_as_lean = |faster: &Candidate| {
            faster.memory.total <= candidate.memory.total
                && faster.communication_bytes <= candidate.communication_bytes
        };
        if !layouts.iter().any(is_as_lean) {
            layouts.push(candidate);
        }
    }

    let parameters = source.model().param_count();
    Ok(Plan {
        parameters,
        batch: config.run.batch,
        seq_len: config.seq_len(source.model()),
        tokens: config
            .run
            .tokens
            .unwrap_or(TOKENS_PER_PARAMETER.saturating_mul(parameters)),
        hardware: options.hardware_for(config),
        omits_own_operations: source.model().has_own_code(),
        layouts,
    })
}

/// The layout of `ranks` ranks that needs the least memory, or `None` if they cannot divide the model
/// and the batch.
pub fn leanest(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
) -> Result<Option<Candidate>> {
    leanest_with(source, config, ranks, &PlanOptions::default())
}

/// [`leanest`] among the layouts that `options` allow.
#[doc(hidden)]
pub fn leanest_with(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
    options: &PlanOptions,
) -> Result<Option<Candidate>> {
    let (source, training) = prepared(source, config, ranks, options)?;
    let mut search = Search::with_options(&source, config, &training, options.clone());
    let leanest = search
        .all(ranks)
        .into_iter()
        .min_by_key(|found| found.peak().total);
    Ok(leanest.map(|found| search.candidate(found)))
}

/// The context length of the model with the configuration's overrides.
#[doc(hidden)]
pub fn context_len(source: &ModelSource, config: &RunConfig) -> Result<usize> {
    Ok(source.configured(config)?.context_len)
}

/// The model with the configuration's overrides, and how each of its parameters is trained.
fn prepared(
    source: &ModelSource,
    config: &RunConfig,
    ranks: usize,
    options: &PlanOptions,
) -> Result<(ModelSource, Vec<Option<Training>>)> {
    if !(1..=1 << 20).contains(&ranks) || !(1..=1 << 28).contains(&config.run.batch) {
        return Err(Error::Input(
            "--ranks must be 1 to 2^20, and --batch 1 to 2^28; change them".into(),
        ));
    }
    options.hardware_for(config).check()?;
    let keys = serde_json::json!(config.parallel);
    if let Some(unknown) = options.fixed.iter().find(|key| keys.get(key).is_none()) {
        return Err(Error::Input(format!(
            "there is no key `parallel.{unknown}` to fix; name one such as `tp`"
        )));
    }
    if options.fixed.contains("zero") && config.parallel.zero > 3 {
        return Err(Error::Input(format!(
            "there is no ZeRO stage {}; use 0, 1, 2 or 3",
            config.parallel.zero
        )));
    }
    let source = source.configured(config)?;
    config.check_seq_len(source.model())?;
    let training = optim::assign(source.model(), &config.optim, &BTreeMap::new())?;
    Ok((source, training))
}
