//! The two numbers per token from which cross-entropy follows, on a vocabulary that may be cut.

use std::ops::Range;

use ashloom_kernels::Cpu;
use burn::Tensor;
use burn::tensor::{IndexingUpdateOp, Int};

use super::custom::Op;
use super::exchange;
use super::linear::{Operand, product};
use super::param::Handle;
use crate::engine::Extent;
use crate::engine::host::{self, Values};
use crate::logits::{Projection, Scores};
use crate::{Context, Result};

/// The most logits that exist at a time, where they come in blocks.
const BLOCK_VALUES: usize = if cfg!(test) { 2500 } else { 16 << 20 };
/// Fewer tokens would make the products slow.
const LEAST_BLOCK_TOKENS: usize = if cfg!(test) { 1 } else { 256 };

/// How many of the logits of `tokens` exist at once. Computing them twice costs a CPU more time than a moderate number
/// of them costs memory.
pub fn logits_at_a_time(tokens: usize, vocab: usize, is_on_cpu: bool) -> usize {
    let block = (BLOCK_VALUES / vocab.max(1)).max(LEAST_BLOCK_TOKENS);
    vocab * if is_on_cpu && tokens * vocab <= 4 * BLOCK_VALUES { tokens } else { block.min(tokens) }
}

/// Each token's log-sum-exp and its target's logit (zero if masked), `[batch, seq]`.
pub(crate) fn log_sum_exp_and_target(ctx: &Context, scores: Scores) -> Result<[Tensor<2>; 2]> {
    let (axis, [batch, seq]) = (scores.axis(), scores.token_shape());
    if [batch, seq] != ctx.token_shape() || ctx.sequence_split || axis.values() != ctx.pass.model.vocab_size() {
        return Err(ctx.mistake(format!(
            "cross-entropy needs a logit for every token and id, not {:?} along {axis}",
            [batch, seq]
        )));
    }
    let share = ctx.runtime().share(axis);
    let (held, columns) = (share.values(axis), share.values(axis));
    let columns = ctx.feed_ints(format!("targets in {held:?}"), move |facts| {
        let column =
            |target: u32| columns.contains(&(target as usize)).then(|| (target as usize - columns.start) as i32);
        facts
            .batch
            .samples()
            .iter()
            .flat_map(|sample| &sample.targets)
            .map(|target| target.and_then(column).unwrap_or(-1))
            .collect()
    });
    let softmax = Softmax { cpu: ctx.cpu(), columns };
    let local = match scores {
        Scores::Projected(projection)
            if ctx.cpu().is_none() || logits_at_a_time(batch * seq, held.len(), true) < batch * seq * held.len() =>
        {
            in_blocks(ctx, projection, softmax)?
        }
        scores => {
            let (op, [logits]) = Op::begin([scores.computed(ctx)?.tensor], None);
            let (both, shape) = (softmax.forward(logits.clone().flatten(0, 1), 0..batch * seq), logits.dims());
            op.finish(both.clone(), move |gradient| {
                Ok([Some(softmax.backward(logits.flatten(0, 1), 0..batch * seq, &both, &gradient).reshape(shape))])
            })
        }
    };

    // Every peer ends with the same result and so the same gradient, of which it takes its own part.
    let by_peer = exchange::join_sequence(ctx, local)?;
    let [mut log_sum_exp, mut target] = [0, 1].map(|which| by_peer.clone().narrow(0, which, 1));
    if ctx.runtime().peers().count > 1 {
        let (max, copies) = (log_sum_exp.clone().inner().max_dim(1), share.copy.count as f32);
        log_sum_exp = ((log_sum_exp - max.clone()).exp().sum_dim(1) / copies).log() + max;
        target = target.sum_dim(1) / copies;
    }
    Ok([log_sum_exp, target].map(|x| x.reshape([batch, seq])))
}

