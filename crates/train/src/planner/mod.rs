//! Which layouts fit, and which is likely fastest.

pub(crate) mod search;
mod table;

use std::collections::BTreeMap;

pub use ashloom_parallel::estimate::Memory;
use ashloom_parallel::{Layout, Training};
use search::Search;
pub(crate) use table::OWN_OPERATIONS_NOTE;
pub use table::{Candidate, Plan};

use crate::{Error, ModelSource, Result, RunConfig, optim};

/// Lists the layouts of `ranks` ranks in which none needs more than `memory` bytes. It allocates no
/// weights.
///
/// `config` gives the batch, the sequence length, the optimizer, the precision and the device, and may
/// fix the micro-batch. The list is empty if nothing fits.
pub fn plan(source: &ModelSource, config: &RunConfig, ranks: usize, memory: u64) -> Result<Plan> {
    let (source, training) = prepared(source, config, ranks)?;
    let mut search = Search::new(&source, config, &training);

    let mut layouts = Vec::new();
    let mut least_cp_listed = BTreeMap::new();
    for found in search.all(ranks) {
        let Layout { cp, tp, pp, .. } = found.layout;
        // The best come first, so more context parallelism is listed only where it beats less.
        let is_beaten = least_cp_listed
            .get(&(tp, pp))
            .is_some_and(|&listed| listed <= cp);
        if found.peak().total <= memory && !is_beaten {
            least_cp_listed.insert((tp, pp), cp);
            layouts.push(search.candidate(found));
        }
    }
    Ok(Plan {
        parameters: source.model().param_count(),
        batch: config.run.batch,
        seq_len: config.seq_len(source.model()),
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
    let (source, training) = prepared(source, config, ranks)?;
    let mut search = Search::new(&source, config, &training);
    let leanest = search
        .all(ranks)
        .into_iter()
        .min_by_key(|found| found.peak().total);
    Ok(leanest.map(|found| search.candidate(found)))
}

/// The model with the configuration's overrides, and how each of its parameters is trained.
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
