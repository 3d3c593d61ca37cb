//! Runs one part of a model on one micro-batch.
//!
//! A part's inputs and outputs are untracked. Each call puts its inputs on the [`Tape`], runs the
//! model's code, and leaves the tracked outputs there.
//!
//! Under sequence parallelism only tokenwise blocks work on a shard of the positions. A part whose
//! predecessor did otherwise scatters or gathers its inputs first.

use std::cell::{Cell, RefCell};

use burn::Tensor;

use super::tape::Tape;
use crate::model::Code;
use crate::ops::{self, exchange};
use crate::part::{Part, PartKind};
use crate::pass::{Divisor, Pass, Per, Term};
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
}

impl Pass<'_> {
    /// Runs part `index` on the output of the part before it, and adds to `tape` what `record` asks for.
    pub fn forward(
        &self,
        model: &Model,
        index: usize,
        input: Activations,
        record: Record,
        tape: &mut Tape,
    ) -> Result<PartOutput> {
        let part = &model.parts()[index];
        let sequence_split = self.splits_sequence(part);
        let mut ctx = self.context(part, sequence_split);
        if !(self.probing && sequence_split) {
            return self.run(model, &mut ctx, input, record, tape);
        }

        // Test the part's claim to be tokenwise, by also running the part on the whole sequence.
        let mut whole_ctx = self.context(part, false);
        let reference = self.run(model, &mut whole_ctx, input.clone(), Record::Nothing, tape)?;
        let result = self.run(model, &mut ctx, input, record, tape)?;
        check_tokenwise(&whole_ctx, &reference.output, &ctx, &result.output)?;
        Ok(result)
    }

    /// Runs the head up to its whole logits, `[batch, seq, vocab]`. With `last_only`, the logits
    /// are those of the last position.
    pub fn logits(&self, model: &Model, input: Activations, last_only: bool) -> Result<Tensor<3>> {
        let part = &model.parts()[model.parts().len() - 1];
        let ctx = self.context(part, false);
        let x = self.unpack_input(model, &ctx, input)?;
        let (Code::Head(head), Some(x)) = (&model.code[part.index], x) else {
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
        model: &Model,
        ctx: &mut Context,
        mut input: Activations,
        record: Record,
        tape: &mut Tape,
    ) -> Result<PartOutput> {
        let index = ctx.part.index;
        let mut recording = None;
        if record != Record::Nothing {
            let tracked_inputs: &mut [_] = if record == Record::ParamsAndInput {
                &mut input.tensors
            } else {
                &mut []
            };
            let part = tape.begin_part(index, tracked_inputs, &ctx.device());
            ctx.anchor = Some(part.anchor());
            recording = Some(part);
        }

        let x = self.unpack_input(model, ctx, input)?;
        let mut output = run_model_code(&model.code[index], ctx, x)?;
        if let Some(part) = recording {
            part.end(&output.tensors, weighted_losses(ctx));
        }

        output.tensors = output.tensors.into_iter().map(Tensor::inner).collect();
        Ok(PartOutput {
            output,
            terms: self.terms_to_report(ctx),
        })
    }

    /// Whether `part` runs under sequence parallelism.
    fn splits_sequence(&self, part: &Part) -> bool {
        let is_block = part.kind == PartKind::Block;
        self.sequence_parallel
            && self.runtime.tp_group().size > 1
            && is_block
            && part.is_tokenwise()
    }

    /// A context in which nothing is recorded.
    fn context<'c>(&'c self, part: &'c Part, sequence_split: bool) -> Context<'c> {
        Context {
            pass: self,
            part,
            sequence_split,
            anchor: None,
            carried: RefCell::default(),
            terms: RefCell::default(),
            routings: RefCell::default(),
            site_count: Cell::new(0),
        }
    }

    /// Puts the kept values of `input` into `ctx`, and returns the hidden state if there is one.
    /// All whole tensors get the positions that the part expects.
    fn unpack_input(
        &self,
        model: &Model,
        ctx: &Context,
        input: Activations,
    ) -> Result<Option<Tensor<3>>> {
        let index = ctx.part.index;
        let arrives_split = index > 0 && self.splits_sequence(&model.parts()[index - 1]);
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
}

/// Checks that a part's `actual` outputs under sequence parallelism match its `reference` outputs on
/// the whole sequence, token by token.
fn check_tokenwise(
    whole_ctx: &Context,
    reference: &Activations,
    split_ctx: &Context,
    actual: &Activations,
) -> Result<()> {
    let [batch, shard_len] = whole_ctx.token_shape();
    let local = whole_ctx.runtime().tp_group().range_of(shard_len);

    // Rounding may tip a router's choice, which changes that token's result without any mixing.
    let mut is_comparable = vec![1.0; batch * shard_len];
    for (expected, actual) in whole_ctx
        .routings
        .borrow()
        .iter()
        .zip(split_ctx.routings.borrow().iter())
    {
        let per_token = expected.len() / is_comparable.len();
        for (slot, (expected, actual)) in expected.iter().zip(actual.iter()).enumerate() {
            if expected != actual {
                is_comparable[slot / per_token] = 0.0;
            }
        }
    }
    let is_comparable = host::tensor(is_comparable, [batch, shard_len, 1]);

    let tolerance = ops::rounding_in(whole_ctx.kernels().compute_dtype());
    for (expected, actual) in reference.tensors.iter().zip(&actual.tensors) {
        let mut expected = host::fetch(expected.clone());
        let mut is_comparable = is_comparable.clone();
        // A split value has all positions in both runs, and a whole tensor does not.
        if expected.dims() != actual.dims() {
            expected = expected.narrow(1, local.start, local.len());
            is_comparable = is_comparable.narrow(1, local.start, local.len());
        }
        let actual = host::fetch(actual.clone()) * is_comparable.clone();
        if ops::any_token_differs(expected * is_comparable, actual, tolerance) {
            return Err(whole_ctx.model_error(
                "operations mix the axis `seq`, which sequence parallelism cuts; `is_tokenwise` must return false".into(),
            ));
        }
    }
    Ok(())
}

/// Calls the part's own code on the hidden state `x`, and returns the tracked outputs. The head has
/// no outputs, and adds its loss to the context's terms instead.
fn run_model_code(code: &Code, ctx: &Context, x: Option<Tensor<3>>) -> Result<Activations> {
    let hidden = match (code, x) {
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
