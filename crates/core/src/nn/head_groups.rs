//! Heads that share keys, as in grouped-query attention.

use burn::Tensor;
use burn::tensor::TensorData;

use crate::{Context, Result, Split};

/// Arranges keys or values as the kernels expect them: this rank's query heads form equal,
/// consecutive groups, and each group uses one KV head.
pub(super) fn align_kv_heads(q: &Split, kv: Split, ctx: &Context) -> Result<Tensor<3>> {
    let q_share = q.share(ctx);
    let kv_share = kv.share(ctx);
    let heads = &q_share.entries;
    let kv_heads = &kv_share.entries;

    // Query head `h` uses KV head `h / group_size`, which must be on this rank.
    let group_size = q.axis.size() / kv.axis.size();
    let can_group = q.axis.size().is_multiple_of(kv.axis.size())
        && kv_heads.contains(&(heads.start / group_size))
        && kv_heads.contains(&((heads.end - 1) / group_size));
    if !can_group {
        return Err(ctx.model_error(format!(
            "the heads of {} cannot be grouped by {}",
            q.axis, kv.axis
        )));
    }

    // These conditions come out the same on every rank, so all ranks record the same graph.
    let is_cut_alike = kv_share.is_cut(kv.axis) == q_share.is_cut(q.axis);
    let holds_whole_groups = *heads == (kv_heads.start * group_size..kv_heads.end * group_size);
    if (is_cut_alike || kv.axis.size() == 1) && (kv_heads.len() == 1 || holds_whole_groups) {
        return Ok(kv.tensor);
    }

    // Give each query head its own copy of its KV head, as `repeat_kv` does in transformers.
    let indices: Vec<i32> = heads
        .clone()
        .map(|head| (head / group_size - kv_heads.start) as i32)
        .collect();
    let indices = Tensor::from_data(TensorData::new(indices, [heads.len()]), &ctx.device());
    let repeated = kv.into_entries().select(2, indices); // [batch, seq, heads, head_dim]
    Ok(repeated.flatten(2, 3))
}
