//! Causal attention with grouped KV heads, a strip of queries at a time.
//!
//! Only one strip of scores exists per thread, and the backward pass recomputes it, so memory is linear in the
//! sequence length. Tensors are `[batch, token, head, head_dim]`, as a linear layer leaves them.

use std::ops::Range;

use rayon::prelude::*;

use crate::elementwise::add_row;
use crate::loss::row_max;
use crate::matmul::{Packed, Target, spans};
use crate::rows::{Unwritten, for_rows, row, written_by};
use crate::simd::{LANES, Vector, offsets, vectorized};
use crate::{Cpu, DropoutMask, Key, Matrix};

const STRIP: usize = 48;

/// The shape and masks of one attention call.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// Sequences.
    pub batch: usize,
    /// Queries per sequence; they belong to the last of the keys' tokens.
    pub queries: usize,
    /// Keys per sequence.
    pub keys: usize,
    /// Query heads, a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values per head.
    pub head_dim: usize,
    /// Multiplies the scores; positive.
    pub scale: f32,
    /// The first key that each query may see, `[batch, queries]`; by default the first of all.
    pub first_key: Option<&'a [u32]>,
    /// Dropout on the attention weights.
    pub dropout: Option<AttentionDropout<'a>>,
}

/// Dropout on attention weights: a row for each query of each head, and a column for each key.
#[derive(Clone, Copy, Debug)]
pub struct AttentionDropout<'a> {
    /// The rate.
    pub mask: DropoutMask,
    /// The key of each row, `[batch, heads, queries]`.
    pub keys: &'a [Key],
}

/// One query head of one sequence.
struct Head<'a> {
    call: Attention<'a>,
    sequence: usize,
    head: usize,
}

