//! The gated delta rule, a chunk of tokens at a time.
//!
//! Each head of each sequence is a task, which goes through its chunks in order. The backward pass
//! first computes the states again, so nothing but the inputs is kept between the passes.

mod chunk;
mod tile;

use std::ops::Range;

use chunk::{Chunk, Tokens};
use rayon::prelude::*;
use tile::Tile;

use crate::Cpu;
use crate::elementwise::add_row;
use crate::rows::{for_rows, row, spans};
use crate::simd::vectorized;

/// A longer chunk needs more products between its tokens, and a shorter one more passes over the state.
const CHUNK: usize = 48;

/// One call of the delta rule.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// The number of sequences.
    pub batch: usize,
    /// The number of tokens in each.
    pub seq: usize,
    /// The number of value heads, each of which has a state.
    pub heads: usize,
    /// The number of heads of queries and keys, which divides `heads`.
    pub key_heads: usize,
    /// The size of a query or key.
    pub key_dim: usize,
    /// The size of a value.
    pub value_dim: usize,
    /// `[batch, seq, key_heads, key_dim]`.
    pub q: &'a [f32],
    /// `[batch, seq, key_heads, key_dim]`.
    pub k: &'a [f32],
    /// `[batch, seq, heads, value_dim]`.
    pub v: &'a [f32],
    /// `[batch, seq, heads]`.
    pub log_decay: &'a [f32],
    /// `[batch, seq, heads]`.
    pub beta: &'a [f32],
}

/// What [`Cpu::delta_rule`] returns.
#[derive(Debug)]
pub struct DeltaRuleOutput {
    /// `[batch, seq, heads, value_dim]`.
    pub output: Vec<f32>,
    /// The last states, `[batch, heads, key_dim, value_dim]`.
    pub state: Vec<f32>,
}

impl DeltaRule<'_> {
    /// The rows of `x`, which is `[batch, seq, any, width]`, that belong to some `tokens` of a task.
    fn rows_of(&self, x: &[f32], width: usize, task: usize, tokens: &Range<usize>) -> Vec<f32> {
        let own_heads = x.len() / (self.batch * self.seq * width);
        let head = task % self.heads / (self.heads / own_heads);
        let first_token = task / self.heads * self.seq;

        let mut rows = Vec::with_capacity(tokens.len() * width);
        for token in tokens.clone() {
            rows.extend_from_slice(row(x, width, (first_token + token) * own_heads + head));
        }
        rows
    }

    fn chunk(&self, cpu: Cpu, task: usize, tokens: &Range<usize>, state: Tile) -> Chunk {
        let tile = |x, width| Tile::new(cpu, self.rows_of(x, width, task, tokens), width);
        let tokens = Tokens {
            q: tile(self.q, self.key_dim),
            k: tile(self.k, self.key_dim),
            v: tile(self.v, self.value_dim),
            log_decay: self.rows_of(self.log_decay, 1, task, tokens),
            beta: self.rows_of(self.beta, 1, task, tokens),
        };
        Chunk::new(cpu, tokens, state)
    }

    /// `[batch, seq, heads, width]`, from the rows that `chunk_of` gives for a task and a chunk's
    /// number. The tasks that share one of the `heads` are added up.
    fn join<'a>(
        &self,
        cpu: Cpu,
        heads: usize,
        width: usize,
        chunk_of: impl Fn(usize, usize) -> &'a [f32] + Sync,
    ) -> Vec<f32> {
        let group = self.heads / heads;
        let mut joined = vec![0.0; self.batch * self.seq * heads * width];
        for_rows(&mut joined, heads * width, |tokens, rows| {
            vectorized!(cpu, |V| for (token, sums) in
                tokens.clone().zip(rows.chunks_exact_mut(heads * width))
            {
                let position = token % self.seq;
                for head in 0..self.heads {
                    let chunk = chunk_of(token / self.seq * self.heads + head, position / CHUNK);
                    add_row::<V>(
                        &mut sums[head / group * width..][..width],
                        row(chunk, width, position % CHUNK),
                    );
                }
            })
        });
        joined
    }
}

impl Cpu {
    /// The outputs and the last states, from the first `state`, or from zeros.
    pub fn delta_rule(self, call: DeltaRule, state: Option<&[f32]>) -> DeltaRuleOutput {
        let state_len = call.key_dim * call.value_dim;
        let run_task = |task: usize| {
            let mut state = match state {
                Some(states) => {
                    Tile::new(self, row(states, state_len, task).to_vec(), call.value_dim)
                }
                None => Tile::zeros(self, call.key_dim, call.value_dim),
            };
            let mut outputs = Vec::new();
            for tokens in spans(call.seq, CHUNK) {
                let chunk = call.chunk(self, task, &tokens, state);
                outputs.push(chunk.output());
                state = chunk.next_state();
            }
            (outputs, state.values)
        };

        let tasks = (0..call.batch * call.heads).into_par_iter();
        let (outputs, states): (Vec<_>, Vec<_>) = tasks.map(run_task).unzip();
        DeltaRuleOutput {
            output: call.join(self, call.heads, call.value_dim, |task, chunk| {
                &outputs[task][chunk].values
            }),
            state: states.concat(),
        }
    }

    /// The gradients of `q`, `k`, `v`, `log_decay` and `beta`, for a call whose states start as zeros.
    pub fn delta_rule_backward(self, call: DeltaRule, grad_output: &[f32]) -> [Vec<f32>; 5] {
        let zero_state = || Tile::zeros(self, call.key_dim, call.value_dim);
        let run_task = |task: usize| {
            let mut chunks: Vec<(Range<usize>, Chunk)> = Vec::new();
            for tokens in spans(call.seq, CHUNK) {
                let state = chunks
                    .last()
                    .map_or_else(zero_state, |(_, before)| before.next_state());
                let chunk = call.chunk(self, task, &tokens, state);
                chunks.push((tokens, chunk));
            }

            let mut grads = Vec::new();
            let mut grad_state = zero_state();
            for (tokens, chunk) in chunks.into_iter().rev() {
                let rows = call.rows_of(grad_output, call.value_dim, task, &tokens);
                let grad_tokens;
                (grad_tokens, grad_state) =
                    chunk.backward(Tile::new(self, rows, call.value_dim), grad_state);
                grads.push(grad_tokens);
            }
            grads.reverse();
            grads
        };

        let tasks = (0..call.batch * call.heads).into_par_iter();
        let grads: Vec<Vec<Tokens>> = tasks.map(run_task).collect();
        [
            call.join(self, call.key_heads, call.key_dim, |task, chunk| {
                &grads[task][chunk].q.values
            }),
            call.join(self, call.key_heads, call.key_dim, |task, chunk| {
                &grads[task][chunk].k.values
            }),
            call.join(self, call.heads, call.value_dim, |task, chunk| {
                &grads[task][chunk].v.values
            }),
            call.join(self, call.heads, 1, |task, chunk| {
                &grads[task][chunk].log_decay
            }),
            call.join(self, call.heads, 1, |task, chunk| &grads[task][chunk].beta),
        ]
    }
}
