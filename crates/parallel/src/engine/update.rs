//! The gradient's norm, and the optimizer's step.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::kernels::SumsOfSquares;
use ashloom_core::{Gradient, Optimizer, StateSpec, Update, host};
use burn::Tensor;

use super::whole::Whole;
use crate::{Engine, Error, Result, Training};

/// An optimizer is given up to this many parameters at once, so that a GPU can update them in one launch.
const MOST_UPDATES_AT_ONCE: usize = 8;

/// The sums of the squares of some gradients, which may not have been read from the device yet.
pub(super) struct Squares {
    params: Vec<usize>,
    sums: SumsOfSquares,
}

impl Squares {
    pub(super) fn unread(&self) -> Option<Tensor<1>> {
        self.sums.unread()
    }

    /// By parameter, given the values of [`Squares::unread`].
    pub(super) fn finish(self, read: &[f32]) -> BTreeMap<usize, f64> {
        self.params
            .into_iter()
            .zip(self.sums.finish(read))
            .collect()
    }
}

/// Updates that wait to be handed to one optimizer together.
struct UpdateBatch {
    optimizer: Arc<dyn Optimizer>,
    needs_whole: bool,
    updates: Vec<Update>,
}

impl Engine {
    pub(super) fn squares_of(&self, gradients: &BTreeMap<usize, Tensor<1>>) -> Result<Squares> {
        let not_empty = gradients
            .iter()
            .filter(|(_, gradient)| gradient.dims() != [0]);
        let (params, tensors) = not_empty
            .map(|(&param, gradient)| (param, gradient.clone()))
            .unzip();
        Ok(Squares {
            params,
            sums: self.kernels.sums_of_squares(tensors)?,
        })
    }

    /// The norm of the whole model's gradient, each value counted once. NaN if any rank has one that is not finite.
    pub fn gradient_norm(&self) -> Result<f64> {
        let squares = match self.gradients.squares() {
            Some(squares) => squares,
            None => {
                let squares = self.squares_of(&self.gradients.all_reduced())?;
                let read = host::read_all(squares.unread().into_iter().collect())?;
                squares.finish(&read)
            }
        };
        let mut own = 0.0;
        for (param, squares) in squares {
            // A copy adds nothing, unless it alone went wrong.
            if !squares.is_finite() {
                own = f64::NAN;
            } else if self.plan.placements[&param].is_primary {
                own += squares;
            }
        }
        let by_rank = self
            .mesh
            .world
            .exchange("the gradient norm", f64::to_bits(own))?;
        Ok(by_rank.into_iter().map(f64::from_bits).sum::<f64>().sqrt())
    }

    /// Applies each parameter's optimizer to its gradient times `gradient_scale`, which is how to clip, and frees the
    /// gradients.
    pub fn update(&mut self, lr: f64, gradient_scale: f64) -> Result<()> {
        let lacks_gradient =
            |&param: &usize| self.plan.trains(param) && self.gradients.reduced(param).is_none();
        if self.plan.placements.keys().any(lacks_gradient) {
            return Err(Error::Misuse(
                "there is no gradient to apply; call `forward_backward` before each `update`"
                    .into(),
            ));
        }
        if let Some(saving) = &mut self.saving {
            saving.make_room();
        }
        for param in (0..self.plan.training.len()).filter(|&param| self.plan.trains(param)) {
            self.optimizer
                .set_updates(param, self.optimizer.updates(param) + 1);
        }

        // A CPU gains nothing from a batch, and frees each gradient sooner without one.
        let most_at_once = if host::is_cpu(&self.device()) {
            1
        } else {
            MOST_UPDATES_AT_ONCE
        };
        let mut waiting: Option<UpdateBatch> = None;
        for (param, gradient) in self.gradients.take_reduced() {
            let Some(training) = &self.plan.training[param] else {
                continue;
            };
            self.note_progress();
            let specs = self.plan.state_specs(param);
            let needs_whole = training.optimizer.needs_whole(self.plan.param(param))
                || specs.iter().any(|spec| spec.shape.is_some());
            if self.plan.placements[&param].stored.is_empty() && !needs_whole {
                // Other ranks change this weight, so any gathered copy is out of date.
                self.weights.set_gathered(param, None);
                continue;
            }

            let is_apart = |batch: &mut UpdateBatch| {
                needs_whole || !Arc::ptr_eq(&batch.optimizer, &training.optimizer)
            };
            if let Some(batch) = waiting.take_if(is_apart) {
                self.apply(batch)?;
            }
            let mut update =
                self.take_for_update(param, gradient, gradient_scale, &specs, needs_whole)?;
            update.lr = lr * training.lr_scale;
            update.weight_decay = training.weight_decay;
            waiting
                .get_or_insert_with(|| UpdateBatch::new(training, needs_whole))
                .updates
                .push(update);
            // Whole parameters are large, so they exist one at a time.
            if let Some(batch) =
                waiting.take_if(|batch| needs_whole || batch.updates.len() == most_at_once)
            {
                self.apply(batch)?;
            }
        }
        match waiting {
            Some(batch) => self.apply(batch),
            None => Ok(()),
        }
    }

