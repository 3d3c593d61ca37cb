//! Runs one part of a model on one micro-batch.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use burn::Tensor;
use serde::{Deserialize, Serialize};

use super::{InputCache, KvCache, Runtime, StepInputs, Tape};
use crate::kernels::Kernels;
use crate::model::{Code, Part};
use crate::ops::{self, exchange};
use crate::{Axis, Carried, Context, Error, Model, Per, Result, Split, host};

/// What one part hands to the next: the hidden state first, then the kept values by name.
#[derive(Clone, Debug, Default)]
pub struct Activations {
    /// Untracked tensors.
    pub tensors: Vec<Tensor<3>>,
    /// For each tensor after the first, its name and the axis that it lies along if it is split.
    pub carried: Vec<(String, Option<Axis>)>,
}

/// The size of a global batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Input tokens.
    pub tokens: u64,
    /// Unmasked targets.
    pub targets: u64,
    /// Sequences.
    pub sequences: u64,
}

impl Counts {
    /// One over the count that `per` names, or zero if there is nothing to count.
    pub fn reciprocal(self, per: Per) -> f64 {
        let count = match per {
            Per::Token => self.tokens,
            Per::Target => self.targets,
            Per::Sequence => self.sequences,
        };
        if count == 0 { 0.0 } else { 1.0 / count as f64 }
    }
}

/// What a term's total is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Divisor {
    /// A count of the global batch.
    Global(Per),
    /// The sum of this count over all contributions.
    Own(f64),
    /// Nothing: the term is a check. If its total is not zero, the step fails with the term's name as the message.
    Check,
}

/// This rank's contribution to a logged value. Each contribution is reported by one rank only.
#[derive(Clone, Debug)]
pub struct Term {
    /// The name; that of the main loss is [`Term::LOSS`].
    pub name: String,
    /// One value.
    pub sum: Tensor<1>,
    /// What the total is divided by.
    pub divisor: Divisor,
}

impl Term {
    /// The name of the main loss.
    pub const LOSS: &str = "loss";
    /// Names that the trainer logs itself.
    pub const RESERVED: [&str; 9] = [
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "tokens_per_second",
        "model_flops_per_second",
        "val_loss",
        "skipped",
    ];

    /// Reads those of `terms` that are checks, and fails if any does. A step instead reads them with its losses.
    pub fn run_checks(terms: &[Self]) -> Result<()> {
        let checks: Vec<_> = terms
            .iter()
            .filter(|term| term.divisor == Divisor::Check)
            .collect();
        let totals = host::read_all(checks.iter().map(|check| check.sum.clone()).collect())?;
        match checks.iter().zip(totals).find(|(_, total)| *total != 0.0) {
            Some((check, _)) => Err(Error::Model(check.name.clone())),
            None => Ok(()),
        }
    }
}

/// Which gradients a call must be able to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// None.
    Nothing,
    /// Those of its parameters.
    Params,
    /// Those of its parameters and its input.
    ParamsAndInput,
}

/// The result of one call of one part.
pub struct PartOutput {
    /// For the next part; empty after the head.
    pub output: Activations,
    /// The loss and the other logged values.
    pub terms: Vec<Term>,
    /// For the backward pass, unless nothing was recorded.
    pub tape: Option<Tape>,
}

