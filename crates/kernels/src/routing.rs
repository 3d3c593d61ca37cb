//! What an expert layer needs besides its products: choosing experts, and moving rows to them and back.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, for_rows, new_rows, row};
use crate::simd::{Vector, offsets, vectorized};

/// Which rows of a matrix make up each row of a result.
#[derive(Clone, Copy)]
pub struct RowSources<'a> {
    /// `[result rows, per_row]`. A negative number stands for a row of zeros.
    pub rows: &'a [i64],
    /// The number of sources of each result row.
    pub per_row: usize,
    /// The length of a row.
    pub width: usize,
}

impl Cpu {
    /// The columns of the `k` largest of each row of `width` scores, the largest first. Of equal
    /// scores the earlier column wins.
    pub fn top_k(self, scores: &[f32], width: usize, k: usize) -> Vec<i32> {
        assert!(k <= width);
        let mut chosen = vec![0; scores.len() / width * k];
        let tasks = chosen.par_chunks_mut(k).zip(scores.par_chunks(width));
        tasks
            .with_min_len(TASK_VALUES / width)
            .for_each(|(best, scores)| {
                // An insertion sort that keeps only the first `k` places.
                for (column, &score) in scores.iter().enumerate() {
                    let mut place = column.min(k);
                    while place > 0 && score > scores[best[place - 1] as usize] {
                        place -= 1;
                    }
                    if place < k {
                        best.copy_within(place..k - 1, place + 1);
                        best[place] = column as i32;
                    }
                }
            });
        chosen
    }

    /// For each result row, the sum of its sources among the rows of `x`, each times its weight.
    pub fn gather_rows(self, x: &[f32], sources: RowSources, weights: Option<&[f32]>) -> Vec<f32> {
        let RowSources {
            rows,
            per_row,
            width,
        } = sources;
        let task = |result_rows: std::ops::Range<usize>, out: &mut [_]| {
            let mut terms = Vec::with_capacity(per_row);
            for (result_row, out) in result_rows.zip(out.chunks_exact_mut(width)) {
                terms.clear();
                for slot in result_row * per_row..(result_row + 1) * per_row {
                    if let Ok(source) = usize::try_from(rows[slot]) {
                        let weight = weights.map_or(1.0, |weights| weights[slot]);
                        terms.push((weight, row(x, width, source)));
                    }
                }
                vectorized!(self, |V| for at in offsets(width) {
                    let mut sum = V::zero();
                    for &(weight, source) in &terms {
                        sum = V::load(&source[at..]).mul_add(V::splat(weight), sum);
                    }
                    sum.store(&mut out[at..]);
                });
            }
        };
        // SAFETY: the loops store to every offset of every row.
        unsafe { new_rows(rows.len() / per_row * width, width, task).0 }
    }

    /// The dot product of each row of `a` with each of its sources among the rows of `x`.
    pub fn dot_rows(self, a: &[f32], x: &[f32], sources: RowSources) -> Vec<f32> {
        let RowSources {
            rows,
            per_row,
            width,
        } = sources;
        let mut dots = vec![0.0; rows.len()];
        for_rows(&mut dots, 1, |slots, dots| {
            for (slot, dot) in slots.zip(dots) {
                let Ok(source) = usize::try_from(rows[slot]) else {
                    continue;
                };
                let left = row(a, width, slot / per_row);
                let right = row(x, width, source);
                *dot = vectorized!(self, |V| {
                    let mut sum = V::zero();
                    for at in offsets(width) {
                        sum = V::load(&left[at..]).mul_add(V::load(&right[at..]), sum);
                    }
                    sum.sum()
                });
            }
        });
        dots
    }
}
