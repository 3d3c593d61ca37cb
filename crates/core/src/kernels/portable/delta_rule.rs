//! The gated delta rule in chunks, with all products in `f32`.
//!
//! Only the states go through the chunks one after the other. All else is batched over the chunks.
//! Let `S` be the state before a chunk. `D[i, j]` is how much of token `j` is left at token `i`, and
//! `f[i]` how much of `S`. The rows of `U` are what the tokens write into the state:
//!
//! ```text
//! G = D ⊙ K·Kᵀ below the diagonal
//! U = (I + β ⊙ G)⁻¹ · (β ⊙ (V − f ⊙ K·S))
//! O = f ⊙ Q·S + (D ⊙ Q·Kᵀ) · U
//! S' = f[last] · S + (D[last] ⊙ K)ᵀ · U
//! ```

use burn::Tensor;
use burn::tensor::{DType, Device};

use super::dropout::count_up;
use super::linear::product;
use crate::Result;
use crate::host::{cast, join, place, widen};
use crate::kernels::recurrent_spec::{DeltaInputs, DeltaOutput, DeltaShape};

/// The most tokens in a chunk; a power of two.
const CHUNK: usize = 64;

fn matmul(a: &Tensor<4>, b: &Tensor<4>) -> Result<Tensor<4>> {
    product(DType::F32, a.clone(), b.clone())
}

fn transposed(x: &Tensor<4>) -> Tensor<4> {
    x.clone().transpose()
}

fn times(a: &Tensor<4>, b: &Tensor<4>) -> Tensor<4> {
    a.clone() * b.clone()
}

fn chunk_of(x: &Tensor<4>, chunk: usize) -> Tensor<4> {
    x.clone().narrow(0, chunk, 1)
}

/// `[1, 1, len, len]`: one where the row's block comes after the column's, for blocks of this size.
fn below_blocks(len: usize, block: usize, device: &Device) -> Tensor<4> {
    let blocks = (count_up(len, device) / block as i32).float();
    (blocks.clone().reshape([1, 1, len, 1]) - blocks.reshape([1, 1, 1, len])).clamp(0.0, 1.0)
}

/// Moves tensors between `[batch, seq, heads * width]` and `[chunks, batch * heads, len, width]`.
#[derive(Clone, Copy)]
struct Chunking {
    shape: DeltaShape,
    chunks: usize,
    len: usize,
}

impl Chunking {
    fn new(shape: DeltaShape) -> Self {
        let len = CHUNK.min(shape.seq.next_power_of_two());
        Self {
            shape,
            chunks: shape.seq.div_ceil(len),
            len,
        }
    }

    /// Repeats a head that several states share. The padding is tokens that leave a state as it is.
    fn cut(self, x: Tensor<3>, width: usize) -> Tensor<4> {
        let DeltaShape {
            batch, seq, heads, ..
        } = self.shape;
        let own_heads = x.dims()[2] / width;
        place(widen(x), 1, 0..seq, self.chunks * self.len)
            .reshape([batch, self.chunks, self.len, own_heads, 1, width])
            .expand([
                batch,
                self.chunks,
                self.len,
                own_heads,
                heads / own_heads,
                width,
            ])
            .permute([1, 0, 3, 4, 2, 5])
            .reshape([self.chunks, batch * heads, self.len, width])
    }

    /// A tensor of the shape and type of `like`. The repeats of a head are added up.
    fn join(self, x: Tensor<4>, like: &Tensor<3>) -> Tensor<3> {
        let DeltaShape {
            batch, seq, heads, ..
        } = self.shape;
        let width = x.dims()[3];
        let own_heads = like.dims()[2] / width;
        let joined = x
            .reshape([
                self.chunks,
                batch,
                own_heads,
                heads / own_heads,
                self.len,
                width,
            ])
            .sum_dim(3)
            .permute([1, 0, 4, 2, 3, 5])
            .reshape([batch, self.chunks * self.len, own_heads * width]);
        cast(joined.narrow(1, 0, seq), like.dtype())
    }
}

/// All that can be known of the chunks without their states.
struct Chunks {
    chunking: Chunking,
    inputs: DeltaInputs<Tensor<4>>,
    /// Ones below the diagonal.
    below_diagonal: Tensor<4>,
    /// `D`.
    decay: Tensor<4>,
    /// `f`, as a column.
    state_decay: Tensor<4>,
    /// `f[last]`.
    chunk_decay: Tensor<4>,
    /// `D[last]`, as a column.
    decay_to_end: Tensor<4>,
    /// `G`.
    overlaps: Tensor<4>,
    /// `(I + β ⊙ G)⁻¹`.
    inverse: Tensor<4>,
    /// `W` in `U = U₀ − W·S`.
    corrections: Tensor<4>,
    /// `D ⊙ Q·Kᵀ`.
    scores: Tensor<4>,
}

