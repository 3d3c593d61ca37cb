//! Whole parameters, for programs that look at weights or change them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use ashloom_core::Param;
use ashloom_core::host::{self, Values};
use burn::Tensor;

use super::parts::Engine;
use crate::error::{Error, Result};
use crate::state::Shard;

impl Engine {
    /// All of the parameter at `path`, which has `D` dimensions, on every rank. Collective.
    ///
    /// # Errors
    /// [`Error::Misuse`] if the model has no such parameter, if the parameter does not have `D`
    /// dimensions, or if an earlier update failed halfway.
    ///
    /// # Example
    /// ```
    /// # use ashloom_parallel::Engine;
    /// # fn example(engine: &Engine) -> ashloom_parallel::Result<()> {
    /// let table = engine.weight::<2>("model.embed_tokens.weight")?;
    /// let [vocab, embed] = table.dims();
    /// # Ok(()) }
    /// ```
    #[doc(alias = "get_parameter", alias = "full_tensor")]
    pub fn weight<const D: usize>(&self, path: &str) -> Result<Tensor<D>> {
        self.check_intact()?;
        let param = self.param_at(path)?;
        let shape = param.shape();
        let Ok(dims) = <[usize; D]>::try_from(shape.as_slice()) else {
            return Err(Error::Misuse(format!(
                "`{path}` has the shape {shape:?}, and was read with {D} dimensions"
            )));
        };

        // Each value is put among zeros by one rank, and the all-reduce joins them.
        let mut whole = vec![0.0; param.count()];
        if let Some(placement) = self.plan.placements.get(&param.index())
            && placement.is_primary
        {
            let index_of = placement.stored.indices_in(&shape);
            for (at, &value) in Values::of(host::widen(self.stores.weights.stored(param.index())))
                .iter()
                .enumerate()
            {
                whole[index_of(at)] = value;
            }
        }
        let own = host::send_to(host::flat(whole), self.device());
        Ok(self.mesh.world.all_reduce(own)?.reshape(dims))
    }

    /// Replaces the parameter at `path`, and leaves its optimizer state as it is. Every rank must call
    /// this between the same two passes, with the same `values`.
    ///
    /// # Errors
    /// [`Error::Misuse`] if the model has no such parameter, if `values` has another shape or
    /// differs between ranks, if the parameter belongs to the base of adapters, or if an earlier
    /// update failed halfway.
    ///
    /// # Example
    /// ```
    /// # use ashloom_parallel::Engine;
    /// # fn example(engine: &Engine) -> ashloom_parallel::Result<()> {
    /// let scale = engine.weight::<1>("model.norm.weight")?;
    /// engine.set_weight("model.norm.weight", scale * 0.5)?;
    /// # Ok(()) }
    /// ```
    pub fn set_weight<const D: usize>(&self, path: &str, values: Tensor<D>) -> Result<()> {
        self.check_intact()?;
        let param = self.param_at(path)?;
        let shape = param.shape();
        if shape != values.dims() {
            return Err(Error::Misuse(format!(
                "`{path}` has the shape {shape:?}, and cannot be set to a tensor of {:?}",
                values.dims()
            )));
        }

        if self.plan.is_in_base(param.index()) {
            return Err(Error::Misuse(format!(
                "`{path}` belongs to the adapters' base, so no checkpoint would keep a new value; add it to lora.train_whole"
            )));
        }

        self.weights_set.fetch_add(1, Relaxed);

        // Ranks with different values would train copies that never agree again.
        let values = Values::of(values);
        let checksum = values.iter().fold(0u64, |sum, value| {
            sum.wrapping_mul(31).wrapping_add(value.to_bits().into())
        });
        if self
            .exchange(&format!("setting `{path}`"), checksum)?
            .iter()
            .any(|&other| other != checksum)
        {
            return Err(Error::Misuse(format!(
                "ranks set `{path}` to different values; give all of them the whole tensor"
            )));
        }

        if let Some(placement) = self.plan.placements.get(&param.index()) {
            let index_of = placement.stored.indices_in(&shape);
            let window = (0..placement.stored.len())
                .map(|at| values[index_of(at)])
                .collect();
            self.stores.weights.set_stored(
                param.index(),
                host::send_to(host::flat(window), self.device()),
            );
        }
        Ok(())
    }

    /// How often [`Engine::set_weight`] has been called.
    #[doc(hidden)]
    pub fn weights_set(&self) -> u64 {
        self.weights_set.load(Relaxed)
    }

    /// For each parameter by its path, the norm of what `part_of` gives for its shards, with each value
    /// counted once. `Shard::gradient` gives the gradients' norms. Collective.
    ///
    /// # Errors
    /// If the device or another rank fails.
    ///
    /// # Example
    /// ```
    /// # use ashloom_parallel::{Engine, Shard};
    /// # fn example(engine: &Engine) -> ashloom_parallel::Result<()> {
    /// for (path, norm) in engine.norms(Shard::gradient)? {
    ///     println!("{path}: {norm}");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn norms(
        &self,
        part_of: impl Fn(&Shard) -> Option<Tensor<1>>,
    ) -> Result<BTreeMap<String, f64>> {
        let params = self.model().params();
        // For each parameter, the sum of squares and then the number of ranks that gave a part.
        let mut totals = vec![0.0; 2 * params.len()];
        for shard in self.shards() {
            let index = shard.param().index();
            if self.plan.placements[&index].is_primary
                && !shard.region().is_empty()
                && let Some(part) = part_of(shard)
            {
                let sums = self.compute.kernels.sums_of_squares(vec![part])?;
                let read = host::read_all(Vec::from_iter(sums.unread()))?;
                totals[2 * index] = sums.finish(&read)[0];
                totals[2 * index + 1] = 1.0;
            }
        }

        let totals = self
            .mesh
            .world
            .all_reduce_numbers("the parameters' norms", &totals)?;
        let given = params
            .iter()
            .zip(totals.chunks(2))
            .filter(|(_, total)| total[1] > 0.0);
        Ok(given
            .map(|(param, total)| (param.path().to_owned(), total[0].sqrt()))
            .collect())
    }

    fn param_at(&self, path: &str) -> Result<&Param> {
        let params = self.model().params();
        params
            .iter()
            .find(|param| param.path() == path)
            .ok_or_else(|| {
                Error::Misuse(format!(
                    "the model has no parameter `{path}`; `Model::params` lists them"
                ))
            })
    }
}
