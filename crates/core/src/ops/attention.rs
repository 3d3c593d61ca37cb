//! Attention. The scores are not saved: the backward pass computes them again.

use std::ops::Range;
use std::sync::Arc;

use ashloom_kernels::DropoutMask;
use burn::Tensor;

use super::attention_mask::{Mask, visible_keys};
use super::custom::Op;
use super::dropout::row_keys_input;
use super::head_exchange::{Assignment, HeadExchange};
use crate::kernels::{
    Attended, AttentionGradients, AttentionShape, AttentionSpec, DropoutSpec, Kernels, Qkv,
    SavedTensor,
};
use crate::pass::Site;
use crate::{Context, Result, host};

/// All that attention needs besides its tensors.
pub(crate) struct AttentionSettings {
    pub head_dim: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub mask: Mask,
    pub window: Option<usize>,
    pub dropout: Option<AttentionDropout>,
}

/// What is added to the scores or joins them, with a row for each of this rank's heads.
#[derive(Default)]
pub(crate) struct HeadTerms {
    /// `[1, heads, queries + keys - 1]`.
    pub bias: Option<Tensor<3>>,
    /// `[1, heads, 1]`.
    pub sinks: Option<Tensor<3>>,
}

impl HeadTerms {
    fn map(self, map: impl Fn(Tensor<3>) -> Tensor<3>) -> Self {
        Self {
            bias: self.bias.map(&map),
            sinks: self.sinks.map(&map),
        }
    }
}

/// The operation's inputs are the queries, keys and values, the bias and the sinks.
type AttentionOp = Op<5>;
const BIAS_INPUT: usize = 3;

/// Dropout on the attention probabilities.
pub(crate) struct AttentionDropout {
    pub mask: DropoutMask,
    pub site: Site,
    /// Which of the model's heads this rank has. The mask follows the model's numbering of heads,
    /// so that the layout does not change the mask.
    pub heads: Range<usize>,
}

/// Attention on tensors of the compute type. The result is shaped like the queries.
pub(crate) fn attention(
    ctx: &Context,
    qkv: Qkv,
    terms: HeadTerms,
    settings: AttentionSettings,
) -> Result<Tensor<3>> {
    // An untracked tensor stands in for a term that is absent.
    let stand_in = qkv.q.clone().inner();
    let [bias, sinks] =
        [&terms.bias, &terms.sinks].map(|term| term.as_ref().unwrap_or(&stand_in).clone());
    let (op, [q, k, v, ..]) = Op::begin([qkv.q, qkv.k, qkv.v, bias, sinks]);
    let qkv = Qkv { q, k, v };
    let terms = terms.map(Tensor::inner);
    if ctx.context_group().size > 1 {
        return context_parallel_attention(ctx, op, qkv, terms, settings);
    }

    let (output, backward) = attend(ctx, &op, qkv, terms, settings)?;
    Ok(op.finish(output, move |grad_output| {
        let (Qkv { q, k, v }, terms) = backward.run(grad_output)?;
        Ok([Some(q), Some(k), Some(v), terms.bias, terms.sinks])
    }))
}

/// Trades this rank's positions for a share of the heads, attends, and trades back.
///
/// It is all one node of the tape, so that a rank without heads still takes part in the backward
/// pass's all-to-alls.
fn context_parallel_attention(
    ctx: &Context,
    op: AttentionOp,
    qkv: Qkv,
    terms: HeadTerms,
    mut settings: AttentionSettings,
) -> Result<Tensor<3>> {
    let shape = AttentionShape::of(&qkv, settings.head_dim);
    let group = ctx.context_group();
    let shares = group.shares(shape.heads);
    let q_heads = Assignment::of_queries(&shares);
    let kv_heads = Assignment::of_kv(&shares, shape.heads / shape.kv_heads);
    let own = shares[group.rank].clone();
    if let Some(dropout) = &mut settings.dropout {
        dropout.heads = dropout.heads.start + own.start..dropout.heads.start + own.end;
    }

    // A rank without heads has gradients of zero for the terms.
    let no_grad_terms = HeadTerms {
        bias: terms.bias.as_ref().map(Tensor::zeros_like),
        sinks: terms.sinks.as_ref().map(Tensor::zeros_like),
    };

    let exchange = HeadExchange::new(ctx, settings.head_dim);
    let q = exchange.to_heads(qkv.q, &q_heads)?; // [batch, seq, heads / cp * head_dim]
    let k = exchange.to_heads(qkv.k, &kv_heads)?;
    let v = exchange.to_heads(qkv.v, &kv_heads)?;
    let attended = match (q, k, v) {
        (Some(q), Some(k), Some(v)) => {
            let terms = terms.map(|term| term.narrow(1, own.start, own.len()));
            Some(attend(ctx, &op, Qkv { q, k, v }, terms, settings)?)
        }
        _ => None,
    };
    let (output, backward) = attended.unzip();
    let output = exchange.to_tokens(output, &q_heads)?; // [batch, seq / cp, heads * head_dim]

    Ok(op.finish(output, move |grad_output| {
        let grad_output = exchange.to_heads(grad_output, &q_heads)?;
        let (grads, grad_terms) = match (backward, grad_output) {
            (Some(backward), Some(grad_output)) => {
                let (grads, grad_terms) = backward.run(grad_output)?;
                let among_all_heads = |grad| host::place(grad, 1, own.clone(), shape.heads);
                (grads.map(Some), grad_terms.map(among_all_heads))
            }
            _ => (
                Qkv {
                    q: None,
                    k: None,
                    v: None,
                },
                no_grad_terms,
            ),
        };
        Ok([
            Some(exchange.to_tokens(grads.q, &q_heads)?),
            Some(exchange.to_tokens(grads.k, &kv_heads)?),
            Some(exchange.to_tokens(grads.v, &kv_heads)?),
            grad_terms.bias,
            grad_terms.sinks,
        ])
    }))
}

/// The forward pass on untracked tensors that have all positions.
fn attend(
    ctx: &Context,
    op: &AttentionOp,
    qkv: Qkv,
    terms: HeadTerms,
    settings: AttentionSettings,
) -> Result<(Tensor<3>, AttentionBackward)> {
    let queries = qkv.q.dims()[1];
    let keys = qkv.k.dims()[1];
    let spec = AttentionSpec {
        head_dim: settings.head_dim,
        scale: settings.scale,
        visible_keys: visible_keys(ctx, settings.mask, settings.window, keys),
        is_causal: settings.mask == Mask::Causal,
        soft_cap: settings.soft_cap,
        bias: terms.bias.map(|bias| bias.flatten(0, 1)),
        is_bias_trained: op.tracks(BIAS_INPUT),
        sinks: terms.sinks.map(host::flatten),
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
    /// The gradients of the queries, keys and values, and those of the terms.
    fn run(self, grad_output: Tensor<3>) -> Result<(Qkv, HeadTerms)> {
        let qkv = self.qkv.map(SavedTensor::restore);
        let AttentionGradients { qkv, bias, sinks } =
            self.kernels
                .attention_backward(&self.spec, qkv, self.results, grad_output)?;
        let terms = HeadTerms {
            bias: bias.map(Tensor::unsqueeze),
            sinks: sinks.map(|sinks| sinks.reshape([1, -1, 1])),
        };
        Ok((qkv, terms))
    }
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
