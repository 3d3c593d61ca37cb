//! What a part of a model is given besides its input.
//!
//! A [`Context`] lives for one call of one part. Through the context the part reads the batch and
//! its parameters, passes values on to later parts, and adds terms to the loss.
//!
//! Every tensor that is made from the batch goes through the pass's input cache, as a recipe with a
//! name. A name must tell apart all that its recipe captures, such as this rank's positions.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{Device, Int};

use crate::kernels::Kernels;
use crate::part::{Part, PartKind};
use crate::pass::{
    Divisor, GradientPlacement, GroupRank, Pass, Runtime, Site, StepInputs, Term, TokenGroup,
};
use crate::{Axis, Error, Logits, Param, Per, Result, Sample, Split, host};

/// A value that one part keeps for later parts, with [`Context::keep`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Carried {
    /// A tensor shaped `[batch, seq, any]`.
    Whole(Tensor<3>),
    /// A value along an axis.
    Split(Split),
}

impl From<Tensor<3>> for Carried {
    fn from(tensor: Tensor<3>) -> Self {
        Self::Whole(tensor)
    }
}

impl From<Split> for Carried {
    fn from(split: Split) -> Self {
        Self::Split(split)
    }
}

/// A term as a part added it.
pub(crate) struct AddedTerm {
    pub term: Term,
    /// The term's weight in the loss, or `None` for a metric or a check.
    pub loss_weight: Option<f32>,
}

/// One call of one part: its batch, its step, its parameters' values, and what earlier parts kept
/// for it.
pub struct Context<'a> {
    pub(crate) pass: &'a Pass<'a>,
    pub(crate) part: &'a Part,
    /// Whether this call uses sequence parallelism, so that whole tensors hold only this rank's
    /// shard of the positions.
    pub(crate) sequence_split: bool,
    /// A tracked tensor, for operations that have parameters but no tracked input. `None` when
    /// nothing is recorded.
    pub(crate) anchor: Option<Tensor<3>>,
    pub(crate) carried: RefCell<BTreeMap<String, Carried>>,
    pub(crate) terms: RefCell<Vec<AddedTerm>>,
    /// The choices of each of the call's routings, at all positions of this rank's context shard.
    pub(crate) routings: RefCell<Vec<Arc<[usize]>>>,
    /// How many sites [`Context::next_site`] has given out.
    pub(crate) site_count: Cell<u64>,
}