impl Head<'_> {
    fn of_queries<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        let Attention {
            queries,
            heads,
            head_dim,
            ..
        } = self.call;
        let start = (self.sequence * queries * heads + self.head) * head_dim;
        Matrix::strided(&values[start..], queries, head_dim, heads * head_dim)
    }

    fn of_keys<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        let Attention {
            keys,
            heads,
            kv_heads,
            head_dim,
            ..
        } = self.call;
        let start = (self.sequence * keys * kv_heads + self.head / (heads / kv_heads)) * head_dim;
        Matrix::strided(&values[start..], keys, head_dim, kv_heads * head_dim)
    }

    fn visible(&self, query: usize) -> Range<usize> {
        let first = self
            .call
            .first_key
            .map_or(0, |first| first[self.sequence * self.call.queries + query]);
        first as usize..self.call.keys - self.call.queries + query + 1
    }

    /// The keys that any query of the strip sees, widened to start at a panel.
    fn visible_to_strip(&self, strip: Range<usize>, panel_width: usize) -> Range<usize> {
        let first = strip
            .clone()
            .map(|query| self.visible(query).start)
            .min()
            .unwrap_or(0);
        first / panel_width * panel_width..self.visible(strip.end - 1).end
    }

    /// The stride of a strip's rows: an odd number of cache lines, so that columns do not collide in the cache.
    fn stride(&self) -> usize {
        (self.call.keys.div_ceil(LANES) | 1) * LANES
    }

    /// Turns a strip of scores for `keys` into attention weights, before dropout.
    #[inline(always)]
    fn softmax<V: Vector>(&self, scores: &mut [f32], strip: Range<usize>, keys: Range<usize>) {
        let scale = V::splat(self.call.scale);
        for (query, row) in strip.zip(scores.chunks_exact_mut(self.stride())) {
            let (row, visible) = (
                &mut row[..keys.len().next_multiple_of(LANES)],
                self.visible(query),
            );
            row[..visible.start - keys.start].fill(f32::NEG_INFINITY);
            row[visible.end - keys.start..].fill(f32::NEG_INFINITY);
            let (max, mut sum) = (V::splat(row_max::<V>(row)), V::zero());
            for lanes in row.chunks_exact_mut(LANES) {
                let weight = ((V::load(lanes) - max) * scale).exp();
                weight.store(lanes);
                sum = sum + weight;
            }
            let normalizer = V::splat(1.0 / sum.sum());
            for lanes in row.chunks_exact_mut(LANES) {
                (V::load(lanes) * normalizer).store(lanes);
            }
        }
    }

    /// Turns the gradient of a strip's weights into that of its scores.
    #[inline(always)]
    fn softmax_backward<V: Vector>(
        &self,
        weights: &[f32],
        grads: &mut [f32],
        rows: usize,
        keys: usize,
    ) {
        let scale = V::splat(self.call.scale);
        for (weights, grads) in weights
            .chunks_exact(self.stride())
            .zip(grads.chunks_exact_mut(self.stride()))
            .take(rows)
        {
            let (weights, grads) = (&weights[..keys], &mut grads[..keys]);
            let mut mean = V::zero();
            for at in offsets(keys) {
                mean = V::load(&weights[at..]).mul_add(V::load(&grads[at..]), mean);
            }
            let mean = V::splat(mean.sum());
            for at in offsets(keys) {
                (V::load(&weights[at..]) * (V::load(&grads[at..]) - mean) * scale)
                    .store(&mut grads[at..]);
            }
        }
    }

    fn drop_out(&self, cpu: Cpu, values: &mut [f32], strip: Range<usize>, keys: Range<usize>) {
        let Some(dropout) = self.call.dropout else {
            return;
        };
        let row_keys =
            &dropout.keys[(self.sequence * self.call.heads + self.head) * self.call.queries..];
        for (query, row) in strip.zip(values.chunks_exact_mut(self.stride())) {
            vectorized!(cpu, |_V| dropout.mask.apply(
                row_keys[query],
                keys.start,
                &mut row[..keys.len()]
            ));
        }
    }

    fn forward(&self, cpu: Cpu, [q, k, v]: [&[f32]; 3], mut out: Target) {
        let (q, dims, stride) = (self.of_queries(q), 0..self.call.head_dim, self.stride());
        let (k_transposed, v) = (
            Packed::of(cpu, self.of_keys(k).transposed()),
            Packed::of(cpu, self.of_keys(v)),
        );
        let mut weights = vec![0.0; STRIP.min(self.call.queries) * stride];
        for strip in spans(self.call.queries, STRIP) {
            let keys = self.visible_to_strip(strip.clone(), v.panel_width());
            let scores = Target::new(&mut weights, strip.len(), keys.len(), stride);
            k_transposed.multiply(
                q.block(strip.clone(), dims.clone()),
                dims.clone(),
                keys.clone(),
                scores,
                false,
            );
            vectorized!(cpu, |V| self.softmax::<V>(
                &mut weights,
                strip.clone(),
                keys.clone()
            ));
            self.drop_out(cpu, &mut weights, strip.clone(), keys.clone());
            let weights = Matrix::strided(&weights, strip.len(), keys.len(), stride);
            v.multiply(
                weights,
                keys,
                dims.clone(),
                out.block(strip, dims.clone()),
                false,
            );
        }
    }

    /// Writes the queries' gradient, and returns this head's share of the keys' and values', `[keys, head_dim]`.
    fn backward(
        &self,
        cpu: Cpu,
        [q, k, v]: [&[f32]; 3],
        grad: &[f32],
        mut grad_q: Target,
    ) -> [Vec<f32>; 2] {
        let (head_dim, dims, stride) = (self.call.head_dim, 0..self.call.head_dim, self.stride());
        let (q, k, v, grad) = (
            self.of_queries(q),
            self.of_keys(k),
            self.of_keys(v),
            self.of_queries(grad),
        );
        let [k_transposed, v_transposed, k] =
            [k.transposed(), v.transposed(), k].map(|m| Packed::of(cpu, m));
        let [mut weights, mut grad_scores] =
            [(); 2].map(|()| vec![0.0; STRIP.min(self.call.queries) * stride]);
        let mut sums = [(); 2].map(|()| vec![0.0; self.call.keys * head_dim]);
        let mut packed_strip = Packed::new(cpu);
        for strip in spans(self.call.queries, STRIP) {
            let (rows, keys) = (
                strip.len(),
                self.visible_to_strip(strip.clone(), k.panel_width()),
            );
            let (q, grad) = (
                q.block(strip.clone(), dims.clone()),
                grad.block(strip.clone(), dims.clone()),
            );
            for (right, left, out) in [
                (&k_transposed, q, &mut weights),
                (&v_transposed, grad, &mut grad_scores),
            ] {
                right.multiply(
                    left,
                    dims.clone(),
                    keys.clone(),
                    Target::new(out, rows, keys.len(), stride),
                    false,
                );
            }
            vectorized!(cpu, |V| self.softmax::<V>(
                &mut weights,
                strip.clone(),
                keys.clone()
            ));
            self.drop_out(cpu, &mut grad_scores, strip.clone(), keys.clone());
            vectorized!(cpu, |V| self.softmax_backward::<V>(
                &weights,
                &mut grad_scores,
                rows,
                keys.len()
            ));
            self.drop_out(cpu, &mut weights, strip.clone(), keys.clone());

            let [weights, grad_scores] =
                [&weights, &grad_scores].map(|m| Matrix::strided(m, rows, keys.len(), stride));
            k.multiply(
                grad_scores,
                keys.clone(),
                dims.clone(),
                grad_q.block(strip, dims.clone()),
                false,
            );
            for ((left, right), sum) in [(grad_scores, q), (weights, grad)]
                .into_iter()
                .zip(&mut sums)
            {
                packed_strip.fill(right);
                let sum = Target::new(
                    &mut sum[keys.start * head_dim..],
                    keys.len(),
                    head_dim,
                    head_dim,
                );
                packed_strip.multiply(left.transposed(), 0..rows, dims.clone(), sum, true);
            }
        }
        sums
    }
}

