//! Causal attention. Neither path keeps its scores: the backward pass computes them again.

use std::ops::Range;

use ashloom_kernels::{Attention, AttentionDropout, DropoutMask, Key};
use burn::Tensor;
use burn::tensor::{Int, activation};

use super::custom::Op;
use super::dropout::PortableMask;
use crate::Context;
use crate::context::Site;
use crate::engine::Facts;
use crate::engine::host::{self, Values};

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
    let Some(cpu) = ctx.cpu() else {
        let blocks = Blocks::new(ctx, qkv, settings);
        return op.finish(blocks.forward(), move |gradient| Ok(blocks.backward(gradient).map(Some)));
    };
    let first_keys = settings.first_keys(ctx.pass.facts, keys);
    let dropout = settings.dropout.map(|(mask, site)| (mask, settings.head_keys(site, ctx.pass.facts)));
    let (Settings { head_dim, scale, heads, .. }, [q, k, v]) = (settings, qkv.map(Values::of));
    let run = move |gradient: Option<&[f32]>| {
        let dropout = dropout.as_ref().map(|(mask, keys)| AttentionDropout { mask: *mask, keys });
        let (heads, kv_heads, first_key) = (heads.len(), kv_width / head_dim, Some(&first_keys[..]));
        let call = Attention { batch, queries, keys, heads, kv_heads, head_dim, scale, first_key, dropout };
        match gradient {
            None => [cpu.attention(call, [&q, &k, &v]), Vec::new(), Vec::new()],
            Some(gradient) => cpu.attention_backward(call, [&q, &k, &v], gradient),
        }
    };
    let [y, ..] = run(None);
    op.finish(host::tensor(y, q_shape), move |gradient| {
        let mut gradients = run(Some(&Values::of(gradient)));
        Ok(std::array::from_fn(|i| Some(host::tensor(std::mem::take(&mut gradients[i]), shapes[i]))))
    })
}

/// Attention in Burn operations, a block of queries at a time.
///
/// The query heads that share a KV head are stacked as further rows, so keys and values are never repeated.
struct Blocks {
    /// `[batch, kv_heads, group, queries, head_dim]`.
    q: Tensor<5>,
    /// `[batch, kv_heads, keys, head_dim]`.
    kv: [Tensor<4>; 2],
    scale: f32,
    /// `[batch, queries, 1]`.
    first_keys: Tensor<3, Int>,
    /// From 0 to the number of keys.
    numbers: Tensor<1, Int>,
    dropout: Option<PortableMask>,
}

impl Blocks {
    fn new(ctx: &Context, [q, k, v]: [Tensor<3>; 3], settings: Settings) -> Self {
        let ([batch, queries, _], [_, keys, kv_width]) = (q.dims(), k.dims());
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
            q: q.reshape([batch, queries, kv_heads, heads / kv_heads, head_dim]).permute([0, 2, 3, 1, 4]),
            kv: [k, v].map(|x| x.reshape([batch, keys, kv_heads, head_dim]).swap_dims(1, 2)),
            scale,
            first_keys: first_keys.reshape([batch, queries, 1]),
            numbers: ctx.numbers(0..keys),
            dropout,
        }
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let queries = self.q.dims()[3];
        (0..queries).step_by(BLOCK).map(move |start| start..queries.min(start + BLOCK))
    }

    /// Some queries of a tensor shaped like `q`, as `[batch, kv_heads, group * rows, head_dim]`.
    fn stacked(x: &Tensor<5>, rows: &Range<usize>) -> Tensor<4> {
        x.clone().narrow(3, rows.start, rows.len()).flatten(2, 3)
    }

    /// Stacked blocks as `[batch, queries, heads * head_dim]`.
    fn joined(&self, blocks: Vec<Tensor<4>>) -> Tensor<3> {
        let [batch, kv_heads, group, _, head_dim] = self.q.dims();
        let unstacked = |block: Tensor<4>| {
            let rows = block.dims()[2] / group;
            block.reshape([batch, kv_heads * group, rows, head_dim]).swap_dims(1, 2).flatten(2, 3)
        };
        Tensor::cat(blocks.into_iter().map(unstacked).collect(), 1)
    }

    /// For a block: the keys and values that it can see, its attention weights, and their dropout factors.
    fn weights(&self, rows: &Range<usize>) -> ([Tensor<4>; 2], Tensor<4>, Option<Tensor<4>>) {
        let [batch, kv_heads, group, queries, _] = self.q.dims();
        let seen = self.numbers.dims()[0] - queries + rows.end;
        let [k, v] = self.kv.clone().map(|x| x.narrow(2, 0, seen));
        let keys = self.numbers.clone().narrow(0, 0, seen).reshape([1, 1, seen]);
        let last = self.numbers.clone().narrow(0, seen - rows.len(), rows.len()).reshape([1, rows.len(), 1]);
        let first = self.first_keys.clone().narrow(1, rows.start, rows.len());
        let outside = (first - keys.clone()).clamp_min(0) + (keys - last).clamp_min(0);
        let bias = outside.clamp_max(1).float().reshape([batch, 1, 1, rows.len(), seen]) * -1e30;
        let scores = (Self::stacked(&self.q, rows) * self.scale).matmul(k.clone().transpose());
        let weights = activation::softmax(
            (scores.reshape([batch, kv_heads, group, rows.len(), seen]) + bias).flatten::<4>(2, 3),
            3,
        );
        let factors = self.dropout.as_ref().map(|mask| mask.factors(rows.clone(), seen).reshape(weights.dims()));
        ([k, v], weights, factors)
    }

    fn forward(&self) -> Tensor<3> {
        let block = |rows| {
            let ([_, v], weights, factors) = self.weights(&rows);
            factors.into_iter().fold(weights, Tensor::mul).matmul(v)
        };
        self.joined(self.blocks().map(block).collect())
    }

    fn backward(self, gradient: Tensor<3>) -> [Tensor<3>; 3] {
        let ([batch, kv_heads, group, queries, head_dim], keys) = (self.q.dims(), self.numbers.dims()[0]);
        let gradient = gradient.reshape([batch, queries, kv_heads, group, head_dim]).permute([0, 2, 3, 1, 4]);
        let (mut of_q, [mut of_k, mut of_v]) = (Vec::new(), self.kv.each_ref().map(Tensor::zeros_like));
        for rows in self.blocks() {
            let (([k, v], weights, factors), of_output) = (self.weights(&rows), Self::stacked(&gradient, &rows));
            let dropped = |x| factors.clone().into_iter().fold(x, Tensor::mul);
            let padded = |x: Tensor<4>| super::place(x, 2, 0..keys - queries + rows.end, keys);
            of_v = of_v + padded(dropped(weights.clone()).transpose().matmul(of_output.clone()));
            let weighted = dropped(of_output.matmul(v.transpose())) * weights.clone();
            let of_scores = (weighted.clone() - weights * weighted.sum_dim(3)) * self.scale;
            of_k = of_k + padded(of_scores.clone().transpose().matmul(Self::stacked(&self.q, &rows)));
            of_q.push(of_scores.matmul(k));
        }
        let [of_k, of_v] = [of_k, of_v].map(|x| x.swap_dims(1, 2).flatten(2, 3));
        [self.joined(of_q), of_k, of_v]
    }
}