/// One micro-batch's way through a model.
pub struct Pass<'a> {
    /// The model.
    pub model: &'a Model,
    /// Its parameters and the other ranks.
    pub runtime: Arc<dyn Runtime>,
    /// How operations are computed.
    pub kernels: Arc<dyn Kernels>,
    /// The micro-batch, and its place in the run.
    pub inputs: StepInputs<'a>,
    /// The tensors made from those so far.
    pub input_cache: &'a InputCache,
    /// Whether dropout is on.
    pub training: bool,
    /// Whether tokenwise blocks divide the positions among peers.
    pub sequence_parallel: bool,
    /// Whether to test, by extra work that changes no result, what the model claims about the axes that it mixes.
    pub probing: bool,
    /// Whether the whole backward pass comes next, so that nothing is held longer for doing some of it early.
    pub backward_follows: bool,
    /// Earlier tokens, during generation.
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
        let splits = self.splits_sequence(part);
        let on_whole = (self.probing && splits)
            .then(|| self.run(index, input.clone(), Record::Nothing, false))
            .transpose()?;
        let step = self.run(index, input, record, splits)?;
        let own = self
            .runtime
            .tp_group()
            .range_of(self.inputs.batch.seq_len());
        for (whole, held) in on_whole
            .into_iter()
            .flat_map(|whole| whole.output.tensors)
            .zip(&step.output.tensors)
        {
            let expected = if whole.dims() == held.dims() {
                whole
            } else {
                whole.narrow(1, own.start, own.len())
            };
            if ops::differ(expected, held.clone()) {
                return Err(Error::Model(format!(
                    "in {part}, operations mix the axis `seq`, which sequence parallelism cuts; `is_tokenwise` must return false"
                )));
            }
        }
        Ok(step)
    }

    fn run(
        &self,
        index: usize,
        mut input: Activations,
        record: Record,
        sequence_split: bool,
    ) -> Result<PartOutput> {
        let mut leaves = Vec::new();
        if record == Record::ParamsAndInput {
            input.tensors = input
                .tensors
                .into_iter()
                .map(|tensor| tensor.autodiff().require_grad())
                .collect();
            leaves = input.tensors.clone();
        }
        let (ctx, x) = self.enter(index, input, record, sequence_split)?;
        let (mut hidden, mut loss) = (None, None);
        match (&ctx.part.code, x) {
            (Code::Embed(embed), _) => hidden = Some(embed.forward(ctx.tokens(), &ctx)?),
            (Code::Block(block), Some(x)) => hidden = Some(block.forward(x, &ctx)?),
            (Code::Head(head), Some(x)) => loss = Some(head.loss(head.logits(x, &ctx)?, &ctx)?),
            (_, None) => return Err(no_input(ctx.part)),
        }
        if let Some((term, _)) = ctx
            .terms
            .borrow()
            .iter()
            .find(|(term, _)| Term::RESERVED.contains(&term.name.as_str()))
        {
            return Err(ctx.mistake(format!(
                "a term is named `{}`, which the trainer uses; rename it",
                term.name
            )));
        }
        if let Some(loss) = loss {
            check_tokens(&ctx, "the loss", &loss.dims())?;
            ctx.add_loss(
                Term::LOSS,
                host::flatten(loss * ctx.target_mask()),
                Per::Target,
                1.0,
            );
        }
        let mut output = hidden
            .map(|hidden| outputs(&ctx, hidden))
            .transpose()?
            .unwrap_or_default();

        let (mut terms, mut losses) = (Vec::new(), Vec::new());
        for (term, weight) in ctx.terms.take() {
            if let (Some(weight), Divisor::Global(per)) = (weight, term.divisor) {
                let factor = move |inputs: StepInputs| {
                    vec![(f64::from(weight) * inputs.counts.reciprocal(per)) as f32]
                };
                losses.extend(
                    term.sum.is_tracked().then(|| {
                        term.sum.clone() * ctx.feed(format!("{weight} per {per:?}"), factor)
                    }),
                );
            }
            if ctx.sequence_split || self.runtime.tp_group().rank == 0 {
                terms.push(Term {
                    sum: term.sum.inner(),
                    ..term
                });
            }
        }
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

    /// Runs the head up to its whole logits, `[batch, seq, vocab]`; with `last_only`, for the last position.
    pub fn logits(&self, input: Activations, last_only: bool) -> Result<Tensor<3>> {
        let (ctx, x) = self.enter(self.model.parts().len() - 1, input, Record::Nothing, false)?;
        let (Code::Head(head), Some(x)) = (&ctx.part.code, x) else {
            return Err(no_input(ctx.part));
        };
        let scores = head.logits(x, &ctx)?.0;
        let logits = if last_only { scores.last() } else { scores }
            .computed(&ctx)?
            .into_whole(&ctx)?;
        let terms: Vec<Term> = ctx.terms.take().into_iter().map(|(term, _)| term).collect();
        Term::run_checks(&terms)?;
        Ok(logits)
    }

    fn splits_sequence(&self, part: &Part) -> bool {
        let is_block = matches!(part.code, Code::Block(_));
        self.sequence_parallel
            && self.runtime.tp_group().size > 1
            && is_block
            && part.is_tokenwise()
    }

    /// The part's context and its hidden input, with the positions that the part expects.
    fn enter(
        &self,
        index: usize,
        input: Activations,
        record: Record,
        sequence_split: bool,
    ) -> Result<(Context<'_>, Option<Tensor<3>>)> {
        let parts = self.model.parts();
        let ctx = Context {
            pass: self,
            part: &parts[index],
            sequence_split,
            anchor: (record != Record::Nothing).then(|| {
                Tensor::empty([1, 1, 1], &self.runtime.device())
                    .autodiff()
                    .require_grad()
            }),
            carried: RefCell::default(),
            terms: RefCell::default(),
            sites: Cell::new(0),
        };
        let arrives_split = index > 0 && self.splits_sequence(&parts[index - 1]);
        let adapt = |x| match (arrives_split, ctx.sequence_split) {
            (false, true) => exchange::divide_sequence(&ctx, x),
            (true, false) => exchange::join_sequence(&ctx, x),
            _ => Ok(x),
        };
        let mut tensors = input.tensors.into_iter();
        let hidden = tensors.next().map(adapt).transpose()?;
        for ((name, axis), tensor) in input.carried.into_iter().zip(tensors) {
            ctx.keep(
                &name,
                match axis {
                    Some(axis) => Carried::Split(Split { tensor, axis }),
                    None => Carried::Whole(adapt(tensor)?),
                },
            );
        }
        Ok((ctx, hidden))
    }
}

fn no_input(part: &Part) -> Error {
    Error::Engine(format!("{part} was run without an input").into())
}

fn check_tokens(ctx: &Context, what: &str, dims: &[usize]) -> Result<()> {
    if dims[..2] == ctx.token_shape() {
        return Ok(());
    }
    Err(ctx.mistake(format!(
        "{what} has the shape {dims:?}; it must keep the axes `batch` and `seq`, {:?}",
        ctx.token_shape()
    )))
}

fn outputs(ctx: &Context, hidden: Tensor<3>) -> Result<Activations> {
    check_tokens(ctx, "the output", &hidden.dims())?;
    let mut output = Activations {
        tensors: vec![hidden],
        carried: Vec::new(),
    };
    let carried: BTreeMap<_, _> = ctx.carried.take();
    for (name, value) in carried {
        let (tensor, axis) = match value {
            Carried::Whole(tensor) => (
                check_tokens(ctx, &format!("`{name}`"), &tensor.dims()).map(|()| tensor)?,
                None,
            ),
            Carried::Split(Split { tensor, axis }) => (ops::cast::widen(tensor), Some(axis)),
        };
        output.tensors.push(tensor);
        output.carried.push((name, axis));
    }
    Ok(output)
}
