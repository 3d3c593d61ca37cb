//! Matrix products.
//!
//! These are our own because attention needs packed operands that it can reuse, a weight gradient is added in place,
//! and the order of each sum must not depend on the number of threads.

mod bf16_weights;
mod copy;
mod form;
mod grouped;
mod packed;
#[cfg(test)]
mod tests;
mod tile;
mod vector;
mod view;
mod words;

use rayon::prelude::*;

use copy::Source;
pub(crate) use form::Form;
pub(crate) use packed::Packed;
pub(crate) use vector::add_row_product;
pub(crate) use view::Target;
pub use view::{Matrix, Operand};

use crate::Cpu;
use crate::rows::{Unwritten, spans, written_by};
use crate::simd::LANES;

/// Words in a packed block of the right operand, which should about fit the L2 cache. One size serves all processors: with
/// an L2 of 512 KiB, blocks of half this size were no faster, since each block copies the left operand again.
const BLOCK_WORDS: usize = 144 * 1024;
/// Rows of a transposed left operand that are straightened at a time.
const STRIP: usize = 48;
/// A transposed left operand whose columns are fewer values apart than this may be read without a copy.
const NEAR_STRIDE: usize = 400;
/// With more columns in the right operand, the left one is read so often that a copy pays even then.
const FEW_COLUMNS: usize = 192;
/// Multiply-adds below which a second thread does not pay.
const TASK_WORK: usize = 1 << 20;
/// Tasks and blocks are cut at multiples of the widest tile.
const COLUMN_UNIT: usize = 64;

/// Matrix products of one precision.
#[derive(Clone, Copy, Debug)]
pub struct Products {
    cpu: Cpu,
    form: Form,
}

impl Cpu {
    /// Products of the values as they are, or with `bf16`, of their nearest bf16. Sums are `f32` either way.
    pub fn products(self, bf16: bool) -> Products {
        let form = if self.has_bf16() {
            Form::Paired
        } else {
            Form::Rounded
        };
        Products {
            cpu: self,
            form: if bf16 { form } else { Form::Exact },
        }
    }
}

