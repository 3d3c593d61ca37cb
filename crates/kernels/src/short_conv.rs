//! A causal convolution along the sequence, with a few taps and each channel on its own.

use std::ops::Range;

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, Unwritten, new_rows, row, spans};
use crate::simd::{Vector, offsets, vectorized};

/// One call of the convolution. Its input is `[batch, history + seq, channels]`, and its output
/// `[batch, seq, channels]`.
#[derive(Clone, Copy, Debug)]
pub struct ShortConv<'a> {
    /// The number of tokens in each sequence that get an output.
    pub seq: usize,
    /// The number of input tokens before those.
    pub history: usize,
    /// The number of values of each token.
    pub channels: usize,
    /// `[channels, taps]`. The last tap multiplies a token itself.
    pub weight: &'a [f32],
    /// `[batch, seq]`: how many tokens of its own document come before each token.
    pub positions: &'a [u32],
}

/// What [`Cpu::short_conv_backward`] returns.
#[derive(Debug)]
pub struct ShortConvGradients {
    /// The gradient of the input, with its history.
    pub input: Vec<f32>,
    /// The gradient of the weight.
    pub weight: Vec<f32>,
}

impl ShortConv<'_> {
    fn taps(&self) -> usize {
        self.weight.len() / self.channels
    }

    /// The weight as `[distance, channels]`, where a distance of 0 is a token itself.
    fn weight_by_distance(&self) -> Vec<f32> {
        let taps = self.taps();
        let of_distance = |distance| self.weight.iter().skip(taps - 1 - distance).step_by(taps);
        (0..taps).flat_map(of_distance).copied().collect()
    }

    /// The distances to the inputs of the output row `token`.
    fn distances(&self, token: usize) -> Range<usize> {
        0..self.taps().min(self.positions[token] as usize + 1)
    }

    /// The input row of the output row `token`.
    fn input_row(&self, token: usize) -> usize {
        token + (token / self.seq + 1) * self.history
    }
}

/// Stores the sum of the elementwise products of `pairs`.
#[inline(always)]
fn sum_products<V: Vector>(pairs: &[(&[f32], &[f32])], out: &mut [Unwritten]) {
    for at in offsets(out.len()) {
        let mut sum = V::zero();
        for (a, b) in pairs {
            sum = V::load(&a[at..]).mul_add(V::load(&b[at..]), sum);
        }
        sum.store(&mut out[at..]);
    }
}

impl Cpu {
    /// The convolution of `x`.
    pub fn short_conv(self, conv: ShortConv, x: &[f32]) -> Vec<f32> {
        let channels = conv.channels;
        let weight = conv.weight_by_distance();
        let task = |tokens: Range<usize>, out: &mut [Unwritten]| {
            let mut pairs = Vec::new();
            for (token, out) in tokens.zip(out.chunks_exact_mut(channels)) {
                pairs.clear();
                for distance in conv.distances(token) {
                    let input = row(x, channels, conv.input_row(token) - distance);
                    pairs.push((row(&weight, channels, distance), input));
                }
                vectorized!(self, |V| sum_products::<V>(&pairs, out));
            }
        };
        // SAFETY: `sum_products` stores to every offset of every row.
        unsafe { new_rows(conv.positions.len() * channels, channels, task).0 }
    }

    /// The gradients of [`Cpu::short_conv`].
    pub fn short_conv_backward(
        self,
        conv: ShortConv,
        x: &[f32],
        grad: &[f32],
    ) -> ShortConvGradients {
        ShortConvGradients {
            input: self.short_conv_input_gradient(conv, x.len(), grad),
            weight: self.short_conv_weight_gradient(conv, x, grad),
        }
    }

    /// Each input collects from the outputs that read it.
    fn short_conv_input_gradient(self, conv: ShortConv, len: usize, grad: &[f32]) -> Vec<f32> {
        let channels = conv.channels;
        let input_len = conv.history + conv.seq;
        let weight = conv.weight_by_distance();
        let task = |inputs: Range<usize>, out: &mut [Unwritten]| {
            let mut pairs = Vec::new();
            for (input, out) in inputs.zip(out.chunks_exact_mut(channels)) {
                let sequence = input / input_len;
                let index = input % input_len;
                pairs.clear();
                for reader in index.max(conv.history)..input_len.min(index + conv.taps()) {
                    let token = sequence * conv.seq + reader - conv.history;
                    let distance = reader - index;
                    if conv.distances(token).contains(&distance) {
                        pairs.push((row(&weight, channels, distance), row(grad, channels, token)));
                    }
                }
                vectorized!(self, |V| sum_products::<V>(&pairs, out));
            }
        };
        // SAFETY: `sum_products` stores to every offset of every row.
        unsafe { new_rows(len, channels, task).0 }
    }

    fn short_conv_weight_gradient(self, conv: ShortConv, x: &[f32], grad: &[f32]) -> Vec<f32> {
        let channels = conv.channels;
        let taps = conv.taps();
        let sum_over = |tokens: Range<usize>| {
            let mut sums = vec![0.0; taps * channels]; // [distance, channels]
            vectorized!(self, |V| for token in tokens.clone() {
                let grad = row(grad, channels, token);
                for (distance, sum) in conv.distances(token).zip(sums.chunks_exact_mut(channels)) {
                    let input = row(x, channels, conv.input_row(token) - distance);
                    for at in offsets(channels) {
                        let product = V::load(&grad[at..])
                            .mul_add(V::load(&input[at..]), V::load(&sum[at..]));
                        product.store(&mut sum[at..]);
                    }
                }
            });
            sums
        };

        let tasks: Vec<_> = spans(conv.positions.len(), (TASK_VALUES / channels).max(64)).collect();
        let partial_sums: Vec<_> = tasks.into_par_iter().map(sum_over).collect();
        let by_distance =
            self.sum_in_order(partial_sums.iter().map(Vec::as_slice), taps * channels);

        let of_channel = |channel| by_distance.iter().skip(channel).step_by(channels).rev();
        (0..channels).flat_map(of_channel).copied().collect()
    }
}
