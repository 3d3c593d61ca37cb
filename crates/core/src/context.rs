//! What a part of a model is given besides its input.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ashloom_kernels::{Cpu, Key};
use burn::Tensor;
use burn::tensor::{Device, Int, TensorData};

use crate::engine::{Divisor, Extent, Pass, Runtime, Term};
use crate::model::Part;
use crate::{Error, Param, Result, Sample, Split};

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
        self.pass.step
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
        self.ids(self.per_token(|sample, at| sample.inputs[at]))
    }

    /// Each token's position within its document, `[batch, seq]`.
    pub fn positions(&self) -> Tensor<2, Int> {
        let (all, seq_len) = (self.all_positions(), self.pass.batch.seq_len());
        self.ids(all.chunks(seq_len).flat_map(|row| row[self.held_positions()].to_vec()).collect())
    }

    /// Each token's document, `[batch, seq]`; zero where the data has none.
    pub fn documents(&self) -> Tensor<2, Int> {
        self.ids(self.per_token(|sample, at| sample.documents.as_ref().map_or(0, |documents| documents[at])))
    }

    /// One where there is a target and zero where it is masked, `[batch, seq]`.
    pub fn target_mask(&self) -> Tensor<2> {
        let mask = self.per_token(|sample, at| f32::from(sample.targets[at].is_some()));
        Tensor::from_data(TensorData::new(mask, self.token_shape()), &self.device())
    }

    /// One of the samples' own fields, `[batch, seq, values per position]`, or `None` if they lack it, as they do
    /// during generation.
    pub fn field(&self, name: &str) -> Option<Tensor<3>> {
        let (batch, held) = (self.pass.batch, self.held_positions());
        let width = batch.samples()[0].fields.get(name)?.len() / batch.seq_len();
        let rows = batch.samples().iter().flat_map(|sample| &sample.fields[name][held.start * width..held.end * width]);
        let data = TensorData::new(rows.copied().collect(), [batch.rows().len(), held.len(), width]);
        Some(Tensor::from_data(data, &self.device()))
    }

    /// Keeps a value for later parts, on whichever pipeline stage they run. Gradients flow back through it.
    pub fn keep(&self, name: &str, value: impl Into<Carried>) {
        self.carried.borrow_mut().insert(name.to_owned(), value.into());
    }

    /// A whole tensor that this or an earlier part kept.
    pub fn recall(&self, name: &str) -> Result<Tensor<3>> {
        match self.carried.borrow().get(name) {
            Some(Carried::Whole(tensor)) => Ok(tensor.clone()),
            _ => Err(self.mistake(format!("no whole tensor `{name}` was kept; call `ctx.keep` before"))),
        }
    }

    /// A split value that this or an earlier part kept.
    pub fn recall_split(&self, name: &str) -> Result<Split> {
        match self.carried.borrow().get(name) {
            Some(Carried::Split(split)) => Ok(split.clone()),
            _ => Err(self.mistake(format!("no split value `{name}` was kept; call `ctx.keep` before"))),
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
        let term = Term { name: name.to_owned(), sum: sum.sum(), divisor: Divisor::Global(per) };
        self.terms.borrow_mut().push((term, Some(weight)));
    }

    /// Logs as `name` the total of `sum` over the total of `count`, across the global batch and all parts.
    pub fn add_metric(&self, name: &str, sum: Tensor<1>, count: f64) {
        let term = Term { name: name.to_owned(), sum: sum.inner().sum(), divisor: Divisor::Own(count) };
        self.terms.borrow_mut().push((term, None));
    }

    pub(crate) fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.pass.runtime
    }

    /// The fused kernels, where tensors are on the CPU.
    pub(crate) fn cpu(&self) -> Option<Cpu> {
        self.pass.kernels
    }

    pub(crate) fn mistake(&self, what: String) -> Error {
        Error::Model(format!("in {}, {what}", self.part))
    }

    /// This rank's values of `param`, flat and untracked.
    pub(crate) fn values_of(&self, param: &Param) -> Result<Tensor<1>> {
        if self.part.params().binary_search(&param.index()).is_err() {
            let path = param.path();
            return Err(
                self.mistake(format!("`{path}` is used but not declared; declare it there in `scope.shared()`"))
            );
        }
        self.runtime().value(param)
    }

    pub(crate) fn trains(&self, param: &Param) -> bool {
        self.anchor.is_some() && self.runtime().is_trainable(param)
    }

    /// How much of a parameter's gradient comes from using it on whole tensors.
    pub(crate) fn extent(&self) -> Extent {
        if self.sequence_split { Extent::Partial } else { Extent::Complete }
    }

    /// Numbers the calls within the part that need an identity. Every layout makes them in the same order.
    pub(crate) fn next_site(&self) -> u64 {
        self.sites.replace(self.sites.get() + 1)
    }

    /// A fresh key for each sample, which depends on its place in the global batch and not on the layout.
    pub(crate) fn sample_keys(&self) -> impl Iterator<Item = Key> + use<> {
        let step = Key::new(self.pass.seed).named("dropout").at(self.step());
        let site = step.at(self.part.index as u64).at(self.next_site());
        self.pass.batch.rows().map(move |row| site.at(row as u64))
    }

    /// The positions that whole tensors hold.
    pub(crate) fn held_positions(&self) -> Range<usize> {
        let (seq_len, peers) = (self.pass.batch.seq_len(), self.runtime().peers());
        if self.sequence_split { peers.range_of(seq_len) } else { 0..seq_len }
    }

    /// The position within its document of every token, held or not.
    pub(crate) fn all_positions(&self) -> Vec<u32> {
        let cached = self.pass.cache.map_or(0, |cache| cache.borrow().len()) as u32;
        let indices = (0..self.pass.batch.seq_len() as u32).cycle();
        self.pass.batch.document_starts().into_iter().zip(indices).map(|(start, at)| cached + at - start).collect()
    }

    pub(crate) fn token_shape(&self) -> [usize; 2] {
        [self.pass.batch.rows().len(), self.held_positions().len()]
    }

    fn per_token<T>(&self, value: impl Fn(&Sample, usize) -> T + Copy) -> Vec<T> {
        self.pass
            .batch
            .samples()
            .iter()
            .flat_map(|sample| self.held_positions().map(move |at| value(sample, at)))
            .collect()
    }

    fn ids(&self, ids: Vec<u32>) -> Tensor<2, Int> {
        let ids = ids.into_iter().map(|id| id as i32).collect();
        Tensor::from_data(TensorData::new(ids, self.token_shape()), &self.device())
    }
}
