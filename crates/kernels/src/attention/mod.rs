//! Attention with grouped KV heads, a strip of queries at a time.
//!
//! Only one strip of scores exists per thread, and the backward pass recomputes it, so memory is linear in the
//! sequence length. Tensors are `[batch, token, head, head_dim]`, as a linear layer leaves them.

mod one_query;
mod softmax;

use std::ops::Range;

use rayon::prelude::*;

use crate::elementwise::add_row;
use crate::matmul::{Form, Packed, Target};
use crate::rows::{Unwritten, new_rows, row, spans, written_by};
use crate::simd::{LANES, Vector, offsets, vectorized};
use crate::{Cpu, DropoutMask, Key, Matrix};

/// The queries whose scores exist at one time.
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
    /// The tokens that each sequence has room for in the slices of keys and of values. In a KV cache this exceeds `keys`.
    pub key_capacity: usize,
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
    /// The last key that each query may see, `[batch, queries]`; by default its own token's.
    pub last_key: Option<&'a [u32]>,
    /// A bound on the scaled scores, which become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Added to the scores after the cap, `[heads, queries + keys - 1]`. A query's score for a key
    /// takes the entry `key + queries - 1 - query`.
    pub bias: Option<&'a [f32]>,
    /// For each head, a further score in every softmax, which has no value.
    pub sinks: Option<&'a [f32]>,
    /// Dropout on the attention weights.
    pub dropout: Option<AttentionDropout<'a>>,
    /// Whether products may round their operands to bf16. They do where the processor has an instruction for that.
    pub is_bf16: bool,
}

/// Dropout on attention weights: a row for each query of each head, and a column for each key.
#[derive(Clone, Copy, Debug)]
pub struct AttentionDropout<'a> {
    /// The rate.
    pub mask: DropoutMask,
    /// The key of each row, `[batch, heads, queries]`.
    pub keys: &'a [Key],
}

/// The gradients of an attention call.
pub struct AttentionGradients {
    /// Of the queries, keys and values.
    pub qkv: [Vec<f32>; 3],
    /// Of the bias; empty if there is none.
    pub bias: Vec<f32>,
    /// Of the sinks; zeros if there are none.
    pub sinks: Vec<f32>,
}

/// One head's contributions to the gradients that it shares with other heads or sequences.
struct HeadGradients {
    /// Of the keys and of the values, each `[keys, head_dim]`.
    kv: [Vec<f32>; 2],
    bias: Vec<f32>,
    sink: f32,
}

/// One query head of one sequence.
struct Head<'a> {
    call: Attention<'a>,
    sequence: usize,
    head: usize,
}

