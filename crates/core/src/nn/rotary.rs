use std::sync::{Arc, Mutex, PoisonError};

use burn::Tensor;

use crate::{Context, Result, Split, ops};

/// Rotary positions, pairing value `i` of a head with value `i + head_dim / 2`, as transformers does.
///
/// Clones share one table of angles, so make one for the whole model.
#[derive(Clone, Debug)]
pub struct Rotary {
    frequencies: Arc<[f32]>,
    /// For each position seen so far, the cosines and then the sines.
    table: Arc<Mutex<Arc<[f32]>>>,
}

impl Rotary {
    /// The usual frequencies, `theta^(-2i / head_dim)`.
    pub fn frequencies(head_dim: usize, theta: f64) -> Vec<f32> {
        (0..head_dim / 2)
            .map(|pair| 1.0 / (theta as f32).powf(2.0 * pair as f32 / head_dim as f32))
            .collect()
    }

    /// Turns pair `i` by `frequencies[i]` radians per position.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self {
            frequencies: frequencies.into(),
            table: Arc::default(),
        }
    }

    /// Rotates queries or keys, whose entries must be heads of two values per frequency.
    pub fn forward(&self, x: Split, ctx: &Context) -> Result<Split> {
        x.check_axis(x.axis.of_width(self.head_dim()), ctx)?;
        x.apply(|x| ops::rope::rope(ctx, x, self.angles(ctx)))
    }

    /// Each token's row of the table, `[batch, seq, head_dim]`.
    fn angles(&self, ctx: &Context) -> Tensor<3> {
        let rotary = self.clone();
        let head_dim = self.head_dim();
        let cached = ctx.cached_len();
        let angles = ctx.feed(format!("angles of {}", self.identity()), move |inputs| {
            let positions = inputs.batch.positions(cached);
            let table = rotary.table(&positions);
            let rows: Vec<_> = positions
                .iter()
                .map(|&position| &table[position as usize * head_dim..][..head_dim])
                .collect();
            rows.concat()
        });
        let batch = ctx.pass.inputs.batch;
        angles.reshape([batch.rows().len(), batch.seq_len(), head_dim])
    }

    fn head_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The same for clones, and for no others while they live.
    fn identity(&self) -> usize {
        Arc::as_ptr(&self.table).addr()
    }

    /// A row for each position up to the largest of `positions`.
    fn table(&self, positions: &[u32]) -> Arc<[f32]> {
        let positions = positions.iter().max().map_or(0, |&last| last as usize + 1);
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        if table.len() < positions * 2 * self.frequencies.len() {
            // The angle is rounded to f32 first, as transformers' is: at long distances that shows in the logits.
            let angles = |position: usize| {
                self.frequencies
                    .iter()
                    .map(move |frequency| f64::from(position as f32 * frequency))
            };
            let row = |position| {
                angles(position)
                    .map(f64::cos)
                    .chain(angles(position).map(f64::sin))
            };
            *table = (0..positions.next_power_of_two())
                .flat_map(row)
                .map(|value| value as f32)
                .collect();
        }
        table.clone()
    }
}
