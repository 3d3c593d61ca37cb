//! Tests a part's claim to be tokenwise, on which context parallelism relies.
//!
//! A sequence that is worth splitting may not fit on one rank. So the test runs the part on made-up
//! sequences, whole and split, and compares.

use super::made_up;
use crate::engine::forward::Activations;
use crate::ops::sequence::sum_over_context;
use crate::part::Part;
use crate::pass::{InputCache, Pass, TokenGroup};
use crate::{Error, Model, Result, ops};

const MOST_TOKENS_PER_RANK: usize = 4;

/// Fails if `part` mixes tokens outside attention.
pub(super) fn probe(real: &Pass, model: &Model, part: &Part, input: &Activations) -> Result<()> {
    let group = real.runtime.rank_in(TokenGroup::Context);
    let seq_len = group.size * MOST_TOKENS_PER_RANK.min(real.inputs.batch.seq_len() / group.size);
    let own_positions = group.range_of(seq_len);
    let batch = made_up::batch(real, 0..seq_len)?;
    let whole_input = made_up::input(input, seq_len);
    let split_input = whole_input.map(|x| x.narrow(1, own_positions.start, own_positions.len()));

    let [whole_cache, split_cache] = [InputCache::default(), InputCache::default()];
    let whole = made_up::pass(real, &batch, &whole_cache);
    let mut split = made_up::pass(real, &batch, &split_cache);
    split.context_parallel = true;
    let mixes = |what: &str| {
        Error::Model(format!(
            "in {part}, {what} the axis `seq`, which context parallelism cuts; \
             `is_tokenwise` must return false, and the model needs cp 1"
        ))
    };

    let expected = made_up::outputs(&whole, model, part, whole_input.clone())?;
    let actual = made_up::outputs(&split, model, part, split_input.clone())?;
    if made_up::differ(real, &expected, own_positions, &actual) {
        return Err(mixes("operations mix"));
    }
    if part.is_built_in() {
        return Ok(());
    }

    if let Some(partial_sums) = split.trial(model, part, split_input)?.loss_sums() {
        let sums = sum_over_context(real.runtime.as_ref(), partial_sums)?;
        let tolerance = ops::rounding_in(real.kernels.compute_dtype());
        let expected = whole.trial(model, part, whole_input)?;
        if let [name, ..] =
            expected.losses_unlike(sums, batch.samples().len() * seq_len, tolerance)?[..]
        {
            return Err(mixes(&format!(
                "unless it uses `ctx.sum_over_sequence`, the loss `{name}` mixes"
            )));
        }
    }
    Ok(())
}
