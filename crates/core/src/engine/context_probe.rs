//! Tests a part's claim to be tokenwise, on which context parallelism relies.
//!
//! A sequence that is worth splitting may not fit on one rank. So the test makes up a few short
//! sequences, runs the part on them whole and split, and compares.

use ashloom_kernels::Key;
use burn::Tensor;

use super::forward::{Activations, Record};
use super::tape::Tape;
use crate::part::Part;
use crate::pass::{Counts, InputCache, Pass, StepInputs, TokenGroup};
use crate::{Batch, Error, Model, Result, Sample, host, ops};

/// Rounding may tip a router's choice in one sequence, but mixing tokens shows in all of them.
const SEQUENCES: usize = 3;
const MOST_TOKENS_PER_RANK: usize = 4;

impl Pass<'_> {
    /// Fails if part `index` mixes tokens outside attention. `input` is the part's real input, which
    /// gives the made-up one its form. Collective.
    pub fn probe_context_split(
        &self,
        model: &Model,
        index: usize,
        input: &Activations,
    ) -> Result<()> {
        let part = &model.parts()[index];
        let group = self.runtime.rank_in(TokenGroup::Context);
        let real = self.inputs.batch;
        let tokens_per_rank = MOST_TOKENS_PER_RANK.min(real.seq_len() / group.size);
        let seq_len = tokens_per_rank * group.size;
        let batch = short_batch(real, seq_len, model.vocab_size())?;
        let own_positions =
            |x: Tensor<3>| x.narrow(1, group.rank * tokens_per_rank, tokens_per_rank);

        let mut whole_input = input.clone();
        for (number, tensor) in whole_input.tensors.iter_mut().enumerate() {
            let shape = [SEQUENCES, seq_len, tensor.dims()[2]];
            let key = Key::new(number as u64);
            let values = (0..shape.iter().product::<usize>()).map(|at| key.at(at as u64).normal());
            *tensor = host::send_to(host::flat(values.collect()), tensor.device()).reshape(shape);
        }
        let split_input = Activations {
            tensors: whole_input
                .tensors
                .iter()
                .cloned()
                .map(own_positions)
                .collect(),
            carried: input.carried.clone(),
        };

        let expected = self.outputs_on(model, part, &batch, whole_input, false)?;
        let actual = self.outputs_on(model, part, &batch, split_input, true)?;

        let tolerance = ops::rounding_in(self.kernels.compute_dtype());
        for (expected, actual) in expected.into_iter().map(own_positions).zip(actual) {
            let differs = |sequence| {
                let of_sequence = |x: &Tensor<3>| x.clone().narrow(0, sequence, 1);
                ops::differ_by(of_sequence(&expected), of_sequence(&actual), tolerance)
            };
            if (0..SEQUENCES).all(differs) {
                return Err(Error::Model(format!(
                    "in {part}, operations mix the axis `seq`, which context parallelism cuts; \
                     `is_tokenwise` must return false, and the model needs cp 1"
                )));
            }
        }
        Ok(())
    }

    /// The outputs of `part` on `batch`, or the logits of the head, with nothing recorded.
    fn outputs_on(
        &self,
        model: &Model,
        part: &Part,
        batch: &Batch,
        input: Activations,
        is_split: bool,
    ) -> Result<Vec<Tensor<3>>> {
        let inputs = StepInputs {
            batch,
            counts: Counts::default(),
            ..self.inputs
        };
        let input_cache = InputCache::default();
        let mut pass = Pass::new(
            self.vocab_size,
            self.runtime.clone(),
            self.kernels.clone(),
            inputs,
            &input_cache,
        );
        pass.training = self.training;
        pass.context_parallel = is_split;

        if part.index == model.parts().len() - 1 {
            return Ok(vec![pass.logits(model, input, false)?]);
        }
        let result = pass.forward(
            model,
            part.index,
            input,
            Record::Nothing,
            &mut Tape::default(),
        )?;
        Ok(result.output.tensors)
    }
}

/// Sequences of random tokens, with the first values of the fields of the `real` batch.
fn short_batch(real: &Batch, seq_len: usize, vocab_size: usize) -> Result<Batch> {
    let mut samples = Vec::new();
    for sequence in 0..SEQUENCES as u64 {
        let token = |at| (Key::new(sequence).at(at).bits() % vocab_size as u64) as u32;
        let mut sample = Sample::next_token(&Vec::from_iter((0..=seq_len as u64).map(token)));
        for (name, values) in &real.samples()[0].fields {
            let len = values.len() / real.seq_len() * seq_len;
            sample.fields.insert(name.clone(), values[..len].to_vec());
        }
        samples.push(sample);
    }
    Batch::new(samples, 0)
}
