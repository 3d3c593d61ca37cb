//! Writes a rank's shards, each value by exactly one of its holders.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use ashloom_core::Param;
use ashloom_core::engine::host::Values;
use ashloom_store::{Budget, Dtype, Manifest, SplitRule, TensorRecord, write_shard};
use serde_json::Value;

use super::{UPDATES, state_name};
use crate::layout::Coordinates;
use crate::{Engine, Error, Result, tensor};

/// Replicas divide the writing of a parameter from this many values on.
const WORTH_DIVIDING: usize = 16 << 10;

impl Engine {
    /// Streams the weights and optimizer state into a new folder, and returns how many bytes its tensor files have.
    ///
    /// The folder becomes a checkpoint at the last moment, or not at all. `metadata` goes into its manifest and `files`
    /// beside it; rank 0's are used.
    pub fn save(
        &self,
        folder: &Path,
        budget: Budget,
        metadata: BTreeMap<String, Value>,
        files: &[(&str, &[u8])],
    ) -> Result<u64> {
        let world = &self.mesh.world;
        if world.rank() == 0 {
            let parent = folder.parent().map_or(Ok(()), fs::create_dir_all);
            parent.and_then(|()| fs::create_dir(folder)).map_err(ashloom_store::Error::io("create", folder))?;
        }
        world.exchange("saving", ())?;

        let mut manifest = self.manifest();
        let mut own = HashMap::new();
        for shard in self.shards.values() {
            own.insert(shard.param.path().to_owned(), (shard.region.window().start, Values::of(shard.weight())));
            for (spec, state) in shard.state() {
                own.insert(
                    state_name(&shard.param, &spec),
                    (shard.state_region(&spec).window().start, Values::of(state)),
                );
            }
        }
        let written = write_shard(folder, &manifest, world.rank(), budget, |name, region, out| {
            let (start, values) =
                own.get(name).ok_or_else(|| Error::Misuse(format!("this rank does not hold `{name}`")))?;
            out.copy_from_slice(&values[region.window().start - start..][..out.len()]);
            Ok::<_, Error>(())
        })?;

        manifest.files = world.exchange("the files of a save", written)?.concat();
        let bytes = manifest.files.iter().map(|file| file.bytes).sum();
        if world.rank() == 0 {
            manifest.metadata = metadata.into_iter().chain(manifest.metadata).collect();
            files.iter().try_for_each(|(name, bytes)| manifest.attach(folder, name, bytes))?;
            manifest.commit(folder)?;
        }
        world.exchange("the end of a save", ())?;
        Ok(bytes)
    }

    /// The whole model's tensors and who writes what, which every rank works out alike.
    fn manifest(&self) -> Manifest {
        let (mut manifest, mut updates) = (Manifest::default(), serde_json::Map::new());
        for param in self.model.params() {
            let writer = self.layout.rank_at(Coordinates { stage: self.stages.holders(param)[0], dp: 0, tp: 0 });
            let like_param = TensorRecord::new(Dtype::F32, param.shape(), self.split_rule(param, writer));
            let count = self.updates[param.index()];
            if let Some(training) = self.training[param.index()].as_ref().filter(|_| count > 0) {
                updates.insert(param.path().to_owned(), count.into());
                for spec in training.optimizer.state(param) {
                    let whole =
                        spec.shape.clone().map(|shape| TensorRecord::new(Dtype::F32, shape, SplitRule::whole(writer)));
                    manifest.tensors.insert(state_name(param, &spec), whole.unwrap_or_else(|| like_param.clone()));
                }
            }
            manifest.tensors.insert(param.path().to_owned(), like_param);
        }
        manifest.metadata.insert(UPDATES.to_owned(), updates.into());
        manifest
    }

    fn split_rule(&self, param: &Param, first_writer: usize) -> SplitRule {
        let layout = &self.layout;
        let mut rule = SplitRule::whole(first_writer);
        if let Some((dim, axis)) = tensor::cut_of(layout, param) {
            let parts = tensor::parts(layout, axis);
            rule = rule.in_parts(dim, axis.width(), parts, layout.tp / parts);
        }
        let shares = if layout.shards() == 1 && param.count() >= WORTH_DIVIDING { layout.dp } else { layout.shards() };
        rule.in_shares(shares, layout.tp)
    }
}