impl Context<'_> {
    /// The step, counted from 1.
    pub fn step(&self) -> u64 {
        self.pass.input_cache.note_step_was_read();
        self.pass.inputs.step
    }

    /// How many passes over the training data came before this step: 0 at first, and 1.5 in the middle
    /// of the second pass.
    pub fn epoch(&self) -> f64 {
        self.pass.input_cache.note_step_was_read();
        self.pass.inputs.epoch
    }

    /// Whether this is training, rather than evaluation or generation.
    pub fn is_training(&self) -> bool {
        self.pass.training
    }

    /// The device to create tensors on.
    pub fn device(&self) -> Device {
        self.runtime().device()
    }

    /// The input tokens, `[batch, seq]`.
    #[doc(alias = "input_ids")]
    pub fn tokens(&self) -> Tensor<2, Int> {
        self.id_per_token("tokens", |sample, position| sample.inputs[position])
    }

    /// Each token's position within its document, `[batch, seq]`.
    #[doc(alias = "position_ids")]
    pub fn positions(&self) -> Tensor<2, Int> {
        self.positions_at(self.local_positions())
    }

    /// Each token's document, `[batch, seq]`; zero where the data has no documents.
    pub fn documents(&self) -> Tensor<2, Int> {
        self.id_per_token("documents", |sample, position| match &sample.documents {
            Some(documents) => documents[position],
            None => 0,
        })
    }

    /// The token to predict at each position, `[batch, seq]`; zero where the target is masked.
    #[doc(alias = "labels")]
    pub fn targets(&self) -> Tensor<2, Int> {
        self.targets_ahead(0)
    }

    /// The targets of the tokens `ahead` positions later, `[batch, seq]`; zero past the end of a document.
    pub fn targets_ahead(&self, ahead: usize) -> Tensor<2, Int> {
        self.id_per_token(
            &format!("targets {ahead} ahead or zero"),
            move |sample, position| sample.target_ahead(position, ahead).unwrap_or(0),
        )
    }

    /// One where there is a target and zero where the target is masked, `[batch, seq]`.
    #[doc(alias = "loss_mask")]
    pub fn target_mask(&self) -> Tensor<2> {
        self.target_mask_ahead(0)
    }

    /// One of the samples' own fields, `[batch, seq, values per position]`. `None` if the samples
    /// lack the field, as they do during generation.
    pub fn field(&self, name: &str) -> Option<Tensor<3>> {
        let batch = self.pass.inputs.batch;
        let width = batch.samples()[0].fields.get(name)?.len() / batch.seq_len();
        let local = self.local_positions();
        let field = name.to_owned();

        let values = self.float_input(format!("field {name} in {local:?}"), move |inputs| {
            let mut values = Vec::new();
            for sample in inputs.batch.samples() {
                let row = &sample.fields[&field];
                values.extend_from_slice(&row[local.start * width..local.end * width]);
            }
            values
        });

        let [rows, seq] = self.token_shape();
        Some(values.reshape([rows, seq, width]))
    }

    /// The logits that the run's frozen model gives for this micro-batch, with no dropout and no gradient. Only an
    /// [`Objective`](crate::Objective) can ask for them.
    ///
    /// # Errors
    /// [`Error::Model`] outside an objective whose
    /// [`needs_frozen_model`](crate::Objective::needs_frozen_model) returns true.
    #[doc(alias = "ref_model", alias = "teacher")]
    pub fn frozen_logits(&self) -> Result<Logits> {
        match &self.pass.frozen_logits {
            Some(logits) if matches!(self.part.kind, PartKind::Head(_)) => Ok(logits.clone()),
            _ => Err(self.model_error(
                "there are no frozen logits; read them in an objective whose `needs_frozen_model` returns true".into(),
            )),
        }
    }

    /// Keeps a value for later parts, on whichever pipeline stage they run. Gradients flow back
    /// through the value.
    pub fn keep(&self, name: &str, value: impl Into<Carried>) {
        self.carried
            .borrow_mut()
            .insert(name.to_owned(), value.into());
    }

    /// A whole tensor that this part or an earlier part kept.
    pub fn recall(&self, name: &str) -> Result<Tensor<3>> {
        match self.carried.borrow().get(name) {
            Some(Carried::Whole(tensor)) => Ok(tensor.clone()),
            _ => Err(self.model_error(format!(
                "no whole tensor `{name}` was kept; call `ctx.keep` before"
            ))),
        }
    }

    /// A split value that this part or an earlier part kept.
    pub fn recall_split(&self, name: &str) -> Result<Split> {
        match self.carried.borrow().get(name) {
            Some(Carried::Split(split)) => Ok(split.clone()),
            _ => Err(self.model_error(format!(
                "no split value `{name}` was kept; call `ctx.keep` before"
            ))),
        }
    }

    /// Stops passing a kept value on, after its last use.
    pub fn forget(&self, name: &str) {
        self.carried.borrow_mut().remove(name);
    }

    /// Adds `weight * sum / count` to the loss, and logs `sum / count` as `name`. `per` says what
    /// is counted.
    ///
    /// `sum` covers the tokens of this call. It may hold many values, which are then added in a fixed order, unlike by
    /// Burn's `sum()`. Terms of one name from several parts add up.
    #[doc(alias = "aux_loss")]
    pub fn add_loss(&self, name: &str, sum: Tensor<1>, per: Per, weight: f32) {
        let term = Term {
            name: name.to_owned(),
            sum: host::total(sum),
            divisor: Divisor::Global(per),
        };
        self.add_term(term, Some(weight));
    }

    /// Logs as `name` the total of `sum` divided by the total of `count`. Both totals are over the
    /// global batch and all parts.
    pub fn add_metric(&self, name: &str, sum: Tensor<1>, count: f64) {
        let term = Term {
            name: name.to_owned(),
            sum: host::total(sum.inner()),
            divisor: Divisor::Own(count),
        };
        self.add_term(term, None);
    }
}

