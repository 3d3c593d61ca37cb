//! RMS norm and layer norm, which differ only in whether the mean is removed.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{TASK_VALUES, Unwritten, for_fixed_rows, new_rows, row, written_by};
use crate::simd::{Vector, offsets, vectorized};

/// A norm over rows as long as its weight.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// The gain of each column.
    pub weight: &'a [f32],
    /// Added to the variance.
    pub eps: f32,
    /// Whether the row's mean is removed first, as in layer norm.
    pub centered: bool,
}

/// What [`Cpu::norm_backward`] returns.
#[derive(Debug)]
pub struct NormGradients {
    /// The gradient of the rows.
    pub input: Vec<f32>,
    /// The gradient of the weight.
    pub weight: Vec<f32>,
}

impl Norm<'_> {
    /// The row's mean (zero for RMS norm) and reciprocal deviation. Cheaper to compute twice than to store.
    #[inline(always)]
    fn statistics<V: Vector>(&self, x: &[f32]) -> (f32, f32) {
        let mut sum = V::zero();
        if self.centered {
            for at in offsets(x.len()) {
                sum = sum + V::load(&x[at..]);
            }
        }
        let mean = sum.sum() / x.len() as f32;
        let mut squares = V::zero();
        for at in offsets(x.len()) {
            let deviation = V::load_or(&x[at..], mean) - V::splat(mean);
            squares = deviation.mul_add(deviation, squares);
        }
        (
            mean,
            1.0 / (squares.sum() / x.len() as f32 + self.eps).sqrt(),
        )
    }

    /// With `y` the normalized row and `g = grad · weight`, the gradient of the row is
    /// `scale · (g − mean(g) − y · mean(g · y))`. RMS norm has no `mean(g)`.
    #[inline(always)]
    fn backward_row<V: Vector>(
        &self,
        x: &[f32],
        grad: &[f32],
        grad_residual: Option<&[f32]>,
        grad_x: &mut [Unwritten],
        grad_weight: &mut [f32],
    ) {
        let (mean, scale) = self.statistics::<V>(x);
        let mean = V::splat(mean);
        let scale = V::splat(scale);
        let mut along_ones = V::zero();
        let mut along_x = V::zero();
        for at in offsets(x.len()) {
            let normed = (V::load(&x[at..]) - mean) * scale;
            let dy = V::load(&grad[at..]);
            dy.mul_add(normed, V::load(&grad_weight[at..]))
                .store(&mut grad_weight[at..]);
            let weighted = dy * V::load(&self.weight[at..]);
            along_ones = along_ones + weighted;
            along_x = weighted.mul_add(normed, along_x);
        }
        let along_ones = V::splat(if self.centered {
            along_ones.sum() / x.len() as f32
        } else {
            0.0
        });
        let along_x = V::splat(along_x.sum() / x.len() as f32);
        for at in offsets(x.len()) {
            let normed = (V::load(&x[at..]) - mean) * scale;
            let weighted = V::load(&grad[at..]) * V::load(&self.weight[at..]);
            let mut sum = (weighted - normed.mul_add(along_x, along_ones)) * scale;
            if let Some(grad_residual) = grad_residual {
                sum = sum + V::load(&grad_residual[at..]);
            }
            sum.store(&mut grad_x[at..]);
        }
    }
}

impl Cpu {
    /// Normalizes each row of `x` and applies the weight.
    pub fn norm(self, norm: Norm, x: &[f32]) -> Vec<f32> {
        let width = norm.weight.len();
        let task = |rows: Range<usize>, out: &mut [Unwritten]| {
            vectorized!(
                self,
                |V| for (index, out) in rows.clone().zip(out.chunks_exact_mut(width)) {
                    let x = row(x, width, index);
                    let (mean, scale) = norm.statistics::<V>(x);
                    for at in offsets(width) {
                        let normed = (V::load(&x[at..]) - V::splat(mean)) * V::splat(scale);
                        (normed * V::load(&norm.weight[at..])).store(&mut out[at..]);
                    }
                }
            )
        };
        // SAFETY: the task stores to every offset of every row.
        unsafe { new_rows(x.len(), width, task).0 }
    }

    /// The gradients of [`Cpu::norm`]. `grad_residual` is a gradient that `x` has from another use, and is added.
    pub fn norm_backward(
        self,
        norm: Norm,
        x: &[f32],
        grad: &[f32],
        grad_residual: Option<&[f32]>,
    ) -> NormGradients {
        assert_eq!(x.len(), grad.len());
        let width = norm.weight.len();
        let task = |rows: Range<usize>, out: &mut [Unwritten]| {
            let mut grad_weight = vec![0.0; width];
            vectorized!(
                self,
                |V| for (index, out) in rows.clone().zip(out.chunks_exact_mut(width)) {
                    norm.backward_row::<V>(
                        row(x, width, index),
                        row(grad, width, index),
                        grad_residual.map(|grad| row(grad, width, index)),
                        out,
                        &mut grad_weight,
                    );
                }
            );
            grad_weight
        };
        let rows_per_sum = (TASK_VALUES / width).max(1);
        let write = |out: &mut _| for_fixed_rows(out, width, rows_per_sum, task);
        // SAFETY: the tasks cover the rows, and `backward_row` stores to every offset of its row.
        let (input, partial_sums) = unsafe { written_by(x.len(), write) };
        NormGradients {
            input,
            weight: self.sum_in_order(partial_sums.iter().map(Vec::as_slice), width),
        }
    }
}
