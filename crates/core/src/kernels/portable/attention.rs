//! Attention, a block of queries at a time. The backward pass computes the scores again.
//!
//! The query heads that share a KV head are stacked as further rows, so keys and values are never repeated.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Int};

use super::dropout::{self, count_up};
use super::linear::product;
use crate::Result;
use crate::host::{cast, place, widen};
use crate::kernels::spec::{Attended, AttentionGradients, AttentionShape, AttentionSpec, Qkv};

/// The scores of this many queries exist at a time.
const BLOCK: usize = if cfg!(test) { 40 } else { 256 };

struct Blocks<'a> {
    spec: &'a AttentionSpec,
    shape: AttentionShape,
    /// The type that operands are rounded to.
    dtype: DType,
    /// `[batch, kv_heads, keys, head_dim]`.
    k: Tensor<4>,
    /// `[batch, kv_heads, keys, head_dim]`.
    v: Tensor<4>,
    /// From 0 to the number of keys.
    key_numbers: Tensor<1, Int>,
}

/// The softmax of one block of queries, over the keys that any of them may see.
struct Softmax {
    /// `[batch, kv_heads, seen, head_dim]`.
    k: Tensor<4>,
    /// `[batch, kv_heads, seen, head_dim]`.
    v: Tensor<4>,
    /// `[batch, kv_heads, group * rows, seen]`.
    probs: Tensor<4>,
    /// `[batch, kv_heads, group * rows, 1]`.
    log_sum_exp: Tensor<4>,
    /// Shaped like `probs`.
    dropout_factors: Option<Tensor<4>>,
    /// The soft cap's derivative at each score, shaped like `probs`.
    cap_slopes: Option<Tensor<4>>,
    /// The probability of the sink, shaped like `log_sum_exp`.
    sink_probs: Option<Tensor<4>>,
}

impl Softmax {
    fn drop_out(&self, x: Tensor<4>) -> Tensor<4> {
        match &self.dropout_factors {
            Some(factors) => x * factors.clone(),
            None => x,
        }
    }
}

impl<'a> Blocks<'a> {
    fn new(spec: &'a AttentionSpec, qkv: &Qkv) -> Self {
        let shape @ AttentionShape {
            batch,
            keys,
            kv_heads,
            head_dim,
            ..
        } = AttentionShape::of(qkv, spec.head_dim);
        let by_head = |x: &Tensor<3>| {
            widen(x.clone())
                .reshape([batch, keys, kv_heads, head_dim])
                .swap_dims(1, 2)
        };
        let key_numbers = count_up(keys, &qkv.q.device());
        Self {
            spec,
            shape,
            dtype: qkv.q.dtype(),
            k: by_head(&qkv.k),
            v: by_head(&qkv.v),
            key_numbers,
        }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let queries = self.shape.queries;
        (0..queries)
            .step_by(BLOCK)
            .map(move |start| start..queries.min(start + BLOCK))
    }

    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    fn product(&self, a: Tensor<4>, b: Tensor<4>) -> Result<Tensor<4>> {
        product(self.dtype, a, b)
    }

    /// Some of the queries, or of their gradients, as `[batch, kv_heads, group * rows, head_dim]`.
    fn stack(&self, x: &Tensor<3>, rows: &Range<usize>) -> Tensor<4> {
        let AttentionShape {
            batch,
            kv_heads,
            head_dim,
            ..
        } = self.shape;
        let block = widen(x.clone().narrow(1, rows.start, rows.len()));
        block
            .reshape([batch, rows.len(), kv_heads, self.group(), head_dim])
            .permute([0, 2, 3, 1, 4])
            .flatten(2, 3)
    }

    /// A stacked block as `[batch, rows, heads * head_dim]`.
    fn unstack(&self, block: Tensor<4>) -> Tensor<3> {
        let AttentionShape {
            batch,
            heads,
            head_dim,
            ..
        } = self.shape;
        let rows = block.dims()[2] / self.group();
        block
            .reshape([batch, heads, rows, head_dim])
            .swap_dims(1, 2)
            .flatten(2, 3)
    }