// What the layers and operations of this crate use.
impl Context<'_> {
    pub(crate) fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.pass.runtime
    }

    pub(crate) fn kernels(&self) -> &Arc<dyn Kernels> {
        &self.pass.kernels
    }

    /// Whether other ranks hold some entries of `axis` that this rank lacks.
    pub(crate) fn is_cut(&self, axis: Axis) -> bool {
        self.runtime().share(axis).is_cut(axis)
    }

    /// An error for a mistake in this part's code.
    pub(crate) fn model_error(&self, mistake: String) -> Error {
        Error::Model(format!("in {}, {mistake}", self.part))
    }

    /// Makes the step fail with `error` if the one value of `flag` is not zero. The flag is read
    /// together with the step's losses, so the host need not wait for the device here.
    pub(crate) fn fail_later_if(&self, flag: Tensor<1>, error: Error) {
        let term = Term {
            name: error.to_string(),
            sum: flag,
            divisor: Divisor::Check,
        };
        self.add_term(term, None);
    }

    /// A flat tensor that `recipe` makes from the step's inputs, once per pass for each `name`.
    pub(crate) fn float_input(
        &self,
        name: String,
        recipe: impl Fn(StepInputs) -> Vec<f32> + Send + 'static,
    ) -> Tensor<1> {
        let cache = self.pass.input_cache;
        cache.floats(name, self.pass.inputs, &self.device(), recipe)
    }

    /// [`Context::float_input`] for integers.
    pub(crate) fn int_input(
        &self,
        name: String,
        recipe: impl Fn(StepInputs) -> Vec<i32> + Send + 'static,
    ) -> Tensor<1, Int> {
        let cache = self.pass.input_cache;
        cache.ints(name, self.pass.inputs, &self.device(), recipe)
    }

    /// This rank's shard of `param`, flat and untracked.
    ///
    /// A part may read only the parameters that it declared, because the engine puts only those on
    /// the part's pipeline stage.
    pub(crate) fn param_values(&self, param: &Param) -> Result<Tensor<1>> {
        let is_declared = self.part.params().binary_search(&param.index()).is_ok();
        if !is_declared {
            let path = param.path();
            return Err(self.model_error(format!(
                "`{path}` is used but not declared; declare it there in `scope.shared()`"
            )));
        }
        self.runtime().value(param)
    }

    /// Whether this call must give `param` a gradient.
    pub(crate) fn trains(&self, param: &Param) -> bool {
        self.anchor.is_some() && self.runtime().is_trainable(param)
    }

    /// The placement of the gradient of a parameter that is applied to whole tensors.
    pub(crate) fn placement(&self) -> GradientPlacement {
        if self.sequence_split {
            GradientPlacement::Partial
        } else {
            GradientPlacement::Replicated
        }
    }

    /// Numbers the next call in this part that needs an identity.
    pub(crate) fn next_site(&self) -> Site {
        let call = self.site_count.get();
        self.site_count.set(call + 1);
        Site {
            part: self.part.index,
            call,
        }
    }

    /// The positions of each context-parallel rank, in order. Without context parallelism there is
    /// one shard.
    pub(crate) fn context_shards(&self) -> Vec<Range<usize>> {
        let seq_len = self.pass.inputs.batch.seq_len();
        // Sequence parallelism cuts each shard again, into equal pieces.
        let unit = if self.pass.sequence_parallel {
            self.runtime().tp_group().size
        } else {
            1
        };
        let shares = self.context_group().shares(seq_len / unit).into_iter();
        shares
            .map(|units| units.start * unit..units.end * unit)
            .collect()
    }

    /// This rank's place among those that divide the positions in this pass.
    pub(crate) fn context_group(&self) -> GroupRank {
        if self.pass.context_parallel {
            self.runtime().rank_in(TokenGroup::Context)
        } else {
            GroupRank { rank: 0, size: 1 }
        }
    }

    /// The positions that a [`Split`] holds on this rank: its context-parallel shard.
    pub(crate) fn context_positions(&self) -> Range<usize> {
        self.context_shards().swap_remove(self.context_group().rank)
    }

    /// The positions that whole tensors hold on this rank.
    pub(crate) fn local_positions(&self) -> Range<usize> {
        let shard = self.context_positions();
        if !self.sequence_split {
            return shard;
        }
        let piece = self.runtime().tp_group().range_of(shard.len());
        shard.start + piece.start..shard.start + piece.end
    }

    /// [`Context::target_mask`] for [`Context::targets_ahead`].
    pub(crate) fn target_mask_ahead(&self, ahead: usize) -> Tensor<2> {
        let local = self.local_positions();

        let mask = self.float_input(format!("mask {ahead} ahead in {local:?}"), move |inputs| {
            let targets = inputs.batch.targets(local.clone(), ahead);
            targets.map(|target| f32::from(target.is_some())).collect()
        });
        mask.reshape(self.token_shape())
    }

    /// The position within its document of each token at `indices` of the sequences, `[batch, indices]`.
    pub(crate) fn positions_at(&self, indices: Range<usize>) -> Tensor<2, Int> {
        let shape = [self.pass.inputs.batch.rows().len(), indices.len()];
        let cached_len = self.kv_cache_len();

        let positions = self.int_input(format!("positions in {indices:?}"), move |inputs| {
            let all_positions = inputs.batch.positions(cached_len);
            all_positions
                .chunks(inputs.batch.seq_len())
                .flat_map(|row| &row[indices.clone()])
                .map(|&position| position as i32)
                .collect()
        });
        positions.reshape(shape)
    }

    /// Whether the pass's terms are summed over a global batch. Those of generation are not.
    pub(crate) fn has_global_batch(&self) -> bool {
        self.pass.inputs.counts.sequences > 0
    }

    /// Logs how many of this call's tokens chose each expert.
    pub(crate) fn add_expert_load(&self, load: &[usize]) {
        let experts = load.len();
        let load = host::flat(load.iter().map(|&tokens| tokens as f32).collect());
        let term = Term {
            name: format!("the load of {experts} experts in {}", self.part),
            sum: host::send_to(load, self.device()),
            divisor: Divisor::ExpertLoad {
                part: self.part.index,
                experts,
            },
        };
        self.add_term(term, None);
    }

    /// The first two dimensions of whole tensors on this rank, `[batch, seq]`.
    pub(crate) fn token_shape(&self) -> [usize; 2] {
        let batch = self.pass.inputs.batch.rows().len();
        [batch, self.local_positions().len()]
    }

    /// The number of earlier tokens in the KV cache; zero outside generation.
    pub(crate) fn kv_cache_len(&self) -> usize {
        self.pass.cache.map_or(0, |cache| cache.borrow().len())
    }

    pub(crate) fn add_term(&self, term: Term, loss_weight: Option<f32>) {
        self.terms
            .borrow_mut()
            .push(AddedTerm { term, loss_weight });
    }

    /// `id_at(sample, position)` for each token, `[batch, seq]`.
    fn id_per_token(
        &self,
        name: &str,
        id_at: impl Fn(&Sample, usize) -> u32 + Send + 'static,
    ) -> Tensor<2, Int> {
        let local = self.local_positions();

        let ids = self.int_input(format!("{name} in {local:?}"), move |inputs| {
            let mut ids = Vec::new();
            for sample in inputs.batch.samples() {
                ids.extend(
                    local
                        .clone()
                        .map(|position| id_at(sample, position).cast_signed()),
                );
            }
            ids
        });
        ids.reshape(self.token_shape())
    }
}
