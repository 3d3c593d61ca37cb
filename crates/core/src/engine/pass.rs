//! Runs one part of a model on one micro-batch.
//!
//! A part's inputs and outputs are untracked. Each call makes its inputs the leaves of a new graph,
//! runs the model's code, and leaves the tracked outputs in a [`Tape`].
//!
//! Under sequence parallelism only tokenwise blocks work on a shard of the positions. A part whose
//! predecessor did otherwise scatters or gathers its inputs first.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use burn::Tensor;

use super::input_cache::{InputCache, StepInputs};
use super::kv_cache::KvCache;
use super::runtime::Runtime;
use super::tape::Tape;
use super::term::{Divisor, Per, Term};
use crate::kernels::Kernels;
use crate::model::{Code, Part};
use crate::ops::custom::placeholder;
use crate::ops::{self, exchange};
use crate::{Axis, Carried, Context, Error, Model, Result, Split, host};

/// What one part hands to the next: the hidden state first, then the kept values by name.
#[derive(Clone, Debug, Default)]
pub struct Activations {
    /// Untracked tensors, each `[batch, seq, any]`.
    pub tensors: Vec<Tensor<3>>,
    /// For each tensor after the first, its name, and its axis if the tensor is split.
    pub carried: Vec<(String, Option<Axis>)>,
}

/// Which gradients a call must be able to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// No gradient.
    Nothing,
    /// The gradients of the part's parameters.
    Params,
    /// The gradients of the part's parameters and of its input.
    ParamsAndInput,
}

/// The result of one call of one part.
pub struct PartOutput {
    /// The input of the next part; empty after the head.
    pub output: Activations,
    /// The loss and the other logged values.
    pub terms: Vec<Term>,
    /// What the backward pass needs, unless nothing was recorded.
    pub tape: Option<Tape>,
}

/// One micro-batch's way through a model.
pub struct Pass<'a> {
    /// The model.
    pub model: &'a Model,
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
    /// Whether to test, by extra work that changes no result, what the model claims about the axes that it mixes.
    pub probing: bool,
    /// Whether the whole backward pass comes next. Doing some of its work early then costs no memory.
    pub backward_follows: bool,
    /// The keys and values of earlier tokens, during generation.
    pub cache: Option<&'a RefCell<KvCache>>,
}

impl<'a> Pass<'a> {
    /// A pass for evaluation, with no option on.
    pub fn new(
        model: &'a Model,
        runtime: Arc<dyn Runtime>,
        kernels: Arc<dyn Kernels>,
        inputs: StepInputs<'a>,
        input_cache: &'a InputCache,
    ) -> Self {
        Self {
            model,
            runtime,
            kernels,
            inputs,
            input_cache,
            training: false,
            sequence_parallel: false,
            probing: false,
            backward_follows: false,
            cache: None,
        }
    }

    /// Runs part `index` on the output of the part before it.
    pub fn forward(&self, index: usize, input: Activations, record: Record) -> Result<PartOutput> {
        let part = &self.model.parts()[index];
        let sequence_split = self.splits_sequence(part);
        if !(self.probing && sequence_split) {
            return self.run(part, input, record, sequence_split);
        }

        // Test the part's claim to be tokenwise, by also running the part on the whole sequence.
        let reference = self.run(part, input.clone(), Record::Nothing, false)?;
        let result = self.run(part, input, record, true)?;
        self.check_tokenwise(part, reference.output, &result.output)?;
        Ok(result)
    }

    /// Runs the head up to its whole logits, `[batch, seq, vocab]`. With `last_only`, the logits
    /// are those of the last position.
    pub fn logits(&self, input: Activations, last_only: bool) -> Result<Tensor<3>> {
        let parts = self.model.parts();
        let part = &parts[parts.len() - 1];
        let ctx = self.context(part, Record::Nothing, false);
        let x = self.unpack_input(&ctx, input)?;
        let (Code::Head(head), Some(x)) = (&part.code, x) else {
            return Err(no_input(part));
        };

        let mut logits = head.logits(x, &ctx)?.0;
        if last_only {
            logits = logits.last_position();
        }
        let logits = logits.compute(&ctx)?.into_whole(&ctx)?;

        let terms: Vec<Term> = ctx
            .terms
            .take()
            .into_iter()
            .map(|added| added.term)
            .collect();
        Term::run_checks(&terms)?;
        Ok(logits)
    }

