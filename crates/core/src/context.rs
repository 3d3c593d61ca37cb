//! What a part of a model is given besides its input.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ashloom_kernels::Key;
use burn::Tensor;
use burn::tensor::{Device, Int};

use crate::engine::{Divisor, GradientPlacement, Pass, Runtime, StepInputs, Term};
use crate::kernels::Kernels;
use crate::model::Part;
use crate::{Error, Param, Result, Sample, Split, host};

/// What a loss term is divided by. Each is counted over the global batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Per {
    /// The number of input tokens.
    Token,
    /// The number of unmasked targets.
    Target,
    /// The number of sequences.
    Sequence,
}

/// A value that one part keeps for later ones.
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

/// One call of one part: its batch, its step, its parameters' values, and what earlier parts kept for it.
pub struct Context<'a> {
    pub(crate) pass: &'a Pass<'a>,
    pub(crate) part: &'a Part,
    /// Whether whole tensors hold only this rank's run of positions.
    pub(crate) sequence_split: bool,
    /// A tracked tensor for operations that have parameters but no tracked input; `None` when nothing is recorded.
    pub(crate) anchor: Option<Tensor<3>>,
    pub(crate) carried: RefCell<BTreeMap<String, Carried>>,
    /// Each with its weight in the loss, if it is part of the loss.
    pub(crate) terms: RefCell<Vec<(Term, Option<f32>)>>,
    pub(crate) sites: Cell<u64>,
}

