//! Each parameter's norms around an update, for the metrics.

use std::collections::BTreeMap;

use ashloom_parallel::{Engine, Shard};
use burn::Tensor;

use crate::Result;

/// The weights from before an update. While they are kept, the update cannot work in place.
pub(super) struct BeforeUpdate(BTreeMap<usize, Tensor<1>>);

/// Logs `grad_norm/PATH`, before clipping, for each parameter that is trained.
pub(super) fn log_gradients(
    engine: &Engine,
    metrics: &mut BTreeMap<String, f64>,
) -> Result<BeforeUpdate> {
    // What a balancing bias has in place of a gradient is a count of tokens.
    let gradient = |shard: &Shard| {
        shard
            .gradient()
            .filter(|_| shard.param().balancing_rate().is_none())
    };
    log("grad_norm", engine.norms(gradient)?, metrics);

    let trained = engine.shards().filter(|shard| shard.gradient().is_some());
    Ok(BeforeUpdate(
        trained
            .map(|shard| (shard.param().index(), shard.weight()))
            .collect(),
    ))
}

impl BeforeUpdate {
    /// Logs `update_norm/PATH`, which includes weight decay, and `weight_norm/PATH` after the update.
    pub(super) fn log_update(
        self,
        engine: &Engine,
        metrics: &mut BTreeMap<String, f64>,
    ) -> Result<()> {
        let before = |shard: &Shard| self.0.get(&shard.param().index()).cloned();
        log(
            "update_norm",
            engine.norms(|shard| Some(shard.weight() - before(shard)?))?,
            metrics,
        );
        log(
            "weight_norm",
            engine.norms(|shard| before(shard).map(|_| shard.weight()))?,
            metrics,
        );
        Ok(())
    }
}

fn log(kind: &str, norms: BTreeMap<String, f64>, metrics: &mut BTreeMap<String, f64>) {
    metrics.extend(
        norms
            .into_iter()
            .map(|(path, norm)| (format!("{kind}/{path}"), norm)),
    );
}
