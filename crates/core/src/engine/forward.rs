//! Runs one part of a model on one micro-batch.
//!
//! A part's inputs and outputs are untracked. Each call puts its inputs on the [`Tape`], runs the
//! model's code, and leaves the tracked outputs there.
//!
//! Under sequence parallelism only tokenwise blocks work on a shard of the positions. A part whose
//! predecessor did otherwise scatters or gathers its inputs first.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::Tensor;

use super::tape::Tape;
use super::trial::Trial;
use crate::logits_form::LazyLogits;
use crate::model::Code;
use crate::ops::{self, exchange};
use crate::part::{Part, PartKind};
use crate::pass::{Divisor, Pass, Per, Term};
use crate::{Axis, Carried, Context, Error, Logits, Loss, Model, Objective, Result, Split, host};

/// What one part hands to the next: the hidden state first, then the kept values by name.
#[derive(Clone, Debug, Default)]
pub struct Activations {
    /// Untracked tensors, each `[batch, seq, any]`.
    pub tensors: Vec<Tensor<3>>,
    /// For each tensor after the first, its name, and its axis if the tensor is split.
    pub carried: Vec<(String, Option<Axis>)>,
}

impl Activations {
    /// The same values, with `map` applied to each tensor.
    pub(super) fn map(&self, map: impl Fn(Tensor<3>) -> Tensor<3>) -> Self {
        Self {
            tensors: self.tensors.iter().cloned().map(map).collect(),
            carried: self.carried.clone(),
        }
    }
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
        self.forward_by(None, model, index, input, record, tape)
    }

    /// [`Pass::forward`], with any `objective` in place of the head's own loss.
    pub fn forward_by(
        &self,
        objective: Option<&dyn Objective>,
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
            return self.run(objective, model, &mut ctx, input, record, tape);
        }

        // Test the part's claim to be tokenwise, by also running the part on the whole sequence.
        let mut whole_ctx = self.context(part, false);
        let reference = self.run(
            None,
            model,
            &mut whole_ctx,
            input.clone(),
            Record::Nothing,
            tape,
        )?;
        let result = self.run(None, model, &mut ctx, input, record, tape)?;
        let split = Trial::of(&ctx, &result.output.tensors);
        Trial::of(&whole_ctx, &reference.output.tensors)
            .check_sequence_split(&split, &whole_ctx)?;
        Ok(result)
    }

    /// Runs `part` for a test, with nothing recorded.
    pub(super) fn trial(&self, model: &Model, part: &Part, input: Activations) -> Result<Trial> {
        let mut ctx = self.context(part, self.splits_sequence(part));
        let result = self.run(
            None,
            model,
            &mut ctx,
            input,
            Record::Nothing,
            &mut Tape::default(),
        )?;
        Ok(Trial::of(&ctx, &result.output.tensors))
    }

    /// Runs the head up to its whole logits, `[batch, seq, vocab]`. With `last_only`, the logits
    /// are those of the last position.
    pub fn logits(&self, model: &Model, input: Activations, last_only: bool) -> Result<Tensor<3>> {
        let (ctx, mut logits) = self.run_head(model, input)?;
        if last_only {
            logits = logits.last_position();
        }
        let logits = logits.compute(&ctx)?.into_whole(&ctx)?;
        run_checks(&ctx)?;
        Ok(logits)
    }

    /// Runs a frozen model's head up to its logits, for another pass's [`Pass::frozen_logits`]. The terms are
    /// those that the head added.
    pub fn detached_logits(
        &self,
        model: &Model,
        input: Activations,
    ) -> Result<(Logits, Vec<Term>)> {
        let (ctx, logits) = self.run_head(model, input)?;
        Ok((Logits(logits.detached(&ctx)?), self.terms_to_report(&ctx)))
    }

    pub(super) fn run_head<'c>(
        &'c self,
        model: &'c Model,
        input: Activations,
    ) -> Result<(Context<'c>, LazyLogits)> {
        let part = &model.parts()[model.parts().len() - 1];
        let ctx = self.context(part, false);
        let x = self.unpack_input(model, &ctx, input)?;
        let x = x.ok_or_else(|| no_input(part))?;
        let Code::Head(head) = &model.code[part.index] else {
            return Err(no_input(part));
        };
        let logits = naming_the_part(&ctx, || head.logits(x, &ctx))?;
        Ok((ctx, logits.0))
    }

    fn run(
        &self,
        objective: Option<&dyn Objective>,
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
        let mut output = naming_the_part(ctx, || {
            run_model_code(&model.code[index], objective, ctx, x)
        })?;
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

    /// The call's terms, untracked.
    fn terms_to_report(&self, ctx: &Context) -> Vec<Term> {
        // Without sequence parallelism all ranks of the group have the same terms, so only the
        // first rank reports them.
        if !ctx.sequence_split && self.runtime.tp_group().rank != 0 {
            return Vec::new();
        }

        let mut terms = Vec::new();
        for added in ctx.terms.borrow().iter() {
            let mut term = added.term.clone();
            term.sum = term.sum.inner();
            terms.push(term);
        }
        terms
    }
}