impl Head<'_> {
    /// This head's `[queries, head_dim]` of a tensor shaped like the queries.
    fn query_matrix<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        let Attention {
            queries,
            heads,
            head_dim,
            ..
        } = self.call;
        let start = (self.sequence * queries * heads + self.head) * head_dim;
        Matrix::strided(&values[start..], queries, head_dim, heads * head_dim)
    }

    /// The `[keys, head_dim]` that this head reads of a tensor shaped like the keys.
    fn key_matrix<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        let Attention {
            keys,
            key_capacity,
            heads,
            kv_heads,
            head_dim,
            ..
        } = self.call;
        let kv_head = self.head / (heads / kv_heads);
        let start = (self.sequence * key_capacity * kv_heads + kv_head) * head_dim;
        Matrix::strided(&values[start..], keys, head_dim, kv_heads * head_dim)
    }

    /// The keys that `query` sees.
    fn visible(&self, query: usize) -> Range<usize> {
        let at = self.sequence * self.call.queries + query;
        let own_key = self.call.keys - self.call.queries + query;
        let first = self.call.first_key.map_or(0, |first| first[at] as usize);
        let last = self.call.last_key.map_or(own_key, |last| last[at] as usize);
        first..last + 1
    }

    /// The number of entries in one head's bias.
    fn bias_len(&self) -> usize {
        self.call.queries + self.call.keys - 1
    }

    /// Where the scores of `query` for `keys` lie within one head's bias.
    fn bias_range(&self, query: usize, keys: &Range<usize>) -> Range<usize> {
        let shift = self.call.queries - 1 - query;
        keys.start + shift..keys.end + shift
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

    /// Room for one strip of scores.
    fn strip_buffer(&self) -> Vec<f32> {
        vec![0.0; STRIP.min(self.call.queries) * self.stride()]
    }

    fn forward(&self, cpu: Cpu, [q, k, v]: [&[f32]; 3], mut out: Target) {
        let dims = || 0..self.call.head_dim;
        let stride = self.stride();
        let form = self.call.form(cpu);
        let q = self.query_matrix(q);
        let mut k_transposed = Packed::of(cpu, form, self.key_matrix(k).transposed());
        let mut v = Packed::of(cpu, form, self.key_matrix(v));

        let mut probs = self.strip_buffer();
        for strip in spans(self.call.queries, STRIP) {
            let keys = self.visible_to_strip(strip.clone(), v.panel_width());

            // P = softmax(Q · Kᵀ), `[strip, keys]`.
            let scores = Target::new(&mut probs, strip.len(), keys.len(), stride);
            k_transposed.multiply(
                q.block(strip.clone(), dims()),
                dims(),
                keys.clone(),
                scores,
                false,
            );
            vectorized!(cpu, |V| self.softmax::<V>(
                &mut probs,
                &mut [],
                strip.clone(),
                keys.clone()
            ));
            self.drop_out(cpu, &mut probs, strip.clone(), keys.clone());

            // O = P · V.
            let probs = Matrix::strided(&probs, strip.len(), keys.len(), stride);
            v.multiply(probs, keys, dims(), out.block(strip, dims()), false);
        }
    }

    /// Writes the gradient of the queries. Returns this head's contributions to all others.
    fn backward(
        &self,
        cpu: Cpu,
        [q, k, v]: [&[f32]; 3],
        grad_out: &[f32],
        mut grad_q: Target,
    ) -> HeadGradients {
        let head_dim = self.call.head_dim;
        let dims = || 0..head_dim;
        let stride = self.stride();
        let form = self.call.form(cpu);
        let q = self.query_matrix(q);
        let grad_out = self.query_matrix(grad_out);
        let mut k_transposed = Packed::of(cpu, form, self.key_matrix(k).transposed());
        let mut v_transposed = Packed::of(cpu, form, self.key_matrix(v).transposed());
        let mut k = Packed::of(cpu, form, self.key_matrix(k));

        let mut probs = self.strip_buffer();
        let mut grad_scores = self.strip_buffer();
        let mut grad_k = vec![0.0; self.call.keys * head_dim];
        let mut grad_v = vec![0.0; self.call.keys * head_dim];
        let mut cap_slopes = self
            .call
            .soft_cap
            .map(|_| self.strip_buffer())
            .unwrap_or_default();
        let mut grad_bias = self
            .call
            .bias
            .map(|_| vec![0.0; self.bias_len()])
            .unwrap_or_default();
        let mut grad_sink = 0.0;
        let mut packed_strip = Packed::new(cpu, form);
        for strip in spans(self.call.queries, STRIP) {
            let rows = strip.len();
            let keys = self.visible_to_strip(strip.clone(), k.panel_width());
            let q = q.block(strip.clone(), dims());
            let grad_out = grad_out.block(strip.clone(), dims());

            // P = softmax(Q · Kᵀ) again, `[strip, keys]`.
            let scores = Target::new(&mut probs, rows, keys.len(), stride);
            k_transposed.multiply(q, dims(), keys.clone(), scores, false);
            let sink_probs = vectorized!(cpu, |V| self.softmax::<V>(
                &mut probs,
                &mut cap_slopes,
                strip.clone(),
                keys.clone()
            ));

            // dP = dO · Vᵀ, which goes back through dropout and the softmax to dS.
            let grad_probs = Target::new(&mut grad_scores, rows, keys.len(), stride);
            v_transposed.multiply(grad_out, dims(), keys.clone(), grad_probs, false);
            self.drop_out(cpu, &mut grad_scores, strip.clone(), keys.clone());
            let means = vectorized!(cpu, |V| self.softmax_backward::<V>(
                &probs,
                &cap_slopes,
                &mut grad_scores,
                &mut grad_bias,
                strip.clone(),
                keys.clone()
            ));
            // The sink is a key whose value is zero.
            for (sink_prob, mean) in sink_probs.iter().zip(&means[..rows]) {
                grad_sink -= sink_prob * mean;
            }
            self.drop_out(cpu, &mut probs, strip.clone(), keys.clone());
            let probs = Matrix::strided(&probs, rows, keys.len(), stride);
            let grad_scores = Matrix::strided(&grad_scores, rows, keys.len(), stride);

            // dQ = dS · K.
            k.multiply(
                grad_scores,
                keys.clone(),
                dims(),
                grad_q.block(strip, dims()),
                false,
            );

            // dK += dSᵀ · Q, and dV += Pᵀ · dO.
            let mut add_transposed_product = |left: Matrix, right: Matrix, sum: &mut [f32]| {
                packed_strip.fill(right);
                let sum = Target::new(
                    &mut sum[keys.start * head_dim..],
                    keys.len(),
                    head_dim,
                    head_dim,
                );
                packed_strip.multiply(left.transposed(), 0..rows, dims(), sum, true);
            };
            add_transposed_product(grad_scores, q, &mut grad_k);
            add_transposed_product(probs, grad_out, &mut grad_v);
        }
        HeadGradients {
            kv: [grad_k, grad_v],
            bias: grad_bias,
            sink: grad_sink,
        }
    }
}

