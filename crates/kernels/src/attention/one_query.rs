//! Attention of a single query, as in a step of generation. Each key is used once, so packing would only read it twice.

use super::Head;
use crate::Cpu;
use crate::matmul::{Target, add_row_product};
use crate::rows::row;
use crate::simd::vectorized;

impl Head<'_> {
    pub(super) fn forward_one_query(&self, cpu: Cpu, [q, k, v]: [&[f32]; 3], mut out: Target) {
        let head_dim = self.call.head_dim;
        let keys = self.visible(0);
        let q = row(q, head_dim, self.sequence * self.call.heads + self.head);
        let k = self.key_matrix(k).block(keys.clone(), 0..head_dim);
        let v = self.key_matrix(v).block(keys.clone(), 0..head_dim);

        // p = softmax(q · Kᵀ).
        let mut probs = self.strip_buffer();
        add_row_product::<false>(cpu, q, k.transposed(), &mut probs[..keys.len()]);
        vectorized!(cpu, |V| self.softmax::<V>(
            &mut probs,
            &mut [],
            0..1,
            keys.clone()
        ));
        self.drop_out(cpu, &mut probs, 0..1, keys.clone());

        // o = p · V.
        let mut attended = vec![0.0; head_dim];
        add_row_product::<false>(cpu, &probs[..keys.len()], v, &mut attended);
        for (dim, value) in attended.into_iter().enumerate() {
            out.set(0, dim, value);
        }
    }
}