    /// Moves the weight and the state of `param` out of their stores, so that the optimizer can change them in place.
    fn take_for_update(
        &self,
        param: usize,
        gradient: Tensor<1>,
        gradient_scale: f64,
        specs: &[StateSpec],
        needs_whole: bool,
    ) -> Result<Update> {
        let whole = Whole::new(&self.plan, &self.mesh, param);
        let gather = |window| {
            if needs_whole {
                whole.gather(window)
            } else {
                Ok(window)
            }
        };
        let mut state = self.optimizer.take_tensors(param);
        if state.is_empty() {
            let placement = &self.plan.placements[&param];
            state = specs
                .iter()
                .map(|spec| host::zeros(placement.state_region(spec).len(), &self.device()))
                .collect();
        }

        let gradient = Gradient::new(
            gather(gradient)?,
            gradient_scale as f32,
            self.kernels.clone(),
        );
        let mut update = Update::new(
            self.plan.param(param).clone(),
            gather(self.weights.take_stored(param))?,
            gradient,
        );
        for (tensor, spec) in state.into_iter().zip(specs) {
            update.state.push(if spec.shape.is_some() {
                tensor
            } else {
                gather(tensor)?
            });
        }
        update.count = self.optimizer.updates(param);
        Ok(update)
    }

    /// Runs the optimizer, and puts its results back into the stores.
    fn apply(
        &self,
        UpdateBatch {
            optimizer,
            needs_whole,
            updates,
        }: UpdateBatch,
    ) -> Result<()> {
        let lens = |weight: &Tensor<1>, state: &[Tensor<1>]| -> Vec<_> {
            [weight]
                .into_iter()
                .chain(state)
                .map(Tensor::dims)
                .collect()
        };
        let given: Vec<_> = updates
            .iter()
            .map(|update| (update.param.index(), lens(&update.weight, &update.state)))
            .collect();
        for ((param, given_lens), (weight, state)) in
            given.into_iter().zip(optimizer.update_all(updates)?)
        {
            if lens(&weight, &state) != given_lens {
                return Err(Error::Misuse(format!(
                    "the optimizer of `{}` must return tensors as long as those it got",
                    self.plan.param(param).path()
                )));
            }
            let whole = Whole::new(&self.plan, &self.mesh, param);
            let own_window = |tensor| {
                if needs_whole {
                    whole.own_window(tensor)
                } else {
                    tensor
                }
            };
            let own_state = |(tensor, spec): (_, StateSpec)| {
                if spec.shape.is_some() {
                    tensor
                } else {
                    own_window(tensor)
                }
            };
            self.weights.set_stored(param, own_window(weight));
            self.optimizer.set_tensors(
                param,
                state
                    .into_iter()
                    .zip(self.plan.state_specs(param))
                    .map(own_state)
                    .collect(),
            );
        }
        Ok(())
    }
}

impl UpdateBatch {
    fn new(training: &Training, needs_whole: bool) -> Self {
        Self {
            optimizer: training.optimizer.clone(),
            needs_whole,
            updates: Vec::new(),
        }
    }
}
