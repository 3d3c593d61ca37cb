//! All that is the same for every part in a pass.

use std::cell::RefCell;
use std::sync::Arc;

use super::input_cache::{InputCache, StepInputs};
use super::kv_cache::KvCache;
use super::runtime::Runtime;
use crate::kernels::Kernels;
use crate::logits_form::Logits;

/// One micro-batch's way through a model.
pub struct Pass<'a> {
    /// The model's number of token ids.
    pub vocab_size: usize,
    /// The model's parameters, and the collectives.
    pub runtime: Arc<dyn Runtime>,
    /// How operations are computed.
    pub kernels: Arc<dyn Kernels>,
    /// The micro-batch, and its place in the run.
    pub inputs: StepInputs<'a>,
    /// The tensors that have been made from `inputs`.
    pub input_cache: &'a InputCache,
    /// Whether dropout is on.
    pub training: bool,
    /// Whether tokenwise blocks divide the positions among the tensor-parallel group.
    pub sequence_parallel: bool,
    /// Whether all parts divide the positions among the context-parallel group.
    pub context_parallel: bool,
    /// Whether to test, by extra work that changes no result, what the model claims about the axes that it mixes.
    pub probing: bool,
    /// Whether to test also that the model's results depend neither on chance nor on how the batch is divided.
    pub probing_batch: bool,
    /// Whether the whole backward pass comes next. Doing some of its work early then costs no memory.
    pub backward_follows: bool,
    /// Whether no result may depend on `backward_follows`.
    pub is_exact: bool,
    /// The keys and values of earlier tokens, during generation.
    pub cache: Option<&'a RefCell<KvCache>>,
    /// What a frozen model made of the same micro-batch, in a pass that reaches the head.
    pub frozen_logits: Option<Logits>,
}

impl<'a> Pass<'a> {
    /// A pass for evaluation, with no option on.
    pub fn new(
        vocab_size: usize,
        runtime: Arc<dyn Runtime>,
        kernels: Arc<dyn Kernels>,
        inputs: StepInputs<'a>,
        input_cache: &'a InputCache,
    ) -> Self {
        Self {
            vocab_size,
            runtime,
            kernels,
            inputs,
            input_cache,
            training: false,
            sequence_parallel: false,
            context_parallel: false,
            probing: false,
            probing_batch: false,
            backward_follows: false,
            is_exact: false,
            cache: None,
            frozen_logits: None,
        }
    }
}
