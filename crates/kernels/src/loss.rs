//! The two passes over the logits that cross-entropy needs.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, for_rows};
use crate::simd::{Vector, offsets, vectorized};

#[inline(always)]
pub(crate) fn row_max<V: Vector>(row: &[f32]) -> f32 {
    let mut max = V::splat(f32::NEG_INFINITY);
    for at in offsets(row.len()) {
        max = max.max(V::load_or(&row[at..], f32::NEG_INFINITY));
    }
    max.largest()
}

impl Cpu {
    /// `ln(sum(exp(row)))` for each row of `width` logits.
    pub fn log_sum_exp(self, logits: &[f32], width: usize) -> Vec<f32> {
        let of_row = |row: &[f32]| {
            vectorized!(self, |V| {
                let max = row_max::<V>(row).max(f32::MIN);
                let mut sum = V::zero();
                for at in offsets(row.len()) {
                    sum = sum + (V::load_or(&row[at..], f32::NEG_INFINITY) - V::splat(max)).exp();
                }
                max + sum.sum().ln()
            })
        };
        logits
            .par_chunks(width)
            .with_min_len(TASK_VALUES.div_ceil(width))
            .map(of_row)
            .collect()
    }

    /// Replaces each row of logits by its softmax times the row's `scale`: the gradient of its log-sum-exp.
    pub fn scaled_softmax(self, logits: &mut [f32], log_sum_exp: &[f32], scale: &[f32]) {
        assert_eq!(log_sum_exp.len(), scale.len());
        let width = logits.len() / scale.len();
        for_rows(logits, width, |rows, logits| {
            vectorized!(self, |V| for (index, row) in
                rows.clone().zip(logits.chunks_exact_mut(width))
            {
                let shift = V::splat(log_sum_exp[index]);
                let scale = V::splat(scale[index]);
                for at in offsets(width) {
                    ((V::load(&row[at..]) - shift).exp() * scale).store(&mut row[at..]);
                }
            })
        });
    }
}