    /// `[batch, 1, 1, rows, seen]`: zero where a query sees a key, and very negative elsewhere.
    fn mask(&self, rows: &Range<usize>, seen: usize) -> Tensor<5> {
        let AttentionShape { batch, queries, .. } = self.shape;
        let keys = self
            .key_numbers
            .clone()
            .narrow(0, 0, seen)
            .reshape([1, 1, seen]);
        let visible_keys = self
            .spec
            .visible_keys
            .clone()
            .reshape([2 * batch, queries, 1])
            .narrow(1, rows.start, rows.len());
        let first = visible_keys.clone().narrow(0, 0, batch);
        let last = visible_keys.narrow(0, batch, batch);
        let distance_outside = (first - keys.clone()).clamp_min(0) + (keys - last).clamp_min(0);
        distance_outside
            .clamp_max(1)
            .float()
            .reshape([batch, 1, 1, rows.len(), seen])
            * -1e30
    }

    /// The entries of `bias` for these scores, `[1, kv_heads, group, rows, seen]`.
    fn bias_of(&self, bias: &Tensor<2>, rows: &Range<usize>, seen: usize) -> Tensor<5> {
        let keys = self
            .key_numbers
            .clone()
            .narrow(0, 0, seen)
            .reshape([1, seen]);
        let queries = self
            .key_numbers
            .clone()
            .narrow(0, rows.start, rows.len())
            .reshape([rows.len(), 1]);
        let entries = keys - queries + (self.shape.queries - 1) as i32;
        bias.clone().select(1, entries.flatten(0, 1)).reshape([
            1,
            self.shape.kv_heads,
            self.group(),
            rows.len(),
            seen,
        ])
    }

    /// The gradient of the whole bias from one block: the sums along the diagonals of `grad_scores`.
    fn bias_gradient(&self, grad_scores: Tensor<4>, rows: &Range<usize>) -> Tensor<2> {
        let AttentionShape {
            batch,
            queries,
            keys,
            heads,
            ..
        } = self.shape;
        let seen = grad_scores.dims()[3];
        let by_head = grad_scores
            .reshape([batch, heads * rows.len(), seen])
            .sum_dim(0);
        let last_row_first = by_head.reshape([heads, rows.len(), seen]).flip([1]);

        // Reading padded rows as if they were one shorter moves each row one further to the right,
        // which turns diagonals into columns.
        let diagonals = seen + rows.len() - 1;
        let padded: Tensor<2> = place(last_row_first, 2, 0..seen, diagonals + 1).flatten(1, 2);
        let skewed =
            padded
                .narrow(1, 0, rows.len() * diagonals)
                .reshape([heads, rows.len(), diagonals]);
        let sums = skewed.sum_dim(1).reshape([heads, diagonals]);

        let start = queries - rows.end;
        place(sums, 1, start..start + diagonals, queries + keys - 1)
    }

    fn softmax(&self, stacked_q: Tensor<4>, rows: &Range<usize>) -> Result<Softmax> {
        let AttentionShape {
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            ..
        } = self.shape;
        let seen = if self.spec.is_causal {
            keys - queries + rows.end
        } else {
            keys
        };
        let k = self.k.clone().narrow(2, 0, seen);
        let v = self.v.clone().narrow(2, 0, seen);

        let mut scores = self.product(stacked_q, k.clone().transpose())? * self.spec.scale;
        let mut cap_slopes = None;
        if let Some(cap) = self.spec.soft_cap {
            // Unlike some GPUs' `tanh`, a sigmoid is safe for any argument.
            let tanh = sigmoid(scores * (2.0 / cap)) * 2.0 - 1.0;
            cap_slopes = Some(1.0 - tanh.clone().square());
            scores = tanh * cap;
        }
        let mut scores = scores.reshape([batch, kv_heads, self.group(), rows.len(), seen]);
        if let Some(bias) = &self.spec.bias {
            scores = scores + self.bias_of(bias, rows, seen);
        }
        let scores = (scores + self.mask(rows, seen)).flatten::<4>(2, 3);

        let mut max = scores.clone().max_dim(3);
        let sinks = self.spec.sinks.clone().map(|sinks| {
            let by_query = sinks
                .reshape([1, heads, 1])
                .expand([batch, heads, rows.len()]);
            by_query.reshape(max.dims())
        });
        if let Some(sinks) = &sinks {
            max = max.max_pair(sinks.clone());
        }
        let exp = (scores - max.clone()).exp();
        let sink_exp = sinks.map(|sinks| (sinks - max.clone()).exp());
        let mut sum = exp.clone().sum_dim(3);
        if let Some(sink_exp) = &sink_exp {
            sum = sum + sink_exp.clone();
        }
        let sink_probs = sink_exp.map(|sink_exp| sink_exp / sum.clone());
        let probs = exp / sum.clone();

        let dropout_factors = self.spec.dropout.as_ref().map(|spec| {
            let columns = self.key_numbers.clone().narrow(0, 0, seen);
            dropout::factors(spec, batch * heads, rows.clone(), columns).reshape(probs.dims())
        });
        Ok(Softmax {
            k,
            v,
            probs,
            log_sum_exp: sum.log() + max,
            dropout_factors,
            cap_slopes,
            sink_probs,
        })
    }
}

