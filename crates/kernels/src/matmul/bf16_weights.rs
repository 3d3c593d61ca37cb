//! A few rows times weights that are stored in bf16, as in generation.
//!
//! Such a product waits for memory, so the weights are read once, at half their size, and never packed. They are widened as
//! they are needed, and all arithmetic is in `f32`.

use rayon::prelude::*;

use super::form::Form;
use super::packed::Packed;
use super::tile;
use super::view::{Matrix, Target};
use super::words::Element;
use crate::Cpu;
use crate::rows::spans;
use crate::simd::{LANES, Vector, offsets, prefetch, vectorized};

/// Weights below which a second thread does not pay.
const TASK_VALUES: usize = 32 << 10;

impl Cpu {
    /// Up to this many rows, [`Cpu::times_bf16_weights`] is faster than packing the weights.
    pub fn few_rows(self) -> usize {
        // A wide tile multiplies so much faster that packing pays sooner.
        if self.has_few_registers() { 32 } else { 16 }
    }

    /// `x · weightsᵀ`, where both are row-major with rows of `inputs` values.
    pub fn times_bf16_weights(self, x: &[f32], weights: &[u16], inputs: usize) -> Vec<f32> {
        assert!(x.len().is_multiple_of(inputs) && weights.len().is_multiple_of(inputs));
        let rows = x.len() / inputs;
        let outputs = weights.len() / inputs;
        let tasks = rayon::current_num_threads()
            .min(weights.len() / TASK_VALUES)
            .max(1);
        let width = outputs.div_ceil(tasks).next_multiple_of(LANES);

        let mut product = vec![0.0; rows * outputs];
        let blocks = Target::new(&mut product, rows, outputs, outputs).into_grid(rows, width);
        blocks.into_par_iter().for_each(|(_, first, out)| {
            let weights = &weights[first * inputs..][..out.cols * inputs];
            let mut block = Block {
                x,
                weights,
                inputs,
                out,
            };
            if self.puts_rows_in_lanes(rows) {
                return block.compute_with_rows_in_lanes(self);
            }
            // A tile's sums and one vector of each of its weights' rows must fit the registers.
            vectorized!(self, |V| match V::TILE_VECTORS {
                _ if rows == 1 => block.compute::<V, 1, 4>(),
                4.. => block.compute::<V, 8, 2>(),
                _ => block.compute::<V, 2, 2>(),
            });
        });
        product
    }

    /// With few registers, a tile of dot products has to widen each weight again for every two rows. A lane for each row
    /// is then faster, if three quarters of the lanes are in use.
    fn puts_rows_in_lanes(self, rows: usize) -> bool {
        self.has_few_registers() && 4 * rows >= 3 * rows.next_multiple_of(LANES)
    }

    fn has_few_registers(self) -> bool {
        vectorized!(self, |V| V::TILE_VECTORS == 1)
    }
}

/// All rows, and one thread's outputs.
struct Block<'a> {
    x: &'a [f32],
    weights: &'a [u16],
    inputs: usize,
    out: Target<'a>,
}

