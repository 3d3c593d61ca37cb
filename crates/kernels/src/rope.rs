//! Rotary positions.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{Unwritten, new_rows, row};
use crate::simd::{Vector, offsets, vectorized};

/// Which values of a head are rotated, and how they are paired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeLayout {
    /// Values per head.
    pub head_dim: usize,
    /// The first value that is rotated.
    pub start: usize,
    /// The number of pairs, which take up the next `2 * pairs` values.
    pub pairs: usize,
    /// Whether a pair is two neighbours. Otherwise its values lie `pairs` apart, as in Llama.
    pub is_interleaved: bool,
}

impl RopeLayout {
    /// The values of a head that are rotated.
    pub fn rotated(self) -> Range<usize> {
        self.start..self.start + 2 * self.pairs
    }
}

impl Cpu {
    /// Rotates each head of each token of `x`; `backward` turns the other way.
    ///
    /// `angles` has a row for each token: the cosine of each pair, and then the sines.
    pub fn rope(self, x: &[f32], angles: &[f32], layout: RopeLayout, backward: bool) -> Vec<f32> {
        let RopeLayout {
            head_dim, pairs, ..
        } = layout;
        let token_count = angles.len() / (2 * pairs);
        let width = x.len() / token_count;
        assert!(
            layout.rotated().end <= head_dim
                && width.is_multiple_of(head_dim)
                && x.len() == width * token_count
        );

        let direction = if backward { -1.0 } else { 1.0 };
        let task = |tokens: Range<usize>, out: &mut [Unwritten]| {
            vectorized!(self, |V| for (token, out) in
                tokens.clone().zip(out.chunks_exact_mut(width))
            {
                let angles = row(angles, 2 * pairs, token);
                for (head, out) in row(x, width, token)
                    .chunks_exact(head_dim)
                    .zip(out.chunks_exact_mut(head_dim))
                {
                    if 2 * pairs < head_dim {
                        out.write_copy_of_slice(head);
                    }
                    let rotated = &head[layout.rotated()];
                    let out = &mut out[layout.rotated()];
                    if layout.is_interleaved {
                        rotate_neighbours(rotated, angles, direction, out);
                    } else {
                        rotate_halves::<V>(rotated, angles, direction, out);
                    }
                }
            })
        };
        // SAFETY: heads tile each row, and each value of a head is rotated or copied.
        unsafe { new_rows(x.len(), width, task).0 }
    }
}

#[inline(always)]
fn rotate_halves<V: Vector>(x: &[f32], angles: &[f32], direction: f32, out: &mut [Unwritten]) {
    let pairs = x.len() / 2;
    let (cos, sin) = angles.split_at(pairs);
    let (first, second) = x.split_at(pairs);
    let (out_first, out_second) = out.split_at_mut(pairs);
    for at in offsets(pairs) {
        let a = V::load(&first[at..]);
        let b = V::load(&second[at..]);
        let cos = V::load(&cos[at..]);
        let sin = V::load(&sin[at..]) * V::splat(direction);
        (a * cos - b * sin).store(&mut out_first[at..]);
        (b * cos + a * sin).store(&mut out_second[at..]);
    }
}

#[inline(always)]
fn rotate_neighbours(x: &[f32], angles: &[f32], direction: f32, out: &mut [Unwritten]) {
    let (cos, sin) = angles.split_at(x.len() / 2);
    let pairs = x.as_chunks().0.iter().zip(out.as_chunks_mut().0);
    for ((&[a, b], out), (&cos, &sin)) in pairs.zip(cos.iter().zip(sin)) {
        let sin = sin * direction;
        *out = [a * cos - b * sin, b * cos + a * sin].map(Unwritten::new);
    }
}
