//! Runs a chunk's parts forward and backward. The pipeline executor and graph capture share it.
//!
//! Between any two parts, weights can be gathered or freed and gradients reduced. The caller says what
//! happens then, by [`AroundParts`].

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use ashloom_core::Objective;
use ashloom_core::engine::{Activations, InputCache, Pass, Record, StepInputs, Tape, Term};
use ashloom_core::kernels::Kernels;
use burn::Tensor;

use crate::error::Result;
use crate::runtime::RankRuntime;

/// Work that goes with each part, like FSDP's hooks before and after a module.
///
/// Burn's backward pass calls these from its own nodes, so they must own all that they use.
pub(crate) trait AroundParts: Clone + Send + 'static {
    /// Called before `part` runs. `next` is the part that will run after it, if any.
    fn before(&self, _part: usize, _next: Option<usize>) -> Result<()> {
        Ok(())
    }

    /// Called after `part` has run.
    fn after(&self, _part: usize) -> Result<()> {
        Ok(())
    }
}

/// What the parts of a chunk leave for their backward pass, in the order of the forward pass.
#[derive(Default)]
pub(crate) struct SavedForBackward(Vec<Saved>);

struct Saved {
    parts: Range<usize>,
    form: SavedForm,
}

enum SavedForm {
    Tape(Tape),
    /// With recomputation a block keeps only its input, and runs forward again.
    Input(Activations),
}

impl Saved {
    /// `None` if nothing was recorded.
    fn of_tape(parts: Range<usize>, tape: Tape) -> Option<Self> {
        (!tape.is_empty()).then_some(Self {
            parts,
            form: SavedForm::Tape(tape),
        })
    }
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
    pub objective: Option<Arc<dyn Objective>>,
}

impl PartRunner {
    /// A pass over one micro-batch, with no option on.
    pub(crate) fn pass<'a>(&self, inputs: StepInputs<'a>, input_cache: &'a InputCache) -> Pass<'a> {
        let vocab_size = self.runtime.plan.model.vocab_size();
        Pass::new(
            vocab_size,
            self.runtime.clone(),
            self.kernels.clone(),
            inputs,
            input_cache,
        )
    }

    /// Whether training has dropout.
    pub(crate) fn allows_dropout(&self) -> bool {
        self.objective
            .as_ref()
            .is_none_or(|objective| objective.allows_dropout())
    }

    /// Takes `input` through `parts`. Nothing is saved unless `needs_backward`.
    pub(crate) fn forward(
        &self,
        pass: &Pass,
        parts: Range<usize>,
        input: Activations,
        needs_backward: bool,
        around: &impl AroundParts,
    ) -> Result<Forward> {
        let plan = &self.runtime.plan;
        let mut x = input;
        let mut terms = Vec::new();
        let mut saved = Vec::new();
        let mut tape = Tape::default();
        let mut tape_start = parts.start;

        for part in parts.clone() {
            let mut record = if needs_backward {
                plan.record_of(part)
            } else {
                Record::Nothing
            };
            let is_block = 0 < part && part < plan.head();
            let is_recomputed = plan.layout.recompute && is_block && record != Record::Nothing;
            if is_recomputed {
                saved.extend(Saved::of_tape(tape_start..part, mem::take(&mut tape)));
                saved.push(Saved {
                    parts: part..part + 1,
                    form: SavedForm::Input(x.clone()),
                });
                // Some of Burn's operations, such as softmax, round otherwise when nothing is recorded. So an exact run
                // records all the same, and then discards that.
                if !plan.is_exact {
                    record = Record::Nothing;
                }
            }
            if tape.is_empty() {
                tape_start = part;
            }

            let next = parts.contains(&(part + 1)).then_some(part + 1);
            around.before(part, next)?;
            pass.probe(&plan.model, part, &x)?;
            let result = pass.forward_by(
                self.objective.as_deref(),
                &plan.model,
                part,
                x,
                record,
                &mut tape,
            )?;
            around.after(part)?;
            if is_recomputed {
                mem::take(&mut tape).discard()?;
            }

            terms.extend(result.terms);
            x = result.output;
        }
        saved.extend(Saved::of_tape(tape_start..parts.end, tape));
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
        around: &impl AroundParts,
    ) -> Result<Vec<Tensor<3>>> {
        let SavedForBackward(saved) = saved;
        let first_part = saved.first().map_or(0, |first| first.parts.start);
        let next_after = move |part: usize| (part > first_part).then(|| part - 1);

        let mut grad = grad_output;
        for Saved { parts, form } in saved.into_iter().rev() {
            let last_part = parts.end - 1;
            around.before(last_part, next_after(last_part))?;
            let tape = match form {
                SavedForm::Tape(tape) => tape,
                SavedForm::Input(input) => self.recompute(pass, last_part, input)?,
            };

            let around = around.clone();
            grad = tape.backward(grad, move |part| {
                around.after(part)?;
                if part > parts.start {
                    around.before(part - 1, next_after(part - 1))?;
                }
                Ok(())
            })?;
        }
        Ok(grad)
    }

    fn recompute(&self, pass: &Pass, part: usize, input: Activations) -> Result<Tape> {
        let plan = &self.runtime.plan;
        let mut tape = Tape::default();
        pass.forward(&plan.model, part, input, plan.record_of(part), &mut tape)?;
        Ok(tape)
    }
}