impl Products {
    /// `a · b`, row-major.
    pub fn matmul<'a>(self, a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Vec<f32> {
        self.new_product(a.into(), b.into())
    }

    /// `sum += a · b`, with `sum` row-major.
    pub fn matmul_add<'a>(
        self,
        a: impl Into<Operand<'a>>,
        b: impl Into<Operand<'a>>,
        sum: &mut [f32],
    ) {
        self.add_product(a.into(), b.into(), sum);
    }

    fn new_product(self, a: Operand, b: Operand) -> Vec<f32> {
        let [m, _] = a.shape();
        let [_, n] = b.shape();
        // SAFETY: `write_product` stores to all of `out`.
        unsafe { written_by(m * n, |out| self.write_product(a, b, out)).0 }
    }

    /// Stores `a · b` to all of `out`, row-major.
    fn write_product(self, a: Operand, b: Operand, out: &mut [Unwritten]) {
        let [m, k] = a.shape();
        let [_, n] = b.shape();
        if k == 0 || m == 1 {
            out.fill(Unwritten::new(0.0));
            // SAFETY: every value was just written.
            let sum = unsafe { out.assume_init_mut() };
            self.add_product(a, b, sum);
        } else {
            self.product(a, b, Target::unwritten(out, m, n), false);
        }
    }

    fn add_product(self, a: Operand, b: Operand, sum: &mut [f32]) {
        let [m, k] = a.shape();
        let [b_rows, n] = b.shape();
        assert!(k == b_rows && sum.len() == m * n, "the shapes do not fit");
        match (a, b) {
            (Operand::F32(a), Operand::F32(b)) if m == 1 && a.is_row_major() && k * n > 0 => {
                let row = &a.values[..k];
                match self.form {
                    Form::Exact => vector::add_product::<false>(self.cpu, row, b, sum),
                    _ => vector::add_product::<true>(self.cpu, row, b, sum),
                }
            }
            _ => self.product(a, b, Target::new(sum, m, n, n), true),
        }
    }

    /// `[m, k] · [k, n]`. Threads divide the result and never `k`, so each sum has one order.
    fn product(self, a: Operand, b: Operand, out: Target, accumulate: bool) {
        let [m, k] = a.shape();
        let [b_rows, n] = b.shape();
        assert_eq!(k, b_rows, "inner dimensions differ");
        if m * n * k == 0 {
            return;
        }
        let tasks = (m * n * k / TASK_WORK).clamp(1, rayon::current_num_threads());
        let [task_rows, task_cols] = task_shape(m, n, tasks);

        // A task's columns are cut further, into blocks whose packed `[depth, width]` fits the cache.
        let per_word = self.form.values_per_word();
        let depth = k.div_ceil(k.div_ceil(tile::DEPTH * per_word));
        let task_cols = task_cols.min(n);
        let blocks_across = (task_cols * depth).div_ceil(BLOCK_WORDS * per_word);
        let width = task_cols
            .div_ceil(blocks_across)
            .next_multiple_of(COLUMN_UNIT);

        // Each block is a job of its own, so that a thread which is held up does fewer.
        let blocks_per_job = if tasks > 1 { 1 } else { usize::MAX };
        let blocks = out.into_grid(task_rows, width).into_par_iter();
        blocks
            .with_max_len(1)
            .with_min_len(blocks_per_job)
            .for_each(|(row, col, out)| {
                let a = a.block(row..row + out.rows, 0..k);
                let b = b.block(0..k, col..col + out.cols);
                self.block_product(a, b, depth, out, accumulate);
            });
    }

    /// Packs `depth` rows of `b` at a time, and multiplies all of `a` by them.
    fn block_product(
        self,
        a: Operand,
        b: Operand,
        depth: usize,
        mut out: Target,
        accumulate: bool,
    ) {
        let [m, k] = a.shape();
        let [_, n] = b.shape();
        let mut packed = Packed::new(self.cpu, self.form);
        let mut strip = Vec::new();
        let in_place = match a {
            Operand::F32(a) if self.form == Form::Exact => {
                // A narrow tile reads a transposed operand where it lies, if the columns are close enough not to collide in the cache.
                let is_close = a.col_stride < NEAR_STRIDE && packed.panel_width() == LANES;
                (a.is_row_major() || (is_close && n <= FEW_COLUMNS)).then_some(a)
            }
            _ => None,
        };

        for inner in spans(k, depth) {
            match b.block(inner.clone(), 0..n) {
                Operand::F32(right) => packed.fill(right),
                Operand::Bf16(right) => packed.fill(right),
            }
            for rows in spans(m, if in_place.is_some() { m } else { STRIP }) {
                let left = match in_place {
                    Some(a) => a.block(rows.clone(), inner.clone()),
                    None => self.straightened(a.block(rows.clone(), inner.clone()), &mut strip),
                };
                let out = out.block(rows, 0..n);
                packed.multiply_words(left, 0..left.cols, 0..n, out, accumulate || inner.start > 0);
            }
        }
    }

    /// The words of a left operand, row-major in `buffer`.
    fn straightened<'b>(self, left: Operand, buffer: &'b mut Vec<f32>) -> Matrix<'b> {
        match left {
            Operand::F32(left) => Source::of_left(left, self.form).straightened(self.cpu, buffer),
            Operand::Bf16(left) => Source::of_left(left, self.form).straightened(self.cpu, buffer),
        }
    }
}

/// The rows and columns of each of `tasks` equal blocks of an `[m, n]` result, cut the cheapest way.
fn task_shape(m: usize, n: usize, tasks: usize) -> [usize; 2] {
    let shape = |down: usize| {
        let rows = m.div_ceil(down).next_multiple_of(tile::ROWS);
        let cols = n.div_ceil(tasks / down).next_multiple_of(COLUMN_UNIT);
        [rows, cols]
    };
    // A task costs its products, plus reading its rows and packing its columns.
    let cost = |[rows, cols]: &[usize; 2]| (m.min(*rows) + 32) * (n.min(*cols) + 16);
    let shapes = (1..=tasks)
        .filter(|&down| tasks.is_multiple_of(down))
        .map(shape);
    shapes.min_by_key(cost).unwrap_or([m, n])
}