impl Block<'_> {
    /// Computes the transposed product, `weights · xᵀ`, with the general tile, from a strip of widened weights at a time.
    fn compute_with_rows_in_lanes(&mut self, cpu: Cpu) {
        let inputs = self.inputs;
        let rows = self.out.rows;
        let mut x_transposed = Packed::of(
            cpu,
            Form::Exact,
            Matrix::new(self.x, rows, inputs).transposed(),
        );
        let mut strip = vec![0.0; tile::ROWS * inputs];
        let mut sums = vec![0.0; tile::ROWS * rows];

        for outputs in spans(self.out.cols, tile::ROWS) {
            let bits = &self.weights[outputs.start * inputs..outputs.end * inputs];
            let strip = &mut strip[..bits.len()];
            vectorized!(cpu, |V| widen_strip::<V>(bits, strip));

            let strip = Matrix::new(strip, outputs.len(), inputs);
            let target = Target::new(&mut sums, outputs.len(), rows, rows);
            x_transposed.multiply(strip, 0..inputs, 0..rows, target, false);
            for (output, sums) in outputs.zip(sums.chunks_exact(rows)) {
                for (row, &sum) in sums.iter().enumerate() {
                    self.out.set(row, output, sum);
                }
            }
        }
    }

    #[inline(always)]
    fn compute<V: Vector, const ROWS: usize, const OUTPUTS: usize>(&mut self) {
        for output in (0..self.out.cols).step_by(OUTPUTS) {
            let mut row = 0;
            while row < self.out.rows {
                row += match self.out.rows - row {
                    left if left >= ROWS => self.tile::<V, ROWS, OUTPUTS>(row, output),
                    4.. => self.tile::<V, 4, OUTPUTS>(row, output),
                    _ => self.tile::<V, 1, OUTPUTS>(row, output),
                };
            }
        }
    }

    /// Returns `ROWS`.
    // Index loops over constant bounds are what the compiler unrolls into registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    fn tile<V: Vector, const ROWS: usize, const OUTPUTS: usize>(
        &mut self,
        row: usize,
        output: usize,
    ) -> usize {
        let inputs = self.inputs;
        let last_output = self.out.cols - 1;
        let x: [&[f32]; ROWS] = std::array::from_fn(|i| &self.x[(row + i) * inputs..][..inputs]);
        // Past the last output, a tile repeats that one.
        let weights: [&[u16]; OUTPUTS] = std::array::from_fn(|j| {
            &self.weights[(output + j).min(last_output) * inputs..][..inputs]
        });

        let mut sums = [[V::zero(); OUTPUTS]; ROWS];
        let whole_vectors = inputs / LANES * LANES;
        for at in offsets(whole_vectors) {
            let mut widened = [V::zero(); OUTPUTS];
            for j in 0..OUTPUTS {
                let bits = weights[j].as_ptr().wrapping_add(at);
                prefetch(bits.wrapping_add(2 * OUTPUTS * inputs).cast());
                // SAFETY: a whole vector from `at` is within a row of `inputs` values.
                widened[j] = V::from_bf16(unsafe { *bits.cast() });
            }
            for i in 0..ROWS {
                // SAFETY: as for the weights.
                let values = V::from_array(unsafe { *x[i].as_ptr().add(at).cast() });
                for j in 0..OUTPUTS {
                    sums[i][j] = values.mul_add(widened[j], sums[i][j]);
                }
            }
        }

        if whole_vectors < inputs {
            for j in 0..OUTPUTS {
                let widened: V = u16::load(&weights[j][whole_vectors..]);
                for i in 0..ROWS {
                    sums[i][j] = V::load(&x[i][whole_vectors..]).mul_add(widened, sums[i][j]);
                }
            }
        }

        let totals = sum_each(sums.as_flattened());
        for i in 0..ROWS {
            for j in 0..OUTPUTS.min(self.out.cols - output) {
                self.out.set(row + i, output + j, totals[i * OUTPUTS + j]);
            }
        }
        ROWS
    }
}

/// [`Vector::sum`] of each of up to 16 vectors.
#[inline(always)]
fn sum_each<V: Vector>(vectors: &[V]) -> [f32; LANES] {
    let Some(&all) = vectors.first_chunk() else {
        let mut totals = [0.0; LANES];
        for (total, vector) in totals.iter_mut().zip(vectors) {
            *total = vector.sum();
        }
        return totals;
    };
    // Transposed, they are all summed at once, and in the same order.
    let mut lanes = V::transpose(all);
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = lanes[i] + lanes[i + half];
        }
    }
    lanes[0].to_array()
}

/// Also asks for the next strip, which then arrives while this one is multiplied.
#[inline(always)]
fn widen_strip<V: Vector>(bits: &[u16], strip: &mut [f32]) {
    let (vectors, rest) = bits.as_chunks();
    let (whole, tail) = strip.split_at_mut(bits.len() - rest.len());
    for (to, from) in whole.chunks_exact_mut(LANES).zip(vectors) {
        prefetch(from.as_ptr().wrapping_add(bits.len()).cast());
        V::from_bf16(*from).store(to);
    }
    for (to, &from) in tail.iter_mut().zip(rest) {
        *to = f32::from_bits(u32::from(from) << 16);
    }
}

#[test]
fn the_result_has_the_bits_of_the_product_with_the_widened_weights() {
    use crate::Key;

    for case in 0..30 {
        let key = Key::new(case);
        let size = |name, most| 1 + (key.named(name).bits() % most) as usize;
        let random = |name, len| -> Vec<f32> {
            (0..len as u64)
                .map(|at| key.named(name).at(at).normal())
                .collect()
        };
        let rows = size("rows", if case % 4 == 0 { 1 } else { 30 });
        let inputs = size("inputs", tile::DEPTH as u64);
        let outputs = size("outputs", 400);
        let x = random("x", rows * inputs);
        let weights = Cpu::best().narrow(&random("weights", outputs * inputs));
        let widened = Cpu::best().widen(&weights);

        // With one input, the general product goes another way.
        let widened = Matrix::new(&widened, outputs, inputs).transposed();
        for cpu in Cpu::available().filter(|_| inputs > 1) {
            let of_row = |row| {
                cpu.products(false)
                    .matmul(Matrix::new(row, 1, inputs), widened)
            };
            let expected = match cpu.puts_rows_in_lanes(rows) {
                true => cpu
                    .products(false)
                    .matmul(Matrix::new(&x, rows, inputs), widened),
                false => x.chunks(inputs).flat_map(of_row).collect(),
            };
            assert_eq!(
                cpu.times_bf16_weights(&x, &weights, inputs),
                expected,
                "{} on {rows}x{inputs}x{outputs}",
                cpu.name()
            );
        }
    }
}