pub fn attention(spec: &AttentionSpec, qkv: Qkv) -> Result<Attended> {
    let blocks = Blocks::new(spec, &qkv);
    let AttentionShape { batch, heads, .. } = blocks.shape;
    let mut outputs = Vec::new();
    let mut log_sum_exps = Vec::new();
    for rows in blocks.ranges() {
        let softmax = blocks.softmax(blocks.stack(&qkv.q, &rows), &rows)?;
        let output = blocks.product(softmax.drop_out(softmax.probs.clone()), softmax.v)?;
        outputs.push(blocks.unstack(output));
        log_sum_exps.push(softmax.log_sum_exp.reshape([batch, heads, rows.len()]));
    }
    let output = cast(Tensor::cat(outputs, 1), blocks.dtype);
    Ok(Attended {
        output,
        log_sum_exp: Some(Tensor::cat(log_sum_exps, 2)),
    })
}

pub fn attention_backward(
    spec: &AttentionSpec,
    qkv: Qkv,
    grad_output: Tensor<3>,
) -> Result<AttentionGradients> {
    let blocks = Blocks::new(spec, &qkv);
    let mut grad_q = Vec::new();
    let mut grad_k = blocks.k.zeros_like();
    let mut grad_v = blocks.v.zeros_like();
    let mut grad_bias = spec
        .bias
        .as_ref()
        .filter(|_| spec.is_bias_trained)
        .map(Tensor::zeros_like);
    let mut grad_sinks = spec.sinks.as_ref().map(Tensor::zeros_like);
    for rows in blocks.ranges() {
        let q = blocks.stack(&qkv.q, &rows);
        let grad_output = blocks.stack(&grad_output, &rows);
        let softmax = blocks.softmax(q.clone(), &rows)?;
        let seen = softmax.k.dims()[2];
        let pad_keys = |x| place(x, 2, 0..seen, blocks.shape.keys);

        // dV = Pᵀ · dO, with the forward pass's dropout on P.
        let dropped_probs = softmax.drop_out(softmax.probs.clone());
        grad_v = grad_v + pad_keys(blocks.product(dropped_probs.transpose(), grad_output.clone())?);

        // dS = P ∘ (dP - Σ P ∘ dP), where dP = dO · Vᵀ under the same dropout.
        let grad_probs =
            softmax.drop_out(blocks.product(grad_output, softmax.v.clone().transpose())?);
        let weighted = grad_probs * softmax.probs.clone();
        let mean = weighted.clone().sum_dim(3);
        let mut grad_scores = weighted - softmax.probs * mean.clone();

        grad_bias = grad_bias.map(|sum| sum + blocks.bias_gradient(grad_scores.clone(), &rows));
        if let (Some(sum), Some(sink_probs)) = (&mut grad_sinks, softmax.sink_probs) {
            // The sink is a key whose value is zero.
            let AttentionShape { batch, heads, .. } = blocks.shape;
            let by_query = (sink_probs * mean).reshape([batch, heads, rows.len()]);
            *sum = sum.clone() - by_query.sum_dim(2).sum_dim(0).reshape([heads]);
        }
        if let Some(slopes) = softmax.cap_slopes {
            grad_scores = grad_scores * slopes;
        }
        let grad_scores = grad_scores * spec.scale;

        // dK = dSᵀ · Q, and dQ = dS · K.
        grad_k = grad_k + pad_keys(blocks.product(grad_scores.clone().transpose(), q)?);
        grad_q.push(blocks.unstack(blocks.product(grad_scores, softmax.k)?));
    }
    let by_token = |x: Tensor<4>| x.swap_dims(1, 2).flatten(2, 3);
    let gradients = Qkv {
        q: Tensor::cat(grad_q, 1),
        k: by_token(grad_k),
        v: by_token(grad_v),
    };
    Ok(AttentionGradients {
        qkv: gradients.map(|gradient| cast(gradient, blocks.dtype)),
        bias: grad_bias,
        sinks: grad_sinks,
    })
}