/// What going through the chunks gives.
struct Scan {
    /// The state before each chunk.
    states: Tensor<4>,
    /// `U`.
    writes: Tensor<4>,
    last_state: Tensor<4>,
}

impl Chunks {
    fn new(inputs: &DeltaInputs, key_dim: usize) -> Result<Self> {
        let chunking = Chunking::new(DeltaShape::of(inputs, key_dim));
        let last = chunking.len - 1;
        let inputs = DeltaInputs {
            q: chunking.cut(inputs.q.clone(), key_dim),
            k: chunking.cut(inputs.k.clone(), key_dim),
            v: chunking.cut(inputs.v.clone(), chunking.shape.value_dim),
            log_decay: chunking.cut(inputs.log_decay.clone(), 1),
            beta: chunking.cut(inputs.beta.clone(), 1),
        };
        let DeltaInputs {
            q,
            k,
            log_decay,
            beta,
            ..
        } = &inputs;
        let below_diagonal = below_blocks(chunking.len, 1, &q.device());

        // Each column has a running sum of its own. Differences of one running sum would lose the
        // small logarithms beside a large one.
        let decay =
            times(log_decay, &below_diagonal).cumsum(2).exp() * (1.0 - transposed(&below_diagonal));
        let state_decay = log_decay.clone().cumsum(2).exp();

        let overlaps = matmul(k, &transposed(k))? * times(&decay, &below_diagonal);
        let inverse = invert(times(&overlaps, beta))?;
        Ok(Self {
            chunking,
            chunk_decay: state_decay.clone().narrow(2, last, 1),
            decay_to_end: decay.clone().narrow(2, last, 1).transpose(),
            corrections: matmul(&inverse, &times(k, &times(beta, &state_decay)))?,
            scores: matmul(q, &transposed(k))? * decay.clone(),
            inputs,
            below_diagonal,
            decay,
            state_decay,
            overlaps,
            inverse,
        })
    }

    fn zero_state(&self) -> Tensor<4> {
        let DeltaShape {
            batch,
            heads,
            key_dim,
            value_dim,
            ..
        } = self.chunking.shape;
        Tensor::zeros([1, batch * heads, key_dim, value_dim], &self.decay.device())
    }

    fn scan(&self, mut state: Tensor<4>) -> Result<Scan> {
        let plain_writes = matmul(&self.inverse, &times(&self.inputs.v, &self.inputs.beta))?; // U₀
        let keys_at_end = times(&self.inputs.k, &self.decay_to_end).transpose();

        let mut states = Vec::new();
        let mut writes = Vec::new();
        for chunk in 0..self.chunking.chunks {
            let written = chunk_of(&plain_writes, chunk)
                - matmul(&chunk_of(&self.corrections, chunk), &state)?;
            states.push(state.clone());
            state = state * chunk_of(&self.chunk_decay, chunk)
                + matmul(&chunk_of(&keys_at_end, chunk), &written)?;
            writes.push(written);
        }
        Ok(Scan {
            states: join(states, 0),
            writes: join(writes, 0),
            last_state: state,
        })
    }

    /// The gradients of each chunk's `U` and `S'`, from the last chunk to the first.
    fn scan_backward(&self, grad_output: &Tensor<4>) -> Result<[Tensor<4>; 2]> {
        let grad_writes_by_output = matmul(&transposed(&self.scores), grad_output)?;
        let grad_states_by_output = matmul(
            &times(&self.inputs.q, &self.state_decay).transpose(),
            grad_output,
        )?;
        let keys_at_end = times(&self.inputs.k, &self.decay_to_end);

        let mut grad_state = self.zero_state();
        let mut grad_writes = Vec::new();
        let mut grad_next_states = Vec::new();
        for chunk in (0..self.chunking.chunks).rev() {
            let grad_written = chunk_of(&grad_writes_by_output, chunk)
                + matmul(&chunk_of(&keys_at_end, chunk), &grad_state)?;
            grad_next_states.push(grad_state.clone());
            grad_state = grad_state * chunk_of(&self.chunk_decay, chunk)
                + chunk_of(&grad_states_by_output, chunk)
                - matmul(
                    &chunk_of(&self.corrections, chunk).transpose(),
                    &grad_written,
                )?;
            grad_writes.push(grad_written);
        }
        Ok([grad_writes, grad_next_states].map(|grads| join(grads.into_iter().rev().collect(), 0)))
    }
}

