//! A few short sequences, for tests that could not afford the real ones.

use std::ops::Range;

use ashloom_kernels::Key;
use burn::Tensor;

use crate::engine::forward::Activations;
use crate::part::Part;
use crate::pass::{Counts, InputCache, Pass, StepInputs};
use crate::{Batch, Model, Result, Sample, host, ops};

/// Rounding may tip a router's choice in one sequence, but mixing tokens shows in all of them.
const SEQUENCES: usize = 3;

/// Random tokens at `positions`, with the first values of the fields of the pass's real batch.
pub(super) fn batch(pass: &Pass, positions: Range<usize>) -> Result<Batch> {
    let real = pass.inputs.batch;
    let mut samples = Vec::new();
    for sequence in 0..SEQUENCES as u64 {
        let token =
            |at: usize| (Key::new(sequence).at(at as u64).bits() % pass.vocab_size as u64) as u32;
        let mut sample = Sample::next_token(&Vec::from_iter(
            (positions.start..=positions.end).map(token),
        ));
        for (name, values) in &real.samples()[0].fields {
            let len = values.len() / real.seq_len() * positions.len();
            sample.fields.insert(name.clone(), values[..len].to_vec());
        }
        samples.push(sample);
    }
    Batch::new(samples, 0)
}

/// Random values for `seq_len` positions, in the form of the `real` input.
pub(super) fn input(real: &Activations, seq_len: usize) -> Activations {
    let mut input = real.clone();
    for (number, tensor) in input.tensors.iter_mut().enumerate() {
        let shape = [SEQUENCES, seq_len, tensor.dims()[2]];
        let key = Key::new(number as u64);
        let values = (0..shape.iter().product::<usize>()).map(|at| key.at(at as u64).normal());
        *tensor = host::send_to(host::flat(values.collect()), tensor.device()).reshape(shape);
    }
    input
}

/// A pass over `batch`, which is no part of the global batch, on the ranks of the `real` pass.
pub(super) fn pass<'a>(real: &Pass<'a>, batch: &'a Batch, input_cache: &'a InputCache) -> Pass<'a> {
    let inputs = StepInputs {
        batch,
        counts: Counts::default(),
        ..real.inputs
    };
    let mut pass = Pass::new(
        real.vocab_size,
        real.runtime.clone(),
        real.kernels.clone(),
        inputs,
        input_cache,
    );
    pass.training = real.training;
    pass
}

/// The outputs of `part`, or the logits of the head.
pub(super) fn outputs(
    pass: &Pass,
    model: &Model,
    part: &Part,
    input: Activations,
) -> Result<Vec<Tensor<3>>> {
    if part.index == model.parts().len() - 1 {
        return Ok(vec![pass.logits(model, input, false)?]);
    }
    Ok(pass.trial(model, part, input)?.outputs)
}

/// Whether any of the `actual` outputs differs from the `expected` one at `positions`, in every sequence.
pub(super) fn differ(
    pass: &Pass,
    expected: &[Tensor<3>],
    positions: Range<usize>,
    actual: &[Tensor<3>],
) -> bool {
    let tolerance = ops::rounding_in(pass.kernels.compute_dtype());
    expected.iter().zip(actual).any(|(expected, actual)| {
        let expected = expected.clone().narrow(1, positions.start, positions.len());
        (0..SEQUENCES).all(|sequence| {
            let of_sequence = |x: &Tensor<3>| x.clone().narrow(0, sequence, 1);
            ops::differ_by(of_sequence(&expected), of_sequence(actual), tolerance)
        })
    })
}
