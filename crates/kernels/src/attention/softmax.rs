//! From a strip of scores to attention weights, and back.
//!
//! Each pass goes over all rows of the strip before the next pass begins. A short row is one chain of dependent
//! instructions, and the processor can overlap such chains only when they follow each other closely.

use std::ops::Range;

use super::{Attention, Head, STRIP};
use crate::loss::row_max;
use crate::simd::{LANES, Vector, offsets};

impl Head<'_> {
    /// Scales, caps and biases a strip of scores. `cap_slopes` gets the cap's derivative at each
    /// score, unless it is empty. Returns the factor that the scores still lack.
    #[inline(always)]
    fn adjust_scores<V: Vector>(
        &self,
        scores: &mut [f32],
        cap_slopes: &mut [f32],
        strip: Range<usize>,
        keys: Range<usize>,
    ) -> f32 {
        let Attention {
            scale,
            soft_cap,
            bias,
            sinks,
            ..
        } = self.call;
        if soft_cap.is_none() && bias.is_none() && sinks.is_none() {
            // The softmax then scales as it goes, which saves this pass.
            return scale;
        }

        let one = V::splat(1.0);
        let mut slope_rows = cap_slopes.chunks_exact_mut(self.stride());
        for (query, row) in strip.zip(scores.chunks_exact_mut(self.stride())) {
            let mut slopes = slope_rows.next();
            let bias = bias
                .map(|bias| &bias[self.head * self.bias_len()..][self.bias_range(query, &keys)]);
            for at in offsets(keys.len()) {
                let mut score = V::load(&row[at..]) * V::splat(scale);
                if let Some(cap) = soft_cap {
                    let tanh = (score * V::splat(2.0 / cap)).sigmoid() * V::splat(2.0) - one;
                    score = tanh * V::splat(cap);
                    if let Some(slopes) = &mut slopes {
                        (one - tanh * tanh).store(&mut slopes[at..]);
                    }
                }
                if let Some(bias) = bias {
                    score = score + V::load(&bias[at..]);
                }
                score.store(&mut row[at..]);
            }
        }
        1.0
    }

    /// Turns a strip of scores for `keys` into attention weights, before dropout. Returns the weight
    /// that each query gives to the sink.
    #[inline(always)]
    pub(super) fn softmax<V: Vector>(
        &self,
        scores: &mut [f32],
        cap_slopes: &mut [f32],
        strip: Range<usize>,
        keys: Range<usize>,
    ) -> [f32; STRIP] {
        let scale =
            V::splat(self.adjust_scores::<V>(scores, cap_slopes, strip.clone(), keys.clone()));
        let stride = self.stride();
        let rows = strip.len();

        // Each row's visible columns, widened to start at a vector, and the largest score among them.
        let mut columns = [const { 0..0 }; STRIP];
        let mut maxima = [0.0; STRIP];
        for (index, query) in strip.enumerate() {
            let row = &mut scores[index * stride..][..stride];
            let visible = self.visible(query);
            let first = visible.start - keys.start;
            let widened = first / LANES * LANES..visible.end - keys.start;
            if widened.start < first {
                row[widened.start..first].fill(f32::NEG_INFINITY);
            }
            maxima[index] = row_max::<V>(&row[widened.clone()]);
            columns[index] = widened;
        }

        let mut sink_weights = [0.0; STRIP];
        if let Some(sinks) = self.call.sinks {
            let sink = sinks[self.head];
            for (max, weight) in maxima[..rows].iter_mut().zip(&mut sink_weights) {
                *max = max.max(sink);
                *weight = (sink - *max).exp();
            }
        }

        let mut normalizers = [0.0; STRIP];
        for (index, columns) in columns[..rows].iter().enumerate() {
            let row = &mut scores[index * stride..][columns.start..stride];
            let max = V::splat(maxima[index]);
            let mut sum = V::zero();
            for at in offsets(columns.len()) {
                let score = V::load_or(&row[at..columns.len()], f32::NEG_INFINITY);
                let weight = ((score - max) * scale).exp();
                weight.store(&mut row[at..at + LANES]);
                sum = sum + weight;
            }
            normalizers[index] = 1.0 / (sum.sum() + sink_weights[index]);
        }

        for (index, columns) in columns[..rows].iter().enumerate() {
            let row = &mut scores[index * stride..][..keys.len().next_multiple_of(LANES)];
            let normalizer = V::splat(normalizers[index]);
            for (at, lanes) in offsets(row.len()).zip(row.chunks_exact_mut(LANES)) {
                if columns.contains(&at) {
                    (V::load(lanes) * normalizer).store(lanes);
                } else {
                    V::zero().store(lanes);
                }
            }
            sink_weights[index] *= normalizers[index];
        }
        sink_weights
    }

    /// Turns the gradients of a strip's `weights` into those of its products with the keys, and adds to
    /// `grad_bias` unless that is empty. Returns each query's weighted mean of its weights' gradients.
    #[inline(always)]
    pub(super) fn softmax_backward<V: Vector>(
        &self,
        weights: &[f32],
        cap_slopes: &[f32],
        grads: &mut [f32],
        grad_bias: &mut [f32],
        strip: Range<usize>,
        keys: Range<usize>,
    ) -> [f32; STRIP] {
        let stride = self.stride();
        let span = |row: usize| row * stride..row * stride + keys.len();

        let mut means = [0.0; STRIP];
        for (row, mean) in means[..strip.len()].iter_mut().enumerate() {
            let weights = &weights[span(row)];
            let grads = &grads[span(row)];
            let mut sum = V::zero();
            for at in offsets(keys.len()) {
                sum = V::load(&weights[at..]).mul_add(V::load(&grads[at..]), sum);
            }
            *mean = sum.sum();
        }

        let scale = V::splat(self.call.scale);
        for (row, query) in strip.enumerate() {
            let weights = &weights[span(row)];
            let grads = &mut grads[span(row)];
            let slopes = cap_slopes.get(span(row));
            let mut grad_bias = grad_bias.get_mut(self.bias_range(query, &keys));
            let mean = V::splat(means[row]);
            for at in offsets(keys.len()) {
                let mut grad_score = V::load(&weights[at..]) * (V::load(&grads[at..]) - mean);
                if let Some(grad_bias) = &mut grad_bias {
                    (V::load(&grad_bias[at..]) + grad_score).store(&mut grad_bias[at..]);
                }
                if let Some(slopes) = slopes {
                    grad_score = grad_score * V::load(&slopes[at..]);
                }
                (grad_score * scale).store(&mut grads[at..]);
            }
        }
        means
    }
}
