//! Tests that a part's results do not depend on chance, nor its losses on how the batch is divided.

use burn::Tensor;

use crate::engine::forward::Activations;
use crate::engine::trial::Trial;
use crate::part::Part;
use crate::pass::{InputCache, Pass, StepInputs, Term};
use crate::{Batch, Error, Model, Result, ops};

/// Runs `part` on the micro-batch's first sequence, again, and then beside another one.
pub(super) fn probe(real: &Pass, model: &Model, part: &Part, input: &Activations) -> Result<()> {
    let tokens = real.inputs.batch.seq_len();
    let tolerance = ops::rounding_in(real.kernels.compute_dtype());
    let first_input = input.map(|x| x.narrow(0, 0, 1));
    let first = trial(real, model, part, 0..1, first_input.clone())?;

    let again = trial(real, model, part, 0..1, first_input.clone())?;
    let mut outputs = first.outputs.iter().zip(&again.outputs);
    let mut is_random = outputs.any(|(first, again)| ops::differ(first.clone(), again.clone()));
    if let Some(sums) = again.loss_sums() {
        is_random |= !first.losses_unlike(sums, tokens, tolerance)?.is_empty();
    }
    if is_random {
        return Err(Error::Model(format!(
            "in {part}, two calls on one input gave different results, as happens with Burn's own random numbers; \
             take them from `ctx.uniform`, `ctx.normal` or `nn::Dropout`, which every layout and recomputation repeat"
        )));
    }

    let Some(first_sums) = first.loss_sums().filter(|_| first.has_auxiliary_loss()) else {
        return Ok(());
    };
    // The opposite input is unlike the first in every statistic that a loss could pool.
    let second = trial(real, model, part, 1..2, first_input.map(Tensor::neg))?;
    let both = trial(
        real,
        model,
        part,
        0..2,
        first_input.map(|x| Tensor::cat(vec![x.clone(), -x], 0)),
    )?;
    let Some(second_sums) = second
        .loss_sums()
        .filter(|sums| sums.dims() == first_sums.dims())
    else {
        return Ok(());
    };
    let unlike = both.losses_unlike(first_sums + second_sums, 2 * tokens, tolerance)?;
    match unlike.iter().find(|&&name| name != Term::LOSS) {
        Some(name) => Err(Error::Model(format!(
            "in {part}, the loss `{name}` is not a sum over the batch's sequences, so it would change with the layout and \
             the micro-batch; give `ctx.add_loss` a sum over tokens, or use `ctx.add_sequence_loss`"
        ))),
        None => Ok(()),
    }
}

/// Runs `part` with the micro-batch's first sample in each of `rows`.
fn trial(
    real: &Pass,
    model: &Model,
    part: &Part,
    rows: std::ops::Range<usize>,
    input: Activations,
) -> Result<Trial> {
    let sample = &real.inputs.batch.samples()[0];
    let batch = Batch::new(vec![sample.clone(); rows.len()], rows.start)?;
    let inputs = StepInputs {
        batch: &batch,
        ..real.inputs
    };
    let input_cache = InputCache::default();

    let mut pass = Pass::new(
        real.vocab_size,
        real.runtime.clone(),
        real.kernels.clone(),
        inputs,
        &input_cache,
    );
    pass.training = real.training;
    pass.sequence_parallel = real.sequence_parallel;
    pass.context_parallel = real.context_parallel;
    pass.trial(model, part, input)
}
