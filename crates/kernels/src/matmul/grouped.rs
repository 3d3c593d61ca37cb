//! Many products of different sizes at once, as the experts of a layer need.

use rayon::prelude::*;

use super::{Operand, Products};
use crate::rows::{Unwritten, written_by};

impl Products {
    /// `a · b` for each pair, row-major and one after the other, and then zeros up to `len` values.
    pub fn matmul_each(self, pairs: &[(Operand, Operand)], len: usize) -> Vec<f32> {
        let write = |out: &mut [Unwritten]| {
            let (results, rest) = split_by_pair(out, pairs);
            rest.fill(Unwritten::new(0.0));
            let tasks = results.into_par_iter().zip(pairs).with_max_len(1);
            tasks.for_each(|(out, &(a, b))| self.write_product(a, b, out));
        };
        // SAFETY: each product stores to its whole result, and the rest is filled.
        unsafe { written_by(len, write).0 }
    }

    /// Adds to `sum` what [`Products::matmul_each`] gives.
    pub fn matmul_add_each(self, pairs: &[(Operand, Operand)], sum: &mut [f32]) {
        let (sums, _) = split_by_pair(sum, pairs);
        let tasks = sums.into_par_iter().zip(pairs).with_max_len(1);
        tasks.for_each(|(sum, &(a, b))| self.matmul_add(a, b, sum));
    }
}

/// The place of each pair's result in `values`, and what is left.
fn split_by_pair<'a, T>(
    mut values: &'a mut [T],
    pairs: &[(Operand, Operand)],
) -> (Vec<&'a mut [T]>, &'a mut [T]) {
    let mut results = Vec::with_capacity(pairs.len());
    for (a, b) in pairs {
        let [rows, _] = a.shape();
        let [_, cols] = b.shape();
        let (result, rest) = values.split_at_mut(rows * cols);
        results.push(result);
        values = rest;
    }
    (results, values)
}