impl Context<'_> {
    /// The step, counted from 1.
    pub fn step(&self) -> u64 {
        self.pass.input_cache.told_step.set(true);
        self.pass.inputs.step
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
    pub fn tokens(&self) -> Tensor<2, Int> {
        self.ids("tokens", |sample, at| sample.inputs[at])
    }

    /// Each token's position within its document, `[batch, seq]`.
    pub fn positions(&self) -> Tensor<2, Int> {
        let (held, cached) = (self.held_positions(), self.cached_len());
        let name = format!("positions in {held:?}");
        let positions = move |inputs: StepInputs| {
            let all = inputs.batch.positions(cached);
            all.chunks(inputs.batch.seq_len())
                .flat_map(|row| &row[held.clone()])
                .map(|&at| at as i32)
                .collect()
        };
        self.feed_ints(name, positions).reshape(self.token_shape())
    }

    /// Each token's document, `[batch, seq]`; zero where the data has none.
    pub fn documents(&self) -> Tensor<2, Int> {
        self.ids("documents", |sample, at| {
            sample
                .documents
                .as_ref()
                .map_or(0, |documents| documents[at])
        })
    }

    /// One where there is a target and zero where it is masked, `[batch, seq]`.
    pub fn target_mask(&self) -> Tensor<2> {
        let mask = self.per_token(|sample, at| f32::from(sample.targets[at].is_some()));
        self.feed(format!("mask in {:?}", self.held_positions()), mask)
            .reshape(self.token_shape())
    }

    /// One of the samples' own fields, `[batch, seq, values per position]`, or `None` if they lack it, as they do
    /// during generation.
    pub fn field(&self, name: &str) -> Option<Tensor<3>> {
        let (batch, held, own_name) = (
            self.pass.inputs.batch,
            self.held_positions(),
            name.to_owned(),
        );
        let width = batch.samples()[0].fields.get(name)?.len() / batch.seq_len();
        let values = move |inputs: StepInputs| {
            let rows = inputs
                .batch
                .samples()
                .iter()
                .map(|sample| &sample.fields[&own_name]);
            rows.flat_map(|row| &row[held.start * width..held.end * width])
                .copied()
                .collect()
        };
        let [rows, seq] = self.token_shape();
        Some(
            self.feed(
                format!("field {name} in {:?}", self.held_positions()),
                values,
            )
            .reshape([rows, seq, width]),
        )
    }

    /// Keeps a value for later parts, on whichever pipeline stage they run. Gradients flow back through it.
    pub fn keep(&self, name: &str, value: impl Into<Carried>) {
        self.carried
            .borrow_mut()
            .insert(name.to_owned(), value.into());
    }

    /// A whole tensor that this or an earlier part kept.
    pub fn recall(&self, name: &str) -> Result<Tensor<3>> {
        match self.carried.borrow().get(name) {
            Some(Carried::Whole(tensor)) => Ok(tensor.clone()),
            _ => Err(self.mistake(format!(
                "no whole tensor `{name}` was kept; call `ctx.keep` before"
            ))),
        }
    }

    /// A split value that this or an earlier part kept.
    pub fn recall_split(&self, name: &str) -> Result<Split> {
        match self.carried.borrow().get(name) {
            Some(Carried::Split(split)) => Ok(split.clone()),
            _ => Err(self.mistake(format!(
                "no split value `{name}` was kept; call `ctx.keep` before"
            ))),
        }
    }

    /// Stops passing a kept value on, after its last use.
    pub fn forget(&self, name: &str) {
        self.carried.borrow_mut().remove(name);
    }

    /// Adds `weight * sum / count` to the loss, where `per` says what is counted, and logs `sum / count` as `name`.
    ///
    /// `sum` is over the tokens at hand. Terms of one name from several parts add up.
    pub fn add_loss(&self, name: &str, sum: Tensor<1>, per: Per, weight: f32) {
        let term = Term {
            name: name.to_owned(),
            sum: host::total(sum),
            divisor: Divisor::Global(per),
        };
        self.terms.borrow_mut().push((term, Some(weight)));
    }

    /// Logs as `name` the total of `sum` over the total of `count`, across the global batch and all parts.
    pub fn add_metric(&self, name: &str, sum: Tensor<1>, count: f64) {
        let term = Term {
            name: name.to_owned(),
            sum: host::total(sum.inner()),
            divisor: Divisor::Own(count),
        };
        self.terms.borrow_mut().push((term, None));
    }

    pub(crate) fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.pass.runtime
    }

    pub(crate) fn kernels(&self) -> &Arc<dyn Kernels> {
        &self.pass.kernels
    }

    /// Makes the step fail with `error` if the one value of `flag` is not zero. It is read with the step's losses.
    pub(crate) fn fail_later_if(&self, flag: Tensor<1>, error: Error) {
        self.terms.borrow_mut().push((
            Term {
                name: error.to_string(),
                sum: flag,
                divisor: Divisor::Check,
            },
            None,
        ));
    }

    /// A flat tensor from the batch. It is made once per pass for each `name`.
    pub(crate) fn feed(
        &self,
        name: String,
        recipe: impl Fn(StepInputs) -> Vec<f32> + Send + 'static,
    ) -> Tensor<1> {
        self.pass
            .input_cache
            .floats(name, self.pass.inputs, &self.device(), recipe)
    }

    pub(crate) fn feed_ints(
        &self,
        name: String,
        recipe: impl Fn(StepInputs) -> Vec<i32> + Send + 'static,
    ) -> Tensor<1, Int> {
        self.pass
            .input_cache
            .ints(name, self.pass.inputs, &self.device(), recipe)
    }

    pub(crate) fn mistake(&self, what: String) -> Error {
        Error::Model(format!("in {}, {what}", self.part))
    }

    /// This rank's values of `param`, flat and untracked.
    pub(crate) fn values_of(&self, param: &Param) -> Result<Tensor<1>> {
        if self.part.params().binary_search(&param.index()).is_err() {
            let path = param.path();
            return Err(self.mistake(format!(
                "`{path}` is used but not declared; declare it there in `scope.shared()`"
            )));
        }
        self.runtime().value(param)
    }

    pub(crate) fn trains(&self, param: &Param) -> bool {
        self.anchor.is_some() && self.runtime().is_trainable(param)
    }

    /// How much of a parameter's gradient comes from using it on whole tensors.
    pub(crate) fn placement(&self) -> GradientPlacement {
        if self.sequence_split {
            GradientPlacement::Partial
        } else {
            GradientPlacement::Replicated
        }
    }

    /// Numbers the calls within the part that need an identity. Every layout makes them in the same order.
    pub(crate) fn next_site(&self) -> Site {
        Site {
            part: self.part.index,
            call: self.sites.replace(self.sites.get() + 1),
        }
    }

    /// The positions that whole tensors hold.
    pub(crate) fn held_positions(&self) -> Range<usize> {
        let (seq_len, peers) = (self.pass.inputs.batch.seq_len(), self.runtime().tp_group());
        if self.sequence_split {
            peers.range_of(seq_len)
        } else {
            0..seq_len
        }
    }

    /// The number of earlier tokens in the generation cache.
    pub(crate) fn cached_len(&self) -> usize {
        self.pass.cache.map_or(0, |cache| cache.borrow().len())
    }

    pub(crate) fn token_shape(&self) -> [usize; 2] {
        [
            self.pass.inputs.batch.rows().len(),
            self.held_positions().len(),
        ]
    }

    fn per_token<T>(
        &self,
        value: fn(&Sample, usize) -> T,
    ) -> impl Fn(StepInputs) -> Vec<T> + Send + use<T> {
        let held = self.held_positions();
        move |inputs| {
            inputs
                .batch
                .samples()
                .iter()
                .flat_map(|sample| held.clone().map(|at| value(sample, at)))
                .collect()
        }
    }

    fn ids(&self, name: &str, id: fn(&Sample, usize) -> u32) -> Tensor<2, Int> {
        let (name, ids) = (
            format!("{name} in {:?}", self.held_positions()),
            self.per_token(id),
        );
        self.feed_ints(name, move |inputs| {
            ids(inputs).into_iter().map(u32::cast_signed).collect()
        })
        .reshape(self.token_shape())
    }
}

/// One call within one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    part: usize,
    call: u64,
}

impl Site {
    /// A key for each sample, which depends on its place in the global batch and not on the layout.
    pub(crate) fn sample_keys(self, inputs: StepInputs) -> impl Iterator<Item = Key> + use<> {
        let site = Key::new(inputs.seed)
            .named("dropout")
            .at(inputs.step)
            .at(self.part as u64)
            .at(self.call);
        inputs.batch.rows().map(move |row| site.at(row as u64))
    }
}
