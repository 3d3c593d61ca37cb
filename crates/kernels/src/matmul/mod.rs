//! Matrix products.
//!
//! These are our own because attention needs packed operands that it can reuse, a weight gradient is added in place,
//! and the order of each sum must not depend on the number of threads.

mod packed;
mod tile;
mod view;

use rayon::prelude::*;

pub(crate) use packed::Packed;
pub use view::Matrix;
pub(crate) use view::Target;

use crate::Cpu;
use crate::rows::written_by;

/// The longest run of the inner dimension that is summed in registers.
const DEPTH: usize = 512;
/// Values in a packed block of the right operand, which should stay in the L2 cache.
const BLOCK_VALUES: usize = 144 * 1024;
/// Rows of a transposed left operand that are straightened at a time.
const STRIP: usize = 48;
/// Multiply-adds below which a second thread does not pay.
const TASK_WORK: usize = 1 << 20;
/// Tasks and blocks are cut at multiples of the widest tile.
const COLUMN_UNIT: usize = 64;

impl Cpu {
    /// `a · b`, row-major.
    pub fn matmul(self, a: Matrix, b: Matrix) -> Vec<f32> {
        if a.cols == 0 {
            return vec![0.0; a.rows * b.cols];
        }
        let write = |out: &mut _| self.product(a, b, Target::unwritten(out, a.rows, b.cols), false);
        // SAFETY: a product that does not accumulate stores to its whole target.
        unsafe { written_by(a.rows * b.cols, write).0 }
    }

    /// `sum += a · b`, with `sum` row-major.
    pub fn matmul_add(self, a: Matrix, b: Matrix, sum: &mut [f32]) {
        self.product(a, b, Target::new(sum, a.rows, b.cols, b.cols), true);
    }

    fn product(self, a: Matrix, b: Matrix, out: Target, accumulate: bool) {
        assert_eq!(a.cols, b.rows, "inner dimensions differ");
        let (m, n, k) = (a.rows, b.cols, a.cols);
        if m * n * k == 0 {
            return;
        }
        let tasks = rayon::current_num_threads().min(m * n * k / TASK_WORK).max(1);
        let (rows, cols) = (1..=tasks)
            .filter(|&down| tasks.is_multiple_of(down))
            .map(|down| {
                (m.div_ceil(down).next_multiple_of(tile::ROWS), n.div_ceil(tasks / down).next_multiple_of(COLUMN_UNIT))
            })
            // A task costs its products, plus reading its rows and packing its columns.
            .min_by_key(|&(rows, cols)| (rows.min(m) + 32) * (cols.min(n) + 16))
            .unwrap_or((m, n));
        out.into_grid(rows, cols).into_par_iter().for_each(|(row, col, out)| {
            let (a, b) = (a.block(row..row + out.rows, 0..k), b.block(0..k, col..col + out.cols));
            self.serial_product(a, b, out, accumulate);
        });
    }

    fn serial_product(self, a: Matrix, b: Matrix, mut out: Target, accumulate: bool) {
        let (m, n, k) = (a.rows, b.cols, a.cols);
        let depth = k.div_ceil(k.div_ceil(DEPTH));
        let width = n.div_ceil((n * depth).div_ceil(BLOCK_VALUES)).next_multiple_of(COLUMN_UNIT);
        let (mut packed, mut strip) = (Packed::new(self), Vec::new());
        for cols in spans(n, width) {
            for inner in spans(k, depth) {
                packed.fill(b.block(inner.clone(), cols.clone()));
                for rows in spans(m, if a.is_row_major() { m } else { STRIP }) {
                    let mut left = a.block(rows.clone(), inner.clone());
                    if !a.is_row_major() {
                        left = packed::straighten(self, left, &mut strip);
                    }
                    let out = out.block(rows, cols.clone());
                    packed.multiply(left, 0..inner.len(), 0..cols.len(), out, accumulate || inner.start > 0);
                }
            }
        }
    }
}

/// `0..len` in pieces of `step`.
pub(crate) fn spans(len: usize, step: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    fn operand(values: &[f32], rows: usize, cols: usize, transposed: bool) -> Matrix<'_> {
        if transposed { Matrix::new(values, cols, rows).transposed() } else { Matrix::new(values, rows, cols) }
    }

    #[test]
    fn products_match_the_definition_and_ignore_the_thread_count() {
        let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        for case in 0..60 {
            let key = Key::new(case);
            let size = |name, most| 1 + (key.named(name).bits() % most) as usize;
            let (m, n, k) = (size("m", 110), size("n", if case % 4 == 0 { 700 } else { 70 }), size("k", 1100));
            let random = |name, len| -> Vec<f32> { (0..len as u64).map(|i| key.named(name).at(i).normal()).collect() };
            let (left, right, start) = (random("a", m * k), random("b", k * n), random("c", m * n));
            let (a, b) = (operand(&left, m, k, case % 3 == 0), operand(&right, k, n, case % 5 < 2));
            let at = |x: Matrix, i, j| f64::from(x.values[i * x.row_stride + j * x.col_stride]);
            let expected: Vec<f64> =
                (0..m * n).map(|i| (0..k).map(|p| at(a, i / n, p) * at(b, p, i % n)).sum()).collect();
            for cpu in Cpu::available() {
                let product = pools[0].install(|| cpu.matmul(a, b));
                assert_eq!(product, pools[1].install(|| cpu.matmul(a, b)));
                let mut sum = start.clone();
                pools[1].install(|| cpu.matmul_add(a, b, &mut sum));
                for (i, expected) in expected.iter().enumerate() {
                    for got in [product[i], sum[i] - start[i]] {
                        assert!((f64::from(got) - expected).abs() < 2e-4, "{} on {m}x{n}x{k}", cpu.name());
                    }
                }
            }
        }
    }
}
