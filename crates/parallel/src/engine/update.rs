//! The gradient's norm, and the optimizer's step.

use ashloom_core::engine::host::{self, Values};
use ashloom_core::engine::{Runtime, Share, place};
use ashloom_core::{Gradient, Update};
use burn::Tensor;

use crate::checkpoint::Saving;
use crate::comm::Collective;
use crate::mesh::Mesh;
use crate::{Engine, Error, Layout, Result, Shard, tensor};

impl Engine {
    /// The norm of the whole model's gradient, each value counted once. NaN if any rank has one that is not finite.
    pub fn gradient_norm(&self) -> Result<f64> {
        let Self { mesh, stages, .. } = self;
        let mut own = 0.0;
        let (shards, gradients): (Vec<_>, Vec<_>) = self
            .shards
            .values()
            .filter(|shard| !shard.region.is_empty())
            .filter_map(|shard| Some((shard, shard.gradient()?)))
            .unzip();
        let squares: Vec<f64> = match host::kernels_for(&self.device()) {
            Some(cpu) => gradients.into_iter().map(|gradient| cpu.sum_of_squares(&Values::of(gradient))).collect(),
            None => {
                let sums = gradients.into_iter().map(|gradient| gradient.square().sum());
                host::read_all(sums.collect()).into_iter().map(f64::from).collect()
            }
        };
        for (shard, squares) in shards.into_iter().zip(squares) {
            let is_first =
                shard.copy.index == 0 && mesh.replicas.rank() == 0 && stages.holders(&shard.param)[0] == mesh.at.stage;
            // A copy adds nothing, unless it alone went wrong.
            own += if !squares.is_finite() {
                f64::NAN
            } else if is_first {
                squares
            } else {
                0.0
            };
        }
        Ok(mesh.world.exchange("the gradient norm", own.to_bits())?.into_iter().map(f64::from_bits).sum::<f64>().sqrt())
    }

    /// Applies each parameter's optimizer to its gradient times `gradient_scale`, which is how to clip, and frees the
    /// gradients.
    pub fn update(&mut self, lr: f64, gradient_scale: f64) -> Result<()> {
        if self.shards.values().any(|shard| shard.training.is_some() && shard.gradient.is_none()) {
            return Err(Error::Misuse(
                "there is no gradient to apply; call `forward_backward` before each `update`".into(),
            ));
        }
        self.saving.iter_mut().for_each(Saving::make_room);
        for (count, _) in self.updates.iter_mut().zip(&self.training).filter(|(_, training)| training.is_some()) {
            *count += 1;
        }
        for (&index, shard) in &mut self.shards {
            let (Some(training), Some(gradient)) = (shard.training.clone(), shard.gradient.take()) else { continue };
            self.mesh.world.transport().note_progress();
            // With the gathered copy gone, the stored weight has one owner and is updated in place.
            self.runtime.set_value(index, None);
            let specs = shard.state_specs();
            let needs_whole =
                training.optimizer.needs_whole(&shard.param) || specs.iter().any(|spec| spec.shape.is_some());
            if shard.region.is_empty() && !needs_whole {
                continue;
            }
            let weight = std::mem::replace(&mut shard.weight, host::flat(Vec::new()));
            let mut state = std::mem::take(&mut shard.state);
            if state.is_empty() {
                state = specs
                    .iter()
                    .map(|spec| host::zeros(shard.state_region(spec).len(), &self.runtime.device()))
                    .collect();
            }

            let whole = Whole { shard, layout: &self.layout, mesh: &self.mesh, needed: needs_whole };
            let gradient = Gradient::new(whole.gather(gradient)?, gradient_scale as f32, self.arithmetic.kernels);
            let mut update = Update::new(shard.param.clone(), whole.gather(weight)?, gradient);
            for (tensor, spec) in state.into_iter().zip(&specs) {
                update.state.push(if spec.shape.is_some() { tensor } else { whole.gather(tensor)? });
            }
            (update.count, update.lr, update.weight_decay) =
                (self.updates[index], lr * training.lr_scale, training.weight_decay);

            let lens = |weight: &Tensor<1>, state: &[Tensor<1>]| {
                (weight.dims(), state.iter().map(Tensor::dims).collect::<Vec<_>>())
            };
            let given = lens(&update.weight, &update.state);
            let (weight, state) = training.optimizer.update(update)?;
            if lens(&weight, &state) != given {
                return Err(Error::Misuse(format!(
                    "the optimizer of `{}` must return tensors as long as those it got",
                    shard.param.path()
                )));
            }
            let keep = |(tensor, spec): (Tensor<1>, &ashloom_core::StateSpec)| {
                if spec.shape.is_some() { tensor } else { whole.own_part(tensor) }
            };
            (shard.weight, shard.state) = (whole.own_part(weight), state.into_iter().zip(&specs).map(keep).collect());
        }
        Ok(())
    }
}

/// Moves between a shard and the whole parameter, for an optimizer that needs it. All holders then compute the same.
struct Whole<'a> {
    shard: &'a Shard,
    layout: &'a Layout,
    mesh: &'a Mesh,
    needed: bool,
}

impl Whole<'_> {
    fn gather(&self, window: Tensor<1>) -> Result<Tensor<1>> {
        let Self { shard, layout, mesh, needed } = *self;
        if !needed {
            return Ok(window);
        }
        let held = mesh.shards.run(Collective::AllGather(vec![shard.held.len()]), window)?;
        let Some((dim, axis)) = tensor::cut_of(layout, &shard.param) else { return Ok(held) };
        let (share, outer): (Share, usize) =
            (tensor::share(layout, axis, mesh.at.tp), shard.param.shape()[..dim].iter().product());
        let range = share.values(axis);
        let held = held.reshape([outer, range.len(), shard.held.len() / outer / range.len()]);
        mesh.tensor.run(Collective::AllReduce, share.once(place(held, 1, range, axis.values())).flatten(0, 2))
    }

    /// A copy, since a view would keep the whole alive.
    fn own_part(&self, whole: Tensor<1>) -> Tensor<1> {
        if !self.needed || self.shard.region.len() == self.shard.param.count() {
            return whole;
        }
        let (Shard { param, held, region, .. }, device) = (self.shard, whole.device());
        let mut of_rank = whole;
        if let Some((dim, axis)) = tensor::cut_of(self.layout, param) {
            let (range, outer) =
                (tensor::share(self.layout, axis, self.mesh.at.tp).values(axis), param.shape()[..dim].iter().product());
            let shape = [outer, axis.values(), held.len() / outer / range.len()];
            of_rank = of_rank.reshape(shape).narrow(1, range.start, range.len()).flatten(0, 2);
        }
        let own = host::window(&of_rank, region.window());
        if region.is_empty() { own } else { host::zeros(region.len(), &device).slice_assign(0..region.len(), own) }
    }
}
