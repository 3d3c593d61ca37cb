//! Causal attention. The scores are not saved: the backward pass computes them again.
//!
//! No mask tensor exists either. Each query sees one contiguous run of keys that ends at its own
//! token, so the first key of that run describes causality, windows and documents at once.

use std::ops::Range;

use ashloom_kernels::DropoutMask;
use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::dropout::row_keys_input;
use crate::kernels::{AttentionSpec, DropoutSpec, Qkv, SavedTensor};
use crate::pass::Site;
use crate::{Context, Result};

/// All that attention needs besides its tensors.
pub(crate) struct AttentionSettings {
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    pub dropout: Option<AttentionDropout>,
}

/// Dropout on the attention probabilities.
pub(crate) struct AttentionDropout {
    pub mask: DropoutMask,
    pub site: Site,
    /// Which of the model's heads this rank has. The mask follows the model's numbering of heads,
    /// so that the layout does not change the mask.
    pub heads: Range<usize>,
}

/// Attention on tensors of the compute type. The result is shaped like the queries.
pub(crate) fn attention(ctx: &Context, qkv: Qkv, settings: AttentionSettings) -> Result<Tensor<3>> {
    let queries = qkv.q.dims()[1];
    let keys = qkv.k.dims()[1];
    let spec = AttentionSpec {
        head_dim: settings.head_dim,
        scale: settings.scale,
        first_keys: first_keys(ctx, settings.window, keys),
        dropout: settings
            .dropout
            .map(|dropout| dropout.into_spec(ctx, queries)),
    };

    let kernels = ctx.kernels().clone();
    let (op, [q, k, v]) = Op::begin([qkv.q, qkv.k, qkv.v]);
    let qkv = Qkv { q, k, v };
    let attended = kernels.attention(&spec, qkv.clone())?;

    let saved_qkv = qkv.map(|x| op.save(ctx, x));
    let saved_results = attended.log_sum_exp.is_some().then(|| attended.clone());
    Ok(op.finish(attended.output, move |grad_output| {
        let qkv = saved_qkv.map(SavedTensor::restore);
        let grads = kernels.attention_backward(&spec, qkv, saved_results, grad_output)?;
        Ok([Some(grads.q), Some(grads.k), Some(grads.v)])
    }))
}

/// The first key that each query sees, `[batch, queries]` flattened: the start of the query's
/// window or of its document, whichever is later.
fn first_keys(ctx: &Context, window: Option<usize>, keys: usize) -> Tensor<1, Int> {
    ctx.int_input(format!("first keys within {window:?}"), move |inputs| {
        let queries = inputs.batch.seq_len();
        let cached_keys = keys - queries;
        let window = window.unwrap_or(keys);

        let document_starts = inputs.batch.document_starts();
        let mut first_keys = Vec::with_capacity(document_starts.len());
        for sample_starts in document_starts.chunks(queries) {
            for (query, &document_start) in sample_starts.iter().enumerate() {
                let own_key = cached_keys + query;
                let window_start = (own_key + 1).saturating_sub(window);
                first_keys.push(window_start.max(document_start as usize) as i32);
            }
        }
        first_keys
    })
}

impl AttentionDropout {
    /// The dropout of a matrix with the rows `[batch, heads, queries]` and a column for each key.
    fn into_spec(self, ctx: &Context, queries: usize) -> DropoutSpec {
        let Self { mask, site, heads } = self;
        let row_keys = row_keys_input(ctx, site, queries, move |sample_key, row_keys| {
            for head in heads.clone() {
                let head_key = sample_key.at(head as u64);
                row_keys.extend((0..queries).map(|query| head_key.at(query as u64)));
            }
        });
        DropoutSpec {
            mask,
            row_keys,
            first_column: 0,
        }
    }
}