    fn run(
        &self,
        part: &Part,
        mut input: Activations,
        record: Record,
        sequence_split: bool,
    ) -> Result<PartOutput> {
        let mut leaves = Vec::new();
        if record == Record::ParamsAndInput {
            let into_leaf = |tensor: Tensor<3>| tensor.autodiff().require_grad();
            leaves = input.tensors.into_iter().map(into_leaf).collect();
            input.tensors = leaves.clone();
        }

        let ctx = self.context(part, record, sequence_split);
        let x = self.unpack_input(&ctx, input)?;
        let mut output = run_model_code(&ctx, x)?;

        let losses = weighted_losses(&ctx);
        let terms = self.terms_to_report(&ctx);
        let tape = (record != Record::Nothing).then(|| Tape {
            leaves,
            outputs: output.tensors.clone(),
            losses,
        });

        output.tensors = output.tensors.into_iter().map(Tensor::inner).collect();
        Ok(PartOutput {
            output,
            terms,
            tape,
        })
    }

    /// Whether `part` runs under sequence parallelism.
    fn splits_sequence(&self, part: &Part) -> bool {
        let is_block = matches!(part.code, Code::Block(_));
        self.sequence_parallel
            && self.runtime.tp_group().size > 1
            && is_block
            && part.is_tokenwise()
    }

    fn context<'c>(&'c self, part: &'c Part, record: Record, sequence_split: bool) -> Context<'c> {
        let anchor = (record != Record::Nothing).then(|| {
            placeholder(&self.runtime.device())
                .autodiff()
                .require_grad()
        });
        Context {
            pass: self,
            part,
            sequence_split,
            anchor,
            carried: RefCell::default(),
            terms: RefCell::default(),
            site_count: Cell::new(0),
        }
    }

    /// Puts the kept values of `input` into `ctx`, and returns the hidden state if there is one.
    /// All whole tensors get the positions that the part expects.
    fn unpack_input(&self, ctx: &Context, input: Activations) -> Result<Option<Tensor<3>>> {
        let index = ctx.part.index;
        let arrives_split = index > 0 && self.splits_sequence(&self.model.parts()[index - 1]);
        let reshard = |x| match (arrives_split, ctx.sequence_split) {
            (false, true) => exchange::scatter_sequence(ctx, x),
            (true, false) => exchange::gather_sequence(ctx, x),
            _ => Ok(x),
        };

        let mut tensors = input.tensors.into_iter();
        let Some(hidden) = tensors.next() else {
            return Ok(None);
        };
        let hidden = reshard(hidden)?;

        for ((name, axis), tensor) in input.carried.into_iter().zip(tensors) {
            match axis {
                Some(axis) => ctx.keep(&name, Split { tensor, axis }),
                None => ctx.keep(&name, reshard(tensor)?),
            }
        }
        Ok(Some(hidden))
    }

    /// Takes the call's terms, untracked.
    fn terms_to_report(&self, ctx: &Context) -> Vec<Term> {
        // Without sequence parallelism all ranks of the group have the same terms, so only the
        // first rank reports them.
        if !ctx.sequence_split && self.runtime.tp_group().rank != 0 {
            return Vec::new();
        }

        let mut terms = Vec::new();
        for added in ctx.terms.take() {
            let mut term = added.term;
            term.sum = term.sum.inner();
            terms.push(term);
        }
        terms
    }