/// The output layer and the softmax together, a block of tokens at a time. Only the layer's input is kept.
fn in_blocks(ctx: &Context, Projection { input, table, cap }: Projection, softmax: Softmax) -> Result<Tensor<3>> {
    let (op, handle, x, values) = Handle::begin(ctx, input, &table, Extent::Partial)?;
    let (shape @ [batch, seq, width], arithmetic, tracks_input) = (x.dims(), ctx.arithmetic(), op.tracks(0));
    let (x, tokens, vocab) = (x.flatten::<2>(0, 1), batch * seq, values.dims()[0] / width);
    let block = logits_at_a_time(tokens, vocab, false) / vocab;
    let blocks = (0..tokens).step_by(block).map(move |start| start..tokens.min(start + block));
    let rows_of = move |rows: &Range<usize>| Operand::rows_of(x.clone().narrow(0, rows.start, rows.len()));
    let table_of = move |values: &Tensor<1>| Operand::rows_of(values.clone().reshape([vocab, width]));
    let logits = move |x: Operand, values: &Tensor<1>| {
        let logits = product(arithmetic, x, table_of(values).transposed(), None).reshape([-1, vocab as i32]);
        cap.into_iter().fold(logits, |logits: Tensor<2>, cap| (logits / cap).tanh() * cap)
    };
    let both =
        Tensor::cat(blocks.clone().map(|rows| softmax.forward(logits(rows_of(&rows), &values), rows)).collect(), 2);
    Ok(op.finish(both.clone(), move |gradient| {
        let (values, mut of_input, mut of_table) = (handle.values()?, Vec::new(), None);
        for rows in blocks {
            let (x, logits) = (rows_of(&rows), logits(rows_of(&rows), &values));
            let slope = cap.map(|cap| 1.0 - (logits.clone() / cap).square());
            let of_logits =
                Operand::rows_of(slope.into_iter().fold(softmax.backward(logits, rows, &both, &gradient), Tensor::mul));
            of_input.extend(tracks_input.then(|| product(arithmetic, of_logits.clone(), table_of(&values), None)));
            of_table = handle.is_trained().then(|| product(arithmetic, of_logits.transposed(), x, of_table.take()));
        }
        of_table.into_iter().for_each(|of_table| handle.add(move || of_table));
        Ok([tracks_input.then(|| Tensor::cat(of_input, 0).reshape(shape))])
    }))
}

struct Softmax {
    cpu: Option<Cpu>,
    /// Each token's target among the held logits, or -1.
    columns: Tensor<1, Int>,
}

impl Softmax {
    fn columns_of(&self, rows: &Range<usize>) -> Tensor<2, Int> {
        self.columns.clone().narrow(0, rows.start, rows.len()).unsqueeze_dim(1)
    }

    fn listed(columns: Tensor<2, Int>) -> Vec<Option<usize>> {
        columns.into_data().iter::<i32>().map(|column| column.try_into().ok()).collect()
    }

    /// `[2, 1, rows]`: the log-sum-exp of the logits of some tokens, then their targets' logits or zero.
    fn forward(&self, logits: Tensor<2>, rows: Range<usize>) -> Tensor<3> {
        let (columns, width) = (self.columns_of(&rows), logits.dims()[1]);
        let Some(cpu) = self.cpu else {
            let max = logits.clone().max_dim(1);
            let target = logits.clone().gather(1, columns.clone().clamp_min(0)) * columns.greater_equal_elem(0).float();
            let log_sum_exp = (logits - max.clone()).exp().sum_dim(1).log() + max;
            return Tensor::cat(vec![log_sum_exp, target], 0).reshape([2, 1, rows.len()]);
        };
        let logits = Values::of(logits);
        let mut both = cpu.log_sum_exp(&logits, width);
        both.extend(
            Self::listed(columns)
                .iter()
                .zip(logits.chunks_exact(width))
                .map(|(column, row)| column.map_or(0.0, |at| row[at])),
        );
        host::tensor(both, [2, 1, rows.len()])
    }

    /// The gradient of those logits. `both` and its `gradient` are of all tokens.
    fn backward(&self, logits: Tensor<2>, rows: Range<usize>, both: &Tensor<3>, gradient: &Tensor<3>) -> Tensor<2> {
        let part = |x: &Tensor<3>, which| {
            x.clone().narrow(0, which, 1).narrow(2, rows.start, rows.len()).reshape([rows.len(), 1])
        };
        let (log_sum_exp, of_log_sum_exp, of_target) = (part(both, 0), part(gradient, 0), part(gradient, 1));
        let (columns, width) = (self.columns_of(&rows), logits.dims()[1]);
        let Some(cpu) = self.cpu else {
            let of_target = of_target * columns.clone().greater_equal_elem(0).float();
            return ((logits - log_sum_exp).exp() * of_log_sum_exp).scatter(
                1,
                columns.clamp_min(0),
                of_target,
                IndexingUpdateOp::Add,
            );
        };
        let mut logits = Values::of(logits);
        let values = logits.make_mut();
        cpu.scaled_softmax(values, &Values::of(log_sum_exp), &Values::of(of_log_sum_exp));
        for ((column, row), of_target) in
            Self::listed(columns).iter().zip(values.chunks_exact_mut(width)).zip(&*Values::of(of_target))
        {
            if let Some(at) = *column {
                row[at] += of_target;
            }
        }
        logits.into_tensor()
    }
}
