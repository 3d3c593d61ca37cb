//! Causal attention. The scores are not saved: the backward pass computes them again.

use std::ops::Range;

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::dropout::dropout_spec;
use crate::context::Site;
use crate::engine::StepInputs;
use crate::kernels::{AttentionSpec, DropoutSpec, Qkv, SavedTensor};
use crate::{Context, Result};

/// All that attention needs besides its tensors.
pub(crate) struct Settings {
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// Which of the model's heads these are.
    pub heads: Range<usize>,
    pub dropout: Option<(DropoutMask, Site)>,
}

/// The first of `keys` keys that each query sees, `[batch, queries]`: where its window or its document starts.
fn first_keys(ctx: &Context, window: Option<usize>, keys: usize) -> Tensor<1, Int> {
    ctx.feed_ints(format!("first keys within {window:?}"), move |inputs| {
        let own_keys = keys - inputs.batch.seq_len()..keys;
        let window_starts =
            own_keys.map(|key| (key + 1).saturating_sub(window.unwrap_or(keys)) as i32);
        let starts = inputs
            .batch
            .document_starts()
            .into_iter()
            .zip(window_starts.cycle());
        starts
            .map(|(document_start, window_start)| window_start.max(document_start as i32))
            .collect()
    })
}

/// Dropout with a row for each query of each head. The keys depend on the model's heads, not on this rank's.
fn dropout_of(
    ctx: &Context,
    (mask, site): (DropoutMask, Site),
    heads: Range<usize>,
    queries: usize,
) -> DropoutSpec {
    let row_keys = move |inputs: StepInputs| -> Vec<Key> {
        let head_keys = site
            .sample_keys(inputs)
            .flat_map(|sample| heads.clone().map(move |head| sample.at(head as u64)));
        head_keys
            .flat_map(|head| (0..queries as u64).map(move |query| head.at(query)))
            .collect()
    };
    dropout_spec(ctx, mask, site, queries, 0, row_keys)
}

/// Attention on tensors of the compute type.
pub(crate) fn attention(
    ctx: &Context,
    Qkv { q, k, v }: Qkv,
    settings: Settings,
) -> Result<Tensor<3>> {
    let queries = q.dims()[1];
    let spec = AttentionSpec {
        head_dim: settings.head_dim,
        scale: settings.scale,
        first_keys: first_keys(ctx, settings.window, k.dims()[1]),
        dropout: settings
            .dropout
            .map(|dropout| dropout_of(ctx, dropout, settings.heads, queries)),
    };
    let kernels = ctx.kernels().clone();
    let (op, [q, k, v]) = Op::begin([q, k, v], None);
    let qkv = Qkv { q, k, v };
    let attended = kernels.attention(&spec, qkv.clone())?;

    let saved_qkv = qkv.map(|x| op.save(ctx, x));
    let saved_results = attended.log_sum_exp.is_some().then(|| attended.clone());
    Ok(op.finish(attended.output, move |grad_output| {
        let qkv = saved_qkv.map(SavedTensor::restore);
        let Qkv { q, k, v } = kernels.attention_backward(&spec, qkv, saved_results, grad_output)?;
        Ok([Some(q), Some(k), Some(v)])
    }))
}
