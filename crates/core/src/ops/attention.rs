//! Causal attention. Neither path keeps its scores: the backward pass computes them again.

use std::ops::Range;

use ashloom_kernels::{Attention, AttentionDropout, DropoutMask, Key};
use burn::Tensor;
use burn::tensor::{Int, activation};

use super::custom::Op;
use super::dropout::PortableMask;
use crate::Context;
use crate::context::Site;
use crate::engine::host::{self, Values};
use crate::engine::{Arithmetic, Facts, Kept};

/// The portable path holds the scores of this many queries at a time.
const BLOCK: usize = if cfg!(test) { 40 } else { 256 };

/// All that attention needs besides its tensors.
#[derive(Clone)]
pub(crate) struct Settings {
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// Which of the model's heads these are.
    pub heads: Range<usize>,
    pub dropout: Option<(DropoutMask, Site)>,
}

impl Settings {
    /// The first key that each query sees, `[batch, queries]`.
    fn first_keys(&self, facts: Facts, keys: usize) -> Vec<u32> {
        let window_starts =
            (keys - facts.batch.seq_len()..keys).map(|at| (at + 1).saturating_sub(self.window.unwrap_or(keys)) as u32);
        facts
            .batch
            .document_starts()
            .into_iter()
            .zip(window_starts.cycle())
            .map(|(document, window)| document.max(window))
            .collect()
    }

    /// `[batch, heads]`.
    fn head_keys(&self, site: Site, facts: Facts) -> Vec<Key> {
        site.sample_keys(facts).flat_map(|key| self.heads.clone().map(move |head| key.at(head as u64))).collect()
    }
}

/// Attention on `[batch, tokens, heads * head_dim]`; the queries belong to the last of the keys' tokens.
pub(crate) fn attention(ctx: &Context, qkv: [Tensor<3>; 3], settings: Settings) -> Tensor<3> {
    let shapes @ [q_shape @ [batch, queries, _], [_, keys, kv_width], _] = qkv.each_ref().map(Tensor::dims);
    let (op, qkv) = Op::begin(qkv, None);
    let kept = qkv.clone().map(|x| op.keep(ctx, x));
    let Some(cpu) = ctx.cpu() else {
        let blocks = Blocks::new(ctx, shapes, settings);
        let y = blocks.forward(qkv);
        return op.finish(y, move |gradient| Ok(blocks.backward(kept.map(Kept::restored), gradient).map(Some)));
    };
    let first_keys = settings.first_keys(ctx.pass.facts, keys);
    let dropout = settings.dropout.map(|(mask, site)| (mask, settings.head_keys(site, ctx.pass.facts)));
    let Settings { head_dim, scale, heads, .. } = settings;
    let run = move |qkv: [Tensor<3>; 3], gradient: Option<&[f32]>| {
        let [q, k, v] = qkv.map(Values::of);
        let dropout = dropout.as_ref().map(|(mask, keys)| AttentionDropout { mask: *mask, keys });
        let (heads, kv_heads, first_key) = (heads.len(), kv_width / head_dim, Some(&first_keys[..]));
        let call = Attention { batch, queries, keys, heads, kv_heads, head_dim, scale, first_key, dropout };
        match gradient {
            None => [cpu.attention(call, [&q, &k, &v]), Vec::new(), Vec::new()],
            Some(gradient) => cpu.attention_backward(call, [&q, &k, &v], gradient),
        }
    };
    let [y, ..] = run(qkv, None);
    op.finish(host::tensor(y, q_shape), move |gradient| {
        let mut gradients = run(kept.map(Kept::restored), Some(&Values::of(gradient)));
        Ok(std::array::from_fn(|i| Some(host::tensor(std::mem::take(&mut gradients[i]), shapes[i]))))
    })
}

/// Attention in Burn operations, a block of queries at a time.
///
/// The query heads that share a KV head are stacked as further rows, so keys and values are never repeated.
struct Blocks {
    arithmetic: Arithmetic,
    /// `[batch, kv_heads, group, queries, head_dim]`.
    shape: [usize; 5],
    scale: f32,
    /// `[batch, queries, 1]`.
    first_keys: Tensor<3, Int>,
    /// From 0 to the number of keys.
    numbers: Tensor<1, Int>,
    dropout: Option<PortableMask>,
}

impl Blocks {
    fn new(ctx: &Context, [[batch, queries, _], [_, keys, kv_width], _]: [[usize; 3]; 3], settings: Settings) -> Self {
        let (&Settings { head_dim, scale, window, .. }, heads) = (&settings, settings.heads.len());
        let kv_heads = kv_width / head_dim;
        let dropout = settings.dropout.map(|(mask, site)| {
            let settings = settings.clone();
            PortableMask::new(ctx, (mask, site), [batch * heads, queries], 0..keys, move |facts| {
                settings
                    .head_keys(site, facts)
                    .into_iter()
                    .flat_map(|key| (0..queries as u64).map(move |at| key.at(at)))
                    .collect()
            })
        });
        let first_keys = ctx.feed_ints(format!("first keys within {window:?}"), move |facts| {
            settings.first_keys(facts, keys).into_iter().map(u32::cast_signed).collect()
        });
        Self {
            arithmetic: ctx.arithmetic(),
            shape: [batch, kv_heads, heads / kv_heads, queries, head_dim],
            scale,
            first_keys: first_keys.reshape([batch, queries, 1]),
            numbers: ctx.numbers(0..keys),
            dropout,
        }
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let queries = self.shape[3];
        (0..queries).step_by(BLOCK).map(move |start| start..queries.min(start + BLOCK))
    }