impl Attention<'_> {
    /// Without an instruction for bf16, rounding would cost time and accuracy, and gain nothing. This crate's tests emulate
    /// the instruction.
    fn form(self, cpu: Cpu) -> Form {
        if self.is_bf16 && (cpu.has_bf16() || cfg!(test)) {
            Form::Paired
        } else {
            Form::Exact
        }
    }

    /// Runs `task` for every head, with that head's part of a new tensor shaped like the queries.
    ///
    /// # Safety
    /// `task` must overwrite its whole target.
    unsafe fn for_heads<R: Send>(
        self,
        [q, k, v]: [&[f32]; 3],
        task: impl Fn(Head, Target) -> R + Sync,
    ) -> (Vec<f32>, Vec<R>) {
        let tokens = self.batch * self.queries;
        let width = self.heads * self.head_dim;
        assert!(self.queries <= self.keys && self.heads.is_multiple_of(self.kv_heads));
        assert!(q.len() == tokens * width && k.len() == v.len());
        let key_rows = (self.batch - 1) * self.key_capacity + self.keys;
        assert_eq!(k.len(), key_rows * self.kv_heads * self.head_dim);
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
        let forward = |head: Head, out: Target| match call.queries {
            1 => head.forward_one_query(self, qkv, out),
            _ => head.forward(self, qkv, out),
        };
        // SAFETY: both ways write every value of the head's target.
        unsafe { call.for_heads(qkv, forward).0 }
    }

    /// The gradients of [`Cpu::attention`], given that of its result.
    pub fn attention_backward(
        self,
        call: Attention,
        qkv: [&[f32]; 3],
        grad: &[f32],
    ) -> AttentionGradients {
        // SAFETY: the strips of `backward` cover its target.
        let (grad_q, shares) =
            unsafe { call.for_heads(qkv, |head, out| head.backward(self, qkv, grad, out)) };
        let [grad_k, grad_v] = [0, 1].map(|which| {
            let of_heads: Vec<&[f32]> = shares.iter().map(|share| &*share.kv[which]).collect();
            self.sum_over_groups(call, &of_heads)
        });

        // Each head's bias and sink add up over the sequences, in their order.
        let bias_len = shares[0].bias.len();
        let mut bias = vec![0.0; call.heads * bias_len];
        let mut sinks = vec![0.0; call.heads];
        for (head, share) in (0..call.heads).cycle().zip(&shares) {
            vectorized!(self, |V| add_row::<V>(
                &mut bias[head * bias_len..][..bias_len],
                &share.bias
            ));
            sinks[head] += share.sink;
        }
        AttentionGradients {
            qkv: [grad_q, grad_k, grad_v],
            bias,
            sinks,
        }
    }

    /// Adds the `[keys, head_dim]` of the query heads that share a KV head, in their order, into a tensor shaped like
    /// the keys.
    fn sum_over_groups(self, call: Attention, of_heads: &[&[f32]]) -> Vec<f32> {
        let Attention { keys, head_dim, .. } = call;
        let group = call.heads / call.kv_heads;
        let width = call.kv_heads * head_dim;
        let task = |tokens: Range<usize>, out: &mut [Unwritten]| {
            vectorized!(self, |V| for (token, out) in
                tokens.clone().zip(out.chunks_exact_mut(width))
            {
                let of_sequence = &of_heads[token / keys * call.heads..][..call.heads];
                let key = token % keys;
                for (out, of_group) in out.chunks_mut(head_dim).zip(of_sequence.chunks(group)) {
                    for at in offsets(head_dim) {
                        let mut sum = V::zero();
                        for of_head in of_group {
                            sum = sum + V::load(&row(of_head, head_dim, key)[at..]);
                        }
                        sum.store(&mut out[at..]);
                    }
                }
            })
        };
        // SAFETY: the KV heads tile each row, and the loop stores to every offset of each.
        unsafe { new_rows(call.batch * keys * width, width, task).0 }
    }
}
