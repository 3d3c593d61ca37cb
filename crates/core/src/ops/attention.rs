//! Causal attention. The scores are not saved: the backward pass computes them again.
//!
//! No mask tensor exists either. Each query sees one contiguous run of keys that ends at its own
//! token, so the first key of that run describes causality, windows and documents at once.

use std::ops::Range;
use std::sync::Arc;

use ashloom_kernels::DropoutMask;
use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use super::dropout::row_keys_input;
use super::head_exchange::{Assignment, HeadExchange};
use crate::kernels::{
    Attended, AttentionShape, AttentionSpec, DropoutSpec, Kernels, Qkv, SavedTensor,
};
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
    let (op, [q, k, v]) = Op::begin([qkv.q, qkv.k, qkv.v]);
    let qkv = Qkv { q, k, v };
    if ctx.context_group().size > 1 {
        return context_parallel_attention(ctx, op, qkv, settings);
    }

    let (output, backward) = attend(ctx, &op, qkv, settings)?;
    Ok(op.finish(output, move |grad_output| {
        let grads = backward.run(grad_output)?;
        Ok([Some(grads.q), Some(grads.k), Some(grads.v)])
    }))
}

/// Trades this rank's positions for a share of the heads, attends, and trades back.
///
/// It is all one node of the tape, so that a rank without heads still takes part in the backward
/// pass's all-to-alls.
fn context_parallel_attention(
    ctx: &Context,
    op: Op<3>,
    qkv: Qkv,
    mut settings: AttentionSettings,
) -> Result<Tensor<3>> {
    let shape = AttentionShape::of(&qkv, settings.head_dim);
    let group = ctx.context_group();
    let shares = group.shares(shape.heads);
    let q_heads = Assignment::of_queries(&shares);
    let kv_heads = Assignment::of_kv(&shares, shape.heads / shape.kv_heads);
    if let Some(dropout) = &mut settings.dropout {
        let own = &shares[group.rank];
        dropout.heads = dropout.heads.start + own.start..dropout.heads.start + own.end;
    }

    let exchange = HeadExchange::new(ctx, settings.head_dim);
    let q = exchange.to_heads(qkv.q, &q_heads)?; // [batch, seq, heads / cp * head_dim]
    let k = exchange.to_heads(qkv.k, &kv_heads)?;
    let v = exchange.to_heads(qkv.v, &kv_heads)?;
    let attended = match (q, k, v) {
        (Some(q), Some(k), Some(v)) => Some(attend(ctx, &op, Qkv { q, k, v }, settings)?),
        _ => None,
    };
    let (output, backward) = attended.unzip();
    let output = exchange.to_tokens(output, &q_heads)?; // [batch, seq / cp, heads * head_dim]

    Ok(op.finish(output, move |grad_output| {
        let grad_output = exchange.to_heads(grad_output, &q_heads)?;
        let grads = match (backward, grad_output) {
            (Some(backward), Some(grad_output)) => backward.run(grad_output)?.map(Some),
            _ => Qkv {
                q: None,
                k: None,
                v: None,
            },
        };
        Ok([
            Some(exchange.to_tokens(grads.q, &q_heads)?),
            Some(exchange.to_tokens(grads.k, &kv_heads)?),
            Some(exchange.to_tokens(grads.v, &kv_heads)?),
        ])
    }))
}

/// The forward pass on untracked tensors that have all positions.
fn attend(
    ctx: &Context,
    op: &Op<3>,
    qkv: Qkv,
    settings: AttentionSettings,
) -> Result<(Tensor<3>, AttentionBackward)> {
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
    let attended = ctx.kernels().attention(&spec, qkv.clone())?;

    let backward = AttentionBackward {
        kernels: ctx.kernels().clone(),
        spec,
        qkv: qkv.map(|x| op.save(ctx, x)),
        results: attended.log_sum_exp.is_some().then(|| attended.clone()),
    };
    Ok((attended.output, backward))
}

/// What attention's backward pass needs.
struct AttentionBackward {
    kernels: Arc<dyn Kernels>,
    spec: AttentionSpec,
    qkv: Qkv<SavedTensor>,
    results: Option<Attended>,
}

impl AttentionBackward {
    fn run(self, grad_output: Tensor<3>) -> Result<Qkv> {
        let qkv = self.qkv.map(SavedTensor::restore);
        self.kernels
            .attention_backward(&self.spec, qkv, self.results, grad_output)
    }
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
