//! Random numbers for a model's own code, which are the same under every layout and in a recomputation.

use std::ops::Range;

use ashloom_kernels::Key;
use burn::Tensor;

use crate::Context;

impl Context<'_> {
    /// Random numbers between 0 and 1, `[batch, seq, width]`.
    ///
    /// Each depends on the run's seed, the step, the call, and the token's place in the global batch.
    /// Burn's own generator gives no such promise, so a part that draws from it is refused.
    ///
    /// # Example
    /// Noise on the embeddings during training, as in NEFTune:
    ///
    /// ```
    /// # use ashloom_core::{Context, Result};
    /// # use burn::Tensor;
    /// # fn example(x: Tensor<3>, ctx: &Context) -> Result<()> {
    /// let width = x.dims()[2];
    /// let noisy = if ctx.is_training() {
    ///     x + (ctx.uniform(width) - 0.5) * 0.01
    /// } else {
    ///     x
    /// };
    /// # Ok(()) }
    /// ```
    #[doc(alias = "rand")]
    pub fn uniform(&self, width: usize) -> Tensor<3> {
        self.noise(self.text_positions(), width, |key| key.uniform() as f32)
    }

    /// [`Context::uniform`] for the standard normal distribution.
    #[doc(alias = "randn")]
    pub fn normal(&self, width: usize) -> Tensor<3> {
        self.noise(self.text_positions(), width, Key::normal)
    }

    /// [`Context::uniform`] with one draw for all tokens of a sequence, `[batch, 1, width]`.
    #[doc(alias = "stochastic_depth", alias = "drop_path")]
    pub fn uniform_per_sequence(&self, width: usize) -> Tensor<3> {
        self.noise(0..1, width, |key| key.uniform() as f32)
    }

    /// This rank's positions, counting any tokens in the KV cache.
    fn text_positions(&self) -> Range<usize> {
        let local = self.local_positions();
        self.kv_cache_len() + local.start..self.kv_cache_len() + local.end
    }

    fn noise(&self, positions: Range<usize>, width: usize, draw: fn(Key) -> f32) -> Tensor<3> {
        let site = self.next_site();
        let shape = [self.token_shape()[0], positions.len(), width];
        let values = self.float_input(format!("noise at {site:?}, {positions:?}"), move |inputs| {
            let mut values = Vec::new();
            for sample_key in site.sample_keys(inputs) {
                for position in positions.clone() {
                    let token_key = sample_key.at(position as u64);
                    values.extend((0..width as u64).map(|column| draw(token_key.at(column))));
                }
            }
            values
        });
        values.reshape(shape)
    }
}