/// Fails if a check that the call has added does. The call's other terms are dropped.
pub(super) fn run_checks(ctx: &Context) -> Result<()> {
    let added = ctx.terms.take();
    let terms: Vec<Term> = added.into_iter().map(|added| added.term).collect();
    Term::run_checks(&terms)
}

/// Calls a part's own `code`, and adds the part's name to any mistake or panic that lacks it.
fn naming_the_part<T>(ctx: &Context, code: impl FnOnce() -> Result<T>) -> Result<T> {
    let place = || format!("in {}, ", ctx.part);
    match catch_unwind(AssertUnwindSafe(code)) {
        Ok(Err(Error::Model(message))) if !message.starts_with(&place()) => {
            Err(Error::Model(place() + &message))
        }
        Ok(Err(Error::Config(message))) => Err(Error::Config(place() + &message)),
        Ok(Err(Error::Data(message))) if !message.starts_with(&place()) => {
            Err(Error::Data(place() + &message))
        }
        Ok(result) => result,
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            match formatted.or(panic.downcast_ref::<&str>().copied()) {
                Some(message) => resume_unwind(Box::new(place() + message)),
                None => resume_unwind(panic),
            }
        }
    }
}

/// Calls the part's own code on the hidden state `x`, and returns the tracked outputs. The head has
/// no outputs, and adds its loss to the context's terms instead.
fn run_model_code(
    code: &Code,
    objective: Option<&dyn Objective>,
    ctx: &Context,
    x: Option<Tensor<3>>,
) -> Result<Activations> {
    let hidden = match (code, x) {
        (Code::Embed(embed), _) => embed.forward(ctx.tokens(), ctx)?,
        (Code::Block(block), Some(x)) => block.forward(x, ctx)?,
        (Code::Head(head), Some(x)) => {
            let logits = head.logits(x, ctx)?;
            let loss = match objective {
                Some(objective) => objective.loss(logits, ctx)?,
                None => Loss::PerToken(head.loss(logits, ctx)?),
            };
            check_term_names(ctx)?;
            add_main_loss(ctx, loss)?;
            return Ok(Activations::default());
        }
        (_, None) => return Err(no_input(ctx.part)),
    };
    check_term_names(ctx)?;
    pack_output(ctx, hidden)
}

fn add_main_loss(ctx: &Context, loss: Loss) -> Result<()> {
    match loss {
        Loss::PerToken(loss) => {
            check_token_shape(ctx, "the loss", &loss.dims())?;
            let masked_loss = host::flatten(loss * ctx.target_mask());
            ctx.add_loss(Term::LOSS, masked_loss, Per::Target, 1.0);
        }
        Loss::PerSequence(loss) => {
            let [batch, _] = ctx.token_shape();
            if loss.dims() != [batch] {
                return Err(ctx.model_error(format!(
                    "the loss has {} values; it must have one for each of the {batch} sequences",
                    loss.dims()[0]
                )));
            }
            ctx.add_scored_mean(Term::LOSS, loss, Some(1.0));
        }
    }
    Ok(())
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