/// `(I + lower)⁻¹` for a `lower` that is zero from its diagonal on.
///
/// Each round joins the inverses of neighbouring diagonal blocks. A series in powers of `lower` would
/// take as many products, but its terms cancel badly when keys repeat.
fn invert(lower: Tensor<4>) -> Result<Tensor<4>> {
    let shape @ [.., len] = lower.dims();
    let below = |block| below_blocks(len, block, &lower.device());
    let identity: Tensor<4> = 1.0 - below(1) - below(1).transpose();

    let mut inverse = identity.expand(shape) - lower.clone() * (below(1) - below(2));
    for round in 1..len.ilog2() {
        let between_blocks = lower.clone() * (below(1 << round) - below(2 << round));
        inverse = inverse.clone() - matmul(&matmul(&inverse, &between_blocks)?, &inverse)?;
    }
    Ok(inverse)
}

pub fn delta_rule(
    inputs: DeltaInputs,
    key_dim: usize,
    state: Option<Tensor<3>>,
) -> Result<DeltaOutput> {
    let chunks = Chunks::new(&inputs, key_dim)?;
    let scan = chunks.scan(state.map_or_else(|| chunks.zero_state(), Tensor::unsqueeze))?;
    let from_states = matmul(&chunks.inputs.q, &scan.states)? * chunks.state_decay.clone();
    let output = from_states + matmul(&chunks.scores, &scan.writes)?;
    Ok(DeltaOutput {
        output: chunks.chunking.join(output, &inputs.v),
        state: scan.last_state.flatten(0, 1),
    })
}

pub fn delta_rule_backward(
    inputs: DeltaInputs,
    key_dim: usize,
    grad_output: Tensor<3>,
) -> Result<DeltaInputs> {
    let chunks = Chunks::new(&inputs, key_dim)?;
    let Chunking { len, shape, .. } = chunks.chunking;
    let DeltaInputs { q, k, v, beta, .. } = &chunks.inputs;
    let Scan { states, writes, .. } = chunks.scan(chunks.zero_state())?;
    let grad_output = chunks.chunking.cut(grad_output, shape.value_dim);
    let [grad_writes, grad_next_states] = chunks.scan_backward(&grad_output)?;
    let row_dots = |a: &Tensor<4>, b: &Tensor<4>| times(a, b).sum_dim(3);

    // Back through the writes. `grad_scaled` is the gradient of β ⊙ errors.
    let errors = v.clone() - matmul(k, &states)? * chunks.state_decay.clone();
    let grad_scaled = matmul(&transposed(&chunks.inverse), &grad_writes)?;
    let grad_system = -matmul(&grad_scaled, &transposed(&writes))? * chunks.below_diagonal.clone();
    let grad_beta = row_dots(&grad_scaled, &errors) + row_dots(&grad_system, &chunks.overlaps);
    let grad_v = times(&grad_scaled, beta);
    let grad_overlaps = times(&grad_system, beta);
    let grad_scores = matmul(&grad_output, &transposed(&writes))?;

    // The products with the two states.
    let grad_q_by_state = matmul(&grad_output, &transposed(&states))? * chunks.state_decay.clone();
    let grad_k_by_state = -matmul(&grad_v, &transposed(&states))? * chunks.state_decay.clone();
    let grad_k_by_next =
        matmul(&writes, &transposed(&grad_next_states))? * chunks.decay_to_end.clone();

    // The gradient of a factor's logarithm is the factor times the factor's own gradient.
    let in_last_row = |row: Tensor<4>| place(row, 2, len - 1..len, len);
    let through_state =
        row_dots(&grad_next_states, &states).sum_dim(2) * chunks.chunk_decay.clone();
    let grad_log_f =
        row_dots(&grad_q_by_state, q) + row_dots(&grad_k_by_state, k) + in_last_row(through_state);
    let grad_log_d = times(&grad_scores, &chunks.scores)
        + times(&grad_overlaps, &chunks.overlaps)
        + in_last_row(row_dots(&grad_k_by_next, k).transpose());
    // Token `m`'s decay is a factor of `D[i, j]` if `j < m ≤ i`, and of `f[i]` if `m ≤ i`.
    let sum_from_each_row = |x: Tensor<4>| x.flip([2]).cumsum(2).flip([2]);
    let grad_log_decay = sum_from_each_row(grad_log_f)
        + row_dots(&sum_from_each_row(grad_log_d), &chunks.below_diagonal);

    // The products between tokens.
    let grad_qk = times(&grad_scores, &chunks.decay);
    let grad_kk = times(&grad_overlaps, &chunks.decay);
    let grad_q = grad_q_by_state + matmul(&grad_qk, k)?;
    let grad_k = grad_k_by_state
        + grad_k_by_next
        + matmul(&transposed(&grad_qk), q)?
        + matmul(&(transposed(&grad_kk) + grad_kk), k)?;

    let chunking = chunks.chunking;
    Ok(DeltaInputs {
        q: chunking.join(grad_q, &inputs.q),
        k: chunking.join(grad_k, &inputs.k),
        v: chunking.join(grad_v, &inputs.v),
        log_decay: chunking.join(grad_log_decay, &inputs.log_decay),
        beta: chunking.join(grad_beta, &inputs.beta),
    })
}