impl Attention<'_> {
    /// Runs `task` for every head, with that head's part of a new tensor shaped like the queries.
    ///
    /// # Safety
    /// `task` must overwrite its whole target.
    unsafe fn for_heads<R: Send>(
        self,
        [q, k, v]: [&[f32]; 3],
        task: impl Fn(Head, Target) -> R + Sync,
    ) -> (Vec<f32>, Vec<R>) {
        let (tokens, width) = (self.batch * self.queries, self.heads * self.head_dim);
        assert!(self.queries <= self.keys && self.heads.is_multiple_of(self.kv_heads));
        assert!(q.len() == tokens * width && k.len() == v.len());
        assert_eq!(
            k.len(),
            self.batch * self.keys * self.kv_heads * self.head_dim
        );
        let write = |out: &mut [Unwritten]| {
            let heads =
                Target::unwritten(out, tokens, width).into_grid(self.queries, self.head_dim);
            let run = |(token, col, out)| {
                task(
                    Head {
                        call: self,
                        sequence: token / self.queries,
                        head: col / self.head_dim,
                    },
                    out,
                )
            };
            heads.into_par_iter().with_max_len(1).map(run).collect()
        };
        // SAFETY: the grid covers the tensor, and each task overwrites its block.
        unsafe { written_by(q.len(), write) }
    }
}

impl Cpu {
    /// Attention of `[q, k, v]`, shaped like `q`.
    pub fn attention(self, call: Attention, qkv: [&[f32]; 3]) -> Vec<f32> {
        // SAFETY: the strips of `forward` cover its target.
        unsafe {
            call.for_heads(qkv, |head, out| head.forward(self, qkv, out))
                .0
        }
    }

    /// The gradients of `[q, k, v]`.
    pub fn attention_backward(
        self,
        call: Attention,
        qkv: [&[f32]; 3],
        grad: &[f32],
    ) -> [Vec<f32>; 3] {
        // SAFETY: the strips of `backward` cover its target.
        let (grad_q, shares) =
            unsafe { call.for_heads(qkv, |head, out| head.backward(self, qkv, grad, out)) };
        let (group, width) = (call.heads / call.kv_heads, call.kv_heads * call.head_dim);
        let [grad_k, grad_v] = [0, 1].map(|which| {
            let mut sum = vec![0.0; qkv[1].len()];
            for_rows(&mut sum, width, |tokens, sum| {
                vectorized!(self, |V| for (token, sum) in
                    tokens.clone().zip(sum.chunks_exact_mut(width))
                {
                    let shares = &shares[token / call.keys * call.heads..][..call.heads];
                    for (sum, shares) in sum
                        .chunks_exact_mut(call.head_dim)
                        .zip(shares.chunks_exact(group))
                    {
                        for share in shares {
                            add_row::<V>(sum, row(&share[which], call.head_dim, token % call.keys));
                        }
                    }
                })
            });
            sum
        });
        [grad_q, grad_k, grad_v]
    }
}
