//! Rotary position embeddings (RoPE).
//!
//! The cosines and sines are computed on the host, in a table that grows with the longest sequence
//! so far. A pass copies each token's row of that table to the device once, for all of its blocks.

use std::sync::{Arc, Mutex, PoisonError};

use burn::Tensor;

use crate::{Context, Result, Split, ops};

/// Rotary position embeddings, for queries and keys.
///
/// As in transformers, value `i` of a head is paired with value `j = i + head_dim / 2`:
///
/// ```text
/// angle = position * frequencies[i]
/// y[i] = x[i] * cos(angle) - x[j] * sin(angle)
/// y[j] = x[j] * cos(angle) + x[i] * sin(angle)
/// ```
///
/// Positions start again at each document. Clones share one table of cosines and sines, so make one
/// `Rotary` for the whole model and clone it for each block.
///
/// # Shapes
/// `[batch, seq, heads * head_dim]`, unchanged.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let heads = Axis::new("heads", 2).of_width(8);
/// let q_proj = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("q_proj"), embed, heads);
/// let rotary = nn::Rotary::new(nn::Rotary::frequencies(8, 10_000.0));
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let q = rotary.forward(q_proj.expand(x, ctx)?, ctx)?;
/// assert_eq!(q.axis(), heads);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "RoPE", alias = "RotaryEmbedding")]
pub struct Rotary {
    frequencies: Arc<[f32]>,
    /// `[positions, head_dim]`: for each position, the cosines and then the sines.
    table: Arc<Mutex<Arc<[f32]>>>,
}

impl Rotary {
    /// The usual frequencies, `theta^(-2i / head_dim)`.
    #[doc(alias = "inv_freq")]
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

    /// Rotates queries or keys. Each entry of their axis must be a head of two values per
    /// frequency.
    pub fn forward(&self, x: Split, ctx: &Context) -> Result<Split> {
        x.check_axis(x.axis.of_width(self.head_dim()), ctx)?;
        x.check_positions("RoPE", ctx)?;
        let cos_sin = self.cos_sin(ctx);
        x.apply(|x| ops::rope::rope(ctx, x, cos_sin))
    }

    fn head_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Each token's row of the table, `[batch, seq, head_dim]`.
    fn cos_sin(&self, ctx: &Context) -> Tensor<3> {
        let head_dim = self.head_dim();
        let cached_len = ctx.kv_cache_len();
        let shard = ctx.context_positions();
        let shape = [ctx.pass.inputs.batch.rows().len(), shard.len(), head_dim];
        let rotary = self.clone();

        // Only clones share the table's address, so only clones share the cached tensor.
        let name = format!("angles of {}", Arc::as_ptr(&self.table).addr());
        let cos_sin = ctx.float_input(name, move |inputs| {
            let all_positions = inputs.batch.positions(cached_len);
            let by_sequence = all_positions.chunks(inputs.batch.seq_len());
            let positions: Vec<u32> = by_sequence
                .flat_map(|row| &row[shard.clone()])
                .copied()
                .collect();
            let table = rotary.table_covering(&positions);

            let mut rows = Vec::with_capacity(positions.len() * head_dim);
            for position in positions {
                let start = position as usize * head_dim;
                rows.extend_from_slice(&table[start..start + head_dim]);
            }
            rows
        });
        cos_sin.reshape(shape)
    }

    /// The table, grown if necessary to have a row for each of `positions`.
    fn table_covering(&self, positions: &[u32]) -> Arc<[f32]> {
        let needed_rows = positions.iter().max().map_or(0, |&last| last as usize + 1);
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        if table.len() < needed_rows * self.head_dim() {
            *table = self.compute_table(needed_rows.next_power_of_two()).into();
        }
        table.clone()
    }

    fn compute_table(&self, rows: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(rows * self.head_dim());
        for position in 0..rows {
            // Transformers rounds the angle to `f32`. At long distances that rounding shows in the
            // logits, so this table must round too.
            let angles = self
                .frequencies
                .iter()
                .map(|frequency| f64::from(position as f32 * frequency));
            table.extend(angles.clone().map(|angle| angle.cos() as f32));
            table.extend(angles.map(|angle| angle.sin() as f32));
        }
        table
    }
}