    /// Checks that the `actual` outputs of `part` under sequence parallelism match its `reference`
    /// outputs on the whole sequence.
    fn check_tokenwise(
        &self,
        part: &Part,
        reference: Activations,
        actual: &Activations,
    ) -> Result<()> {
        let local = self
            .runtime
            .tp_group()
            .range_of(self.inputs.batch.seq_len());

        for (mut expected, actual) in reference.tensors.into_iter().zip(&actual.tensors) {
            // A split value has all positions in both runs, and a whole tensor does not.
            if expected.dims() != actual.dims() {
                expected = expected.narrow(1, local.start, local.len());
            }
            if ops::differ(expected, actual.clone()) {
                return Err(Error::Model(format!(
                    "in {part}, operations mix the axis `seq`, which sequence parallelism cuts; \
                     `is_tokenwise` must return false"
                )));
            }
        }
        Ok(())
    }
}

/// Calls the part's own code on the hidden state `x`, and returns the tracked outputs. The head has
/// no outputs, and adds its loss to the context's terms instead.
fn run_model_code(ctx: &Context, x: Option<Tensor<3>>) -> Result<Activations> {
    let hidden = match (&ctx.part.code, x) {
        (Code::Embed(embed), _) => embed.forward(ctx.tokens(), ctx)?,
        (Code::Block(block), Some(x)) => block.forward(x, ctx)?,
        (Code::Head(head), Some(x)) => {
            let logits = head.logits(x, ctx)?;
            let loss = head.loss(logits, ctx)?; // [batch, seq]
            check_term_names(ctx)?;
            check_token_shape(ctx, "the loss", &loss.dims())?;

            let masked_loss = host::flatten(loss * ctx.target_mask());
            ctx.add_loss(Term::LOSS, masked_loss, Per::Target, 1.0);
            return Ok(Activations::default());
        }
        (_, None) => return Err(no_input(ctx.part)),
    };
    check_term_names(ctx)?;
    pack_output(ctx, hidden)
}

/// The hidden state, followed by the values that are kept in `ctx`.
fn pack_output(ctx: &Context, hidden: Tensor<3>) -> Result<Activations> {
    check_token_shape(ctx, "the output", &hidden.dims())?;
    let mut output = Activations {
        tensors: vec![hidden],
        carried: Vec::new(),
    };

    for (name, value) in ctx.carried.take() {
        match value {
            Carried::Whole(tensor) => {
                check_token_shape(ctx, &format!("`{name}`"), &tensor.dims())?;
                output.tensors.push(tensor);
                output.carried.push((name, None));
            }
            Carried::Split(split) => {
                output.tensors.push(ops::cast::to_f32(split.tensor));
                output.carried.push((name, Some(split.axis)));
            }
        }
    }
    Ok(output)
}

/// The call's tracked loss terms, each times its weight and divided by its global count.
fn weighted_losses(ctx: &Context) -> Vec<Tensor<1>> {
    let mut losses = Vec::new();
    for added in ctx.terms.borrow().iter() {
        if let Some(weight) = added.loss_weight
            && let Divisor::Global(per) = added.term.divisor
            && added.term.sum.is_tracked()
        {
            // The count changes from step to step, so a captured graph needs it as an input.
            let factor = ctx.float_input(format!("{weight} per {per:?}"), move |inputs| {
                vec![(f64::from(weight) * inputs.counts.reciprocal(per)) as f32]
            });
            losses.push(added.term.sum.clone() * factor);
        }
    }
    losses
}

fn check_term_names(ctx: &Context) -> Result<()> {
    for added in ctx.terms.borrow().iter() {
        let name = added.term.name.as_str();
        if Term::RESERVED.contains(&name) {
            return Err(ctx.model_error(format!(
                "a term is named `{name}`, which the trainer uses; rename it"
            )));
        }
    }
    Ok(())
}

fn check_token_shape(ctx: &Context, what: &str, dims: &[usize]) -> Result<()> {
    if dims[..2] == ctx.token_shape() {
        return Ok(());
    }
    Err(ctx.model_error(format!(
        "{what} has the shape {dims:?}; it must keep the axes `batch` and `seq`, {:?}",
        ctx.token_shape()
    )))
}

fn no_input(part: &Part) -> Error {
    Error::Engine(format!("{part} was run without an input").into())
}
