//! Runs a chunk's parts forward and backward. The pipeline executor and graph capture share it.
//!
//! Each part gets an autodiff tape of its own, so there is a moment between any two parts at which
//! weights can be gathered or freed and gradients reduced. The caller says what happens then, by
//! [`AroundParts`].

use std::ops::Range;
use std::sync::Arc;

use ashloom_core::engine::{Activations, InputCache, Pass, Record, StepInputs, Tape, Term};
use ashloom_core::kernels::Kernels;
use burn::Tensor;

use crate::error::{Error, Result};
use crate::runtime::RankRuntime;

/// Work that goes with each part, like FSDP's hooks before and after a module.
pub(crate) trait AroundParts {
    /// Called before `part` runs. `next` is the part that will run after it, if any.
    fn before(&mut self, _part: usize, _next: Option<usize>) -> Result<()> {
        Ok(())
    }

    /// Called after `part` has run.
    fn after(&mut self, _part: usize) -> Result<()> {
        Ok(())
    }
}

/// What the parts of a chunk leave for their backward pass, in the order of the forward pass.
#[derive(Default)]
pub(crate) struct SavedForBackward(Vec<(usize, SavedPart)>);

enum SavedPart {
    Tape(Tape),
    /// With recomputation a block keeps only its input, and runs forward again.
    Input(Activations),
}

/// The result of a chunk's forward pass.
pub(crate) struct Forward {
    /// Empty after the head.
    pub output: Activations,
    /// The loss and the other logged values.
    pub terms: Vec<Term>,
    pub saved: SavedForBackward,
}

#[derive(Clone)]
pub(crate) struct PartRunner {
    pub runtime: Arc<RankRuntime>,
    pub kernels: Arc<dyn Kernels>,
}

impl PartRunner {
    /// A pass over one micro-batch, with no option on.
    pub(crate) fn pass<'a>(
        &'a self,
        inputs: StepInputs<'a>,
        input_cache: &'a InputCache,
    ) -> Pass<'a> {
        let model = &self.runtime.plan.model;
        Pass::new(
            model,
            self.runtime.clone(),
            self.kernels.clone(),
            inputs,
            input_cache,
        )
    }

    /// Takes `input` through `parts`. Nothing is saved unless `needs_backward`.
    pub(crate) fn forward(
        &self,
        pass: &Pass,
        parts: Range<usize>,
        input: Activations,
        needs_backward: bool,
        around: &mut impl AroundParts,
    ) -> Result<Forward> {
        let plan = &self.runtime.plan;
        let mut x = input;
        let mut terms = Vec::new();
        let mut saved = Vec::new();
        for part in parts.clone() {
            let mut record = if needs_backward {
                plan.record_of(part)
            } else {
                Record::Nothing
            };
            let is_block = 0 < part && part < plan.head();
            if plan.layout.recompute && is_block && record != Record::Nothing {
                saved.push((part, SavedPart::Input(x.clone())));
                record = Record::Nothing;
            }

            let next = parts.contains(&(part + 1)).then_some(part + 1);
            around.before(part, next)?;
            let result = pass.forward(part, x, record)?;
            around.after(part)?;

            if let Some(tape) = result.tape {
                saved.push((part, SavedPart::Tape(tape)));
            }
            terms.extend(result.terms);
            x = result.output;
        }
        Ok(Forward {
            output: x,
            terms,
            saved: SavedForBackward(saved),
        })
    }

    /// Takes the gradient of a chunk's output back to its input. The layers hand the gradients of
    /// their weights to the runtime on the way.
    pub(crate) fn backward(
        &self,
        pass: &Pass,
        saved: SavedForBackward,
        grad_output: Vec<Tensor<3>>,
        around: &mut impl AroundParts,
    ) -> Result<Vec<Tensor<3>>> {
        let SavedForBackward(mut saved) = saved;
        let mut grad = grad_output;
        while let Some((part, saved_part)) = saved.pop() {
            let next = saved.last().map(|(next, _)| *next);
            around.before(part, next)?;
            let tape = match saved_part {
                SavedPart::Tape(tape) => tape,
                SavedPart::Input(input) => self.recompute(pass, part, input)?,
            };
            grad = tape.backward(grad)?;
            around.after(part)?;
        }
        Ok(grad)
    }

    fn recompute(&self, pass: &Pass, part: usize, input: Activations) -> Result<Tape> {
        let record = self.runtime.plan.record_of(part);
        let tape = pass.forward(part, input, record)?.tape;
        tape.ok_or_else(|| Error::Misuse("a part recorded nothing".into()))
    }
}
