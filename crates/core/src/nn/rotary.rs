//! Rotary position embeddings (RoPE).
//!
//! The cosines and sines are computed on the host, in a table that grows with the longest sequence
//! so far. A pass copies each token's row of that table to the device once, for all of its blocks.

use std::sync::{Arc, Mutex, PoisonError};

use burn::Tensor;

use crate::kernels::RopeLayout;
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
/// `Rotary` for each set of frequencies and clone it for each block that uses them.
/// [`RopeParameters`](super::RopeParameters) makes one that is scaled for a longer context.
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
    amplitude: f64,
    /// The first rotated value of a head, if a head may have others.
    partial_from: Option<usize>,
    is_interleaved: bool,
    /// `[positions, 2 * frequencies]`: for each position, the cosines and then the sines.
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
            amplitude: 1.0,
            partial_from: None,
            is_interleaved: false,
            table: Arc::default(),
        }
    }

    /// Rotates only part of each head, from its value `start` on, and leaves the rest as it is.
    /// GPT-NeoX rotates from 0, and DeepSeek the last values.
    #[must_use]
    #[doc(alias = "partial_rotary_factor", alias = "rotary_pct")]
    pub fn partial(self, start: usize) -> Self {
        Self {
            partial_from: Some(start),
            ..self
        }
    }

    /// Pairs value `2i` with value `2i + 1`, as GPT-J and DeepSeek do.
    #[must_use]
    #[doc(alias = "rope_interleave")]
    pub fn interleaved(self) -> Self {
        Self {
            is_interleaved: true,
            ..self
        }
    }

    /// Multiplies the rotated values by `amplitude`.
    pub(super) fn with_amplitude(self, amplitude: f64) -> Self {
        Self {
            amplitude,
            table: Arc::default(),
            ..self
        }
    }

    /// Rotates queries or keys. Each entry of their axis must be a head of two values per
    /// frequency, unless the rotation is [partial](Rotary::partial).
    pub fn forward(&self, x: Split, ctx: &Context) -> Result<Split> {
        let layout = RopeLayout {
            head_dim: x.axis.width(),
            start: self.partial_from.unwrap_or(0),
            pairs: self.frequencies.len(),
            is_interleaved: self.is_interleaved,
        };
        if self.partial_from.is_none() {
            x.check_axis(x.axis.of_width(self.row_len()), ctx)?;
        } else if layout.pairs == 0 || layout.start.saturating_add(self.row_len()) > layout.head_dim
        {
            return Err(ctx.model_error(format!(
                "RoPE cannot rotate {} values from value {} on in the heads of {}; give it 1 or more frequencies that fit",
                self.row_len(), layout.start, x.axis
            )));
        }
        x.check_positions("RoPE", ctx)?;
        let cos_sin = self.cos_sin(ctx);
        x.apply(|x| ops::rope::rope(ctx, x, cos_sin, layout))
    }

    fn row_len(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Each token's row of the table, `[batch, seq, 2 * frequencies]`.
    fn cos_sin(&self, ctx: &Context) -> Tensor<3> {
        let row_len = self.row_len();
        let cached_len = ctx.kv_cache_len();
        let shard = ctx.context_positions();
        let shape = [ctx.pass.inputs.batch.rows().len(), shard.len(), row_len];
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

            let mut rows = Vec::with_capacity(positions.len() * row_len);
            for position in positions {
                let start = position as usize * row_len;
                rows.extend_from_slice(&table[start..start + row_len]);
            }
            rows
        });
        cos_sin.reshape(shape)
    }

    /// The table, grown if necessary to have a row for each of `positions`.
    fn table_covering(&self, positions: &[u32]) -> Arc<[f32]> {
        let needed_rows = positions.iter().max().map_or(0, |&last| last as usize + 1);
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        if table.len() < needed_rows * self.row_len() {
            *table = self.compute_table(needed_rows.next_power_of_two()).into();
        }
        table.clone()
    }

    fn compute_table(&self, rows: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(rows * self.row_len());
        for position in 0..rows {
            // Transformers rounds the angle to `f32`. At long distances that rounding shows in the
            // logits, so this table must round too.
            let angles = self
                .frequencies
                .iter()
                .map(|frequency| f64::from(position as f32 * frequency));
            table.extend(
                angles
                    .clone()
                    .map(|angle| (self.amplitude * angle.cos()) as f32),
            );
            table.extend(angles.map(|angle| (self.amplitude * angle.sin()) as f32));
        }
        table
    }
}
