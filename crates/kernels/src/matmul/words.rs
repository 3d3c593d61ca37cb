//! Reads a stored matrix as the 32-bit words that a tile multiplies.
//!
//! A *line* is a run of values that is contiguous in memory: a row, or in a transposed matrix a column.

use std::marker::PhantomData;
use std::ops::Range;

use super::view::Matrix;
use crate::rows::Unwritten;
use crate::simd::{LANES, Vector, offsets, prefetch};

/// A type in which an operand is stored: `f32`, or `u16` for the bits of a bf16.
pub(crate) trait Element: Copy {
    const IS_BF16: bool;
    fn widen<V: Vector>(values: &[Self; LANES]) -> V;
    /// The first 16 values, with zeros past the slice's end.
    fn load<V: Vector>(values: &[Self]) -> V;
    fn as_floats(values: &[Self]) -> Option<&[f32]>;
}

impl Element for f32 {
    const IS_BF16: bool = false;

    #[inline(always)]
    fn widen<V: Vector>(values: &[f32; LANES]) -> V {
        V::from_array(*values)
    }

    #[inline(always)]
    fn load<V: Vector>(values: &[f32]) -> V {
        V::load(values)
    }

    #[inline(always)]
    fn as_floats(values: &[f32]) -> Option<&[f32]> {
        Some(values)
    }
}

impl Element for u16 {
    const IS_BF16: bool = true;

    #[inline(always)]
    fn widen<V: Vector>(values: &[u16; LANES]) -> V {
        V::from_bf16(*values)
    }

    #[inline(always)]
    fn load<V: Vector>(values: &[u16]) -> V {
        let mut padded = [0; LANES];
        match values.first_chunk() {
            Some(whole) => padded = *whole,
            None => padded[..values.len()].copy_from_slice(values),
        }
        Self::widen(&padded)
    }

    #[inline(always)]
    fn as_floats(_: &[u16]) -> Option<&[f32]> {
        None
    }
}

/// A matrix of which each word takes `VALUES` neighbouring values from each of `LINES` neighbouring lines. At most one of
/// the two constants is 2. Methods count in words, and in lines of words.
pub(super) struct Words<'a, T, V, F, const LINES: usize, const VALUES: usize> {
    values: &'a [T],
    lines: usize,
    line_len: usize,
    line_stride: usize,
    /// Makes a vector of words from the first and the last vector of their values.
    encode: F,
    vector: PhantomData<V>,
}

impl<'a, T: Element, V: Vector, F: Fn(V, V) -> V, const LINES: usize, const VALUES: usize>
    Words<'a, T, V, F, LINES, VALUES>
{
    #[inline(always)]
    pub(super) fn new(matrix: Matrix<'a, T>, encode: F) -> Self {
        let stored = match matrix.is_row_major() {
            true => matrix,
            false => matrix.transposed(),
        };
        Self {
            values: matrix.values,
            lines: stored.rows,
            line_len: stored.cols,
            line_stride: stored.row_stride,
            encode,
            vector: PhantomData,
        }
    }

    /// Copies `words` of each of `lines` to a row of `to`, padded with zeros to whole vectors. The rows are `stride` apart.
    #[inline(always)]
    pub(super) fn copy_lines(
        &self,
        lines: Range<usize>,
        words: Range<usize>,
        to: &mut [Unwritten],
        stride: usize,
    ) {
        let lines_ahead = lines.len();
        let is_whole = self.has_whole(lines.end, words.end) && words.len().is_multiple_of(LANES);
        if is_whole && stride == LANES {
            // This is most of the copying for narrow tiles, and a loop over one vector would double its instructions.
            for (line, to) in lines.zip(to.as_chunks_mut::<LANES>().0) {
                // SAFETY: the line is one of `lines`, which are whole over this vector.
                unsafe { self.whole(line, words.start, lines_ahead) }.store(to);
            }
            return;
        }

        for (line, to) in lines.zip(to.chunks_exact_mut(stride)) {
            let vectors = to[..words.len().next_multiple_of(LANES)]
                .as_chunks_mut::<LANES>()
                .0;
            for (offset, to) in offsets(words.len()).zip(vectors) {
                let at = words.start + offset;
                if is_whole || self.has_whole(line + 1, at + LANES) {
                    // SAFETY: either check covers this vector.
                    unsafe { self.whole(line, at, lines_ahead) }.store(to);
                } else {
                    self.at_edge(line, at).store(to);
                }
            }
        }
    }

    /// Copies up to 16 words of up to 16 lines to the start of `to`, each line as a column. Its rows are `stride` apart.
    #[inline(always)]
    pub(super) fn copy_transposed(
        &self,
        first_line: usize,
        at: usize,
        to: &mut [Unwritten],
        stride: usize,
    ) {
        let mut block = [V::zero(); LANES];
        // With constant sizes the block stays in registers.
        if self.has_whole(first_line + LANES, at + LANES) {
            for (offset, words) in block.iter_mut().enumerate() {
                // SAFETY: the whole block was just checked.
                *words = unsafe { self.whole(first_line + offset, at, LANES) };
            }
            let to = &mut to[..(LANES - 1) * stride + LANES];
            for (row, words) in V::transpose(block).iter().enumerate() {
                words.store(&mut to[row * stride..][..LANES]);
            }
            return;
        }

        for (line, words) in (first_line..self.lines.div_ceil(LINES)).zip(&mut block) {
            *words = self.at_edge(line, at);
        }
        let rows = self.line_len.div_ceil(VALUES) - at;
        for (row, words) in V::transpose(block).iter().enumerate().take(rows) {
            words.store(&mut to[row * stride..][..LANES]);
        }
    }

    /// Whether the first `words` words of the first `lines` lines lack no value.
    #[inline(always)]
    fn has_whole(&self, lines: usize, words: usize) -> bool {
        lines * LINES <= self.lines && words * VALUES <= self.line_len
    }

    /// The 16 words from `at` on. Also asks for those of a later line, since the processor does not foresee so long a step.
    ///
    /// # Safety
    /// [`Self::has_whole`] must hold for `line + 1` and `at + 16`.
    #[inline(always)]
    unsafe fn whole(&self, line: usize, at: usize, lines_ahead: usize) -> V {
        let line_step = LINES * self.line_stride;
        let first = self
            .values
            .as_ptr()
            .wrapping_add(line * line_step + at * VALUES);
        let last = first.wrapping_add((LINES - 1) * self.line_stride + (VALUES - 1) * LANES);
        prefetch(first.wrapping_add(lines_ahead * line_step).cast());
        if LINES * VALUES > 1 {
            prefetch(last.wrapping_add(lines_ahead * line_step).cast());
        }
        // SAFETY: both vectors are within the matrix, and its slice reaches its last value.
        let (first, last) = unsafe { (&*first.cast(), &*last.cast()) };
        (self.encode)(T::widen(first), T::widen(last))
    }

    /// The 16 words from `at` on, with zeros for the values that lie outside the matrix.
    #[inline(always)]
    fn at_edge(&self, line: usize, at: usize) -> V {
        let first = self.padded(line * LINES, at * VALUES);
        if LINES * VALUES == 1 {
            return (self.encode)(first, first);
        }
        let last = self.padded(line * LINES + LINES - 1, at * VALUES + (VALUES - 1) * LANES);
        (self.encode)(first, last)
    }

    /// Unlike the other methods, this one counts stored lines and values.
    #[inline(always)]
    fn padded(&self, line: usize, at: usize) -> V {
        if line >= self.lines || at >= self.line_len {
            return V::zero();
        }
        T::load(&self.values[line * self.line_stride..][at..self.line_len])
    }
}
