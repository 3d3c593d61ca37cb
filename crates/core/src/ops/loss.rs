//! The two numbers per token from which cross-entropy follows, on a vocabulary that may be cut.

use burn::Tensor;
use burn::tensor::{Int, TensorData};

use super::custom::Op;
use super::exchange;
use crate::engine::host::{self, Values};
use crate::{Context, Result, Split};

/// Each token's log-sum-exp and its target's logit (zero if masked), `[batch, seq]`.
pub(crate) fn log_sum_exp_and_target(ctx: &Context, logits: Split) -> Result<[Tensor<2>; 2]> {
    let (share, [batch, seq, _]) = (logits.share(ctx), logits.tensor.dims());
    if [batch, seq] != ctx.token_shape() || ctx.sequence_split || logits.axis.values() != ctx.pass.model.vocab_size() {
        return Err(ctx.mistake(format!(
            "cross-entropy needs a logit for every token and id, not {:?} along {}",
            [batch, seq],
            logits.axis
        )));
    }
    let held = share.values(logits.axis);
    let targets = ctx.pass.batch.samples().iter().flat_map(|sample| &sample.targets);
    let column = |target: u32| held.contains(&(target as usize)).then(|| target as usize - held.start);
    let local = of_held_logits(ctx, logits.tensor, targets.map(|target| target.and_then(column)).collect());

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

/// `[2, 1, tokens]`: the log-sum-exp of each token's logits, then its logit in `columns` or zero.
fn of_held_logits(ctx: &Context, logits: Tensor<3>, columns: Vec<Option<usize>>) -> Tensor<3> {
    let (tokens, width) = (columns.len(), logits.dims()[2]);
    let Some(cpu) = ctx.cpu() else {
        let logits = logits.reshape([tokens, width]);
        let max = logits.clone().inner().max_dim(1);
        let log_sum_exp = (logits.clone() - max.clone()).exp().sum_dim(1).log() + max;
        let signed = columns.iter().map(|column| column.map_or(-1, |column| column as i32)).collect();
        let signed = Tensor::<2, Int>::from_data(TensorData::new(signed, [tokens, 1]), &ctx.device());
        let target = logits.gather(1, signed.clone().clamp_min(0)) * signed.greater_equal_elem(0).float();
        return Tensor::cat(vec![log_sum_exp, target], 0).reshape([2, 1, tokens]);
    };
    let (op, [logits]) = Op::begin([logits], None);
    let mut logits = Values::of(logits);
    let log_sum_exp = cpu.log_sum_exp(&logits, width);
    let targets = columns.iter().zip(logits.chunks_exact(width)).map(|(column, row)| column.map_or(0.0, |at| row[at]));
    let both = log_sum_exp.iter().copied().chain(targets).collect();
    op.finish(host::tensor(both, [2, 1, tokens]), move |gradient| {
        let (gradient, rows) = (Values::of(gradient), logits.make_mut());
        cpu.scaled_softmax(rows, &log_sum_exp, &gradient[..tokens]);
        for ((column, row), of_target) in columns.iter().zip(rows.chunks_exact_mut(width)).zip(&gradient[tokens..]) {
            if let Some(at) = *column {
                row[at] += of_target;
            }
        }
        Ok([Some(logits.into_tensor())])
    })
}
