//! Rotary positions, pairing element `i` of a head with element `i + half`, as transformers does.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{Unwritten, new_rows, row};
use crate::simd::{Vector, offsets, vectorized};

impl Cpu {
    /// Rotates each head of each token of `x`; `backward` turns the other way.
    ///
    /// `angles` has a row of `head_dim` values for each token: the cosines, and then the sines.
    pub fn rope(self, x: &[f32], angles: &[f32], head_dim: usize, backward: bool) -> Vec<f32> {
        let token_count = angles.len() / head_dim;
        let width = x.len() / token_count;
        let half = head_dim / 2;
        assert!(
            head_dim == 2 * half
                && width.is_multiple_of(head_dim)
                && x.len() == width * token_count
        );
        let direction = if backward { -1.0 } else { 1.0 };
        let task = |tokens: Range<usize>, out: &mut [Unwritten]| {
            vectorized!(self, |V| for (token, out) in
                tokens.clone().zip(out.chunks_exact_mut(width))
            {
                let (cos, sin) = row(angles, head_dim, token).split_at(half);
                for (head, out) in row(x, width, token)
                    .chunks_exact(head_dim)
                    .zip(out.chunks_exact_mut(head_dim))
                {
                    let (first, second) = head.split_at(half);
                    let (out_first, out_second) = out.split_at_mut(half);
                    for at in offsets(half) {
                        let a = V::load(&first[at..]);
                        let b = V::load(&second[at..]);
                        let cos = V::load(&cos[at..]);
                        let sin = V::load(&sin[at..]) * V::splat(direction);
                        (a * cos - b * sin).store(&mut out_first[at..]);
                        (b * cos + a * sin).store(&mut out_second[at..]);
                    }
                }
            })
        };
        // SAFETY: heads tile each row, and the task stores to both halves of every head.
        unsafe { new_rows(x.len(), width, task).0 }
    }
}