    /// Some of the queries, or of their gradients, as `[batch, kv_heads, group * rows, head_dim]`.
    fn stacked(&self, x: &Tensor<3>, rows: &Range<usize>) -> Tensor<4> {
        let [batch, kv_heads, group, _, head_dim] = self.shape;
        let block = x.clone().narrow(1, rows.start, rows.len()).reshape([batch, rows.len(), kv_heads, group, head_dim]);
        block.permute([0, 2, 3, 1, 4]).flatten(2, 3)
    }

    /// Keys or values as `[batch, kv_heads, keys, head_dim]`.
    fn by_head(&self, x: Tensor<3>) -> Tensor<4> {
        let [batch, kv_heads, .., head_dim] = self.shape;
        x.reshape([batch, self.numbers.dims()[0], kv_heads, head_dim]).swap_dims(1, 2)
    }

    /// Stacked blocks as `[batch, queries, heads * head_dim]`.
    fn joined(&self, blocks: Vec<Tensor<4>>) -> Tensor<3> {
        let [batch, kv_heads, group, _, head_dim] = self.shape;
        let unstacked = |block: Tensor<4>| {
            let rows = block.dims()[2] / group;
            block.reshape([batch, kv_heads * group, rows, head_dim]).swap_dims(1, 2).flatten(2, 3)
        };
        Tensor::cat(blocks.into_iter().map(unstacked).collect(), 1)
    }

    /// For a block: the keys and values that it can see, its attention weights, and their dropout factors.
    fn weights(
        &self,
        q: Tensor<4>,
        kv: &[Tensor<4>; 2],
        rows: &Range<usize>,
    ) -> ([Tensor<4>; 2], Tensor<4>, Option<Tensor<4>>) {
        let [batch, kv_heads, group, queries, _] = self.shape;
        let seen = self.numbers.dims()[0] - queries + rows.end;
        let [k, v] = kv.clone().map(|x| x.narrow(2, 0, seen));
        let keys = self.numbers.clone().narrow(0, 0, seen).reshape([1, 1, seen]);
        let last = self.numbers.clone().narrow(0, seen - rows.len(), rows.len()).reshape([1, rows.len(), 1]);
        let first = self.first_keys.clone().narrow(1, rows.start, rows.len());
        let outside = (first - keys.clone()).clamp_min(0) + (keys - last).clamp_min(0);
        let bias = outside.clamp_max(1).float().reshape([batch, 1, 1, rows.len(), seen]) * -1e30;
        let scores = self.arithmetic.matmul(q, k.clone().transpose()) * self.scale;
        let weights = activation::softmax(
            (scores.reshape([batch, kv_heads, group, rows.len(), seen]) + bias).flatten::<4>(2, 3),
            3,
        );
        let factors = self.dropout.as_ref().map(|mask| mask.factors(rows.clone(), seen).reshape(weights.dims()));
        ([k, v], weights, factors)
    }

    fn forward(&self, [q, k, v]: [Tensor<3>; 3]) -> Tensor<3> {
        let kv = [k, v].map(|x| self.by_head(x));
        let block = |rows| {
            let ([_, v], weights, factors) = self.weights(self.stacked(&q, &rows), &kv, &rows);
            self.arithmetic.matmul(factors.into_iter().fold(weights, Tensor::mul), v)
        };
        self.joined(self.blocks().map(block).collect())
    }

    fn backward(&self, [q, k, v]: [Tensor<3>; 3], gradient: Tensor<3>) -> [Tensor<3>; 3] {
        let (kv, product) = ([k, v].map(|x| self.by_head(x)), |a, b| self.arithmetic.matmul::<4>(a, b));
        let (mut of_q, [mut of_k, mut of_v]) = (Vec::new(), kv.each_ref().map(Tensor::zeros_like));
        for rows in self.blocks() {
            let (q, of_output) = (self.stacked(&q, &rows), self.stacked(&gradient, &rows));
            let ([k, v], weights, factors) = self.weights(q.clone(), &kv, &rows);
            let (dropped, seen) = (|x| factors.clone().into_iter().fold(x, Tensor::mul), 0..k.dims()[2]);
            let padded = |x| super::place(x, 2, seen.clone(), kv[0].dims()[2]);
            of_v = of_v + padded(product(dropped(weights.clone()).transpose(), of_output.clone()));
            let weighted = dropped(product(of_output, v.transpose())) * weights.clone();
            let of_scores = (weighted.clone() - weights * weighted.sum_dim(3)) * self.scale;
            of_k = of_k + padded(product(of_scores.clone().transpose(), q));
            of_q.push(product(of_scores, k));
        }
        let [of_k, of_v] = [of_k, of_v].map(|x| x.swap_dims(1, 2).flatten(2, 3));
        [self.joined(of_q), of_k, of_v]
    }
}
