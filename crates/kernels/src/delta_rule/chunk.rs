//! One chunk of one head, in matrix products.
//!
//! Let `S` be the state before the chunk. `D[i][j]` is how much of token `j` is left at token `i`, and
//! `f[i]` how much of `S`. The rows of `U` are what the tokens write into the state:
//!
//! ```text
//! R = V − f ⊙ K·S                   what the old state fails to predict
//! G = D ⊙ K·Kᵀ below the diagonal   how earlier writes change a prediction
//! U = (I + β ⊙ G)⁻¹ · (β ⊙ R)
//! O = f ⊙ Q·S + (D ⊙ Q·Kᵀ) · U
//! S' = f[last] · S + (D[last] ⊙ K)ᵀ · U
//! ```

use super::tile::Tile;
use crate::Cpu;

/// Smaller factors count as zero. Their products would turn subnormal, which is very slow on x86.
const NEGLIGIBLE: f32 = 1e-18;

fn flushed(factor: f32) -> f32 {
    if factor.abs() < NEGLIGIBLE {
        0.0
    } else {
        factor
    }
}

/// The inputs of a chunk with a row or a value for each token, or their gradients.
pub(super) struct Tokens {
    pub q: Tile,
    pub k: Tile,
    pub v: Tile,
    pub log_decay: Vec<f32>,
    pub beta: Vec<f32>,
}

/// A chunk whose writes are known.
pub(super) struct Chunk {
    cpu: Cpu,
    tokens: Tokens,
    /// `S`, `[key_dim, value_dim]`.
    state: Tile,
    /// `D`, `[tokens, tokens]`.
    decay: Tile,
    /// `f`.
    state_decay: Vec<f32>,
    /// `R`, `[tokens, value_dim]`.
    errors: Tile,
    /// `G`, `[tokens, tokens]`.
    overlaps: Tile,
    /// `(I + β ⊙ G)⁻¹`.
    inverse: Tile,
    /// `U`, `[tokens, value_dim]`.
    writes: Tile,
}

impl Chunk {
    pub(super) fn new(cpu: Cpu, tokens: Tokens, state: Tile) -> Self {
        let Tokens { k, v, beta, .. } = &tokens;
        let (decay, state_decay) = decays(cpu, &tokens.log_decay);

        let errors = Tile::product(cpu, k.view(), state.view())
            .scale_rows(|token| state_decay[token])
            .zip_with(v, |predicted, value| value - predicted);
        let overlaps = Tile::product(cpu, k.view(), k.transposed())
            .zip_with(&decay, |overlap, decay| overlap * decay)
            .below_diagonal();
        let inverse = invert(cpu, &overlaps, beta);
        let scaled_errors = errors.clone().scale_rows(|token| beta[token]);
        let writes = Tile::product(cpu, inverse.view(), scaled_errors.view());
        Self {
            cpu,
            tokens,
            state,
            decay,
            state_decay,
            errors,
            overlaps,
            inverse,
            writes,
        }
    }

    fn last(&self) -> usize {
        self.state_decay.len() - 1
    }

    /// `D ⊙ Q·Kᵀ`.
    fn scores(&self) -> Tile {
        Tile::product(self.cpu, self.tokens.q.view(), self.tokens.k.transposed())
            .zip_with(&self.decay, |score, decay| score * decay)
    }

    /// `D[last] ⊙ K`.
    fn keys_at_end(&self) -> Tile {
        self.tokens
            .k
            .clone()
            .scale_rows(|token| self.decay[self.last()][token])
    }

    /// `O`.
    pub(super) fn output(&self) -> Tile {
        Tile::product(self.cpu, self.tokens.q.view(), self.state.view())
            .scale_rows(|token| self.state_decay[token])
            .plus_product(self.scores().view(), self.writes.view())
    }

    /// `S'`.
    pub(super) fn next_state(&self) -> Tile {
        let kept = self
            .state
            .clone()
            .scale_rows(|_| self.state_decay[self.last()]);
        kept.plus_product(self.keys_at_end().transposed(), self.writes.view())
    }

    /// From the gradients of `O` and `S'`, those of the tokens and of `S`.
    pub(super) fn backward(self, grad_output: Tile, grad_next_state: Tile) -> (Tokens, Tile) {
        let cpu = self.cpu;
        let last = self.last();
        let Tokens { q, k, beta, .. } = &self.tokens;
        let scores = self.scores();

        // Back through the writes. `grad_scaled` is the gradient of β ⊙ R.
        let grad_writes = Tile::product(cpu, scores.transposed(), grad_output.view())
            .plus_product(self.keys_at_end().view(), grad_next_state.view());
        let grad_scaled = Tile::product(cpu, self.inverse.transposed(), grad_writes.view());
        let grad_system = Tile::product(cpu, grad_scaled.view(), self.writes.transposed())
            .scale_rows(|_| -1.0)
            .below_diagonal();
        let grad_beta = sum_of(
            grad_scaled.row_dots(&self.errors),
            grad_system.row_dots(&self.overlaps),
        );
        let grad_v = grad_scaled.scale_rows(|token| beta[token]);
        let grad_overlaps = grad_system.scale_rows(|token| beta[token]);
        let grad_scores = Tile::product(cpu, grad_output.view(), self.writes.transposed());

        // The products with the two states.
        let grad_read = grad_output.scale_rows(|token| self.state_decay[token]); // of Q·S
        let grad_predicted = grad_v.clone().scale_rows(|token| -self.state_decay[token]); // of K·S
        let grad_q_by_state = Tile::product(cpu, grad_read.view(), self.state.transposed());
        let grad_k_by_state = Tile::product(cpu, grad_predicted.view(), self.state.transposed());
        let grad_k_by_next = Tile::product(cpu, self.writes.view(), grad_next_state.transposed())
            .scale_rows(|token| self.decay[last][token]);

        // The gradient of a factor's logarithm is the factor times the factor's own gradient.
        let mut grad_log_f = sum_of(grad_q_by_state.row_dots(q), grad_k_by_state.row_dots(k));
        let through_state: f32 = grad_next_state.row_dots(&self.state).iter().sum();
        grad_log_f[last] += self.state_decay[last] * through_state;
        let through_overlaps = grad_overlaps.clone().zip_with(&self.overlaps, |a, b| a * b);
        let mut grad_log_d = scores
            .zip_with(&grad_scores, |a, b| a * b)
            .zip_with(&through_overlaps, |a, b| a + b);
        for (sum, term) in grad_log_d[last].iter_mut().zip(grad_k_by_next.row_dots(k)) {
            *sum += term;
        }

        // The products between tokens.
        let grad_qk = grad_scores.zip_with(&self.decay, |a, b| a * b);
        let grad_kk = grad_overlaps.zip_with(&self.decay, |a, b| a * b);
        let grad_q = grad_q_by_state.plus_product(grad_qk.view(), k.view());
        let grad_k = grad_k_by_state
            .zip_with(&grad_k_by_next, |a, b| a + b)
            .plus_product(grad_qk.transposed(), q.view())
            .plus_product(grad_kk.view(), k.view())
            .plus_product(grad_kk.transposed(), k.view());

        let grad_state = grad_next_state
            .scale_rows(|_| self.state_decay[last])
            .plus_product(q.transposed(), grad_read.view())
            .plus_product(k.transposed(), grad_predicted.view());
        let grads = Tokens {
            q: grad_q,
            k: grad_k,
            v: grad_v,
            log_decay: decays_backward(&grad_log_d, &grad_log_f),
            beta: grad_beta,
        };
        (grads, grad_state)
    }
}

fn sum_of(a: Vec<f32>, b: Vec<f32>) -> Vec<f32> {
    a.into_iter().zip(b).map(|(a, b)| a + b).collect()
}

/// `D` and `f`. They are running products: differences of running sums would lose the small
/// logarithms beside a large one.
fn decays(cpu: Cpu, log_decay: &[f32]) -> (Tile, Vec<f32>) {
    let len = log_decay.len();
    let mut decay = Tile::zeros(cpu, len, len);
    let mut state_decay = Vec::with_capacity(len);
    let mut left_of_tokens = Vec::with_capacity(len);
    let mut left_of_state = 1.0;
    for (token, log_decay) in log_decay.iter().enumerate() {
        let factor = flushed(log_decay.exp());
        for left in &mut left_of_tokens {
            *left = flushed(*left * factor);
        }
        left_of_tokens.push(1.0);
        decay[token][..=token].copy_from_slice(&left_of_tokens);
        left_of_state = flushed(left_of_state * factor);
        state_decay.push(left_of_state);
    }
    (decay, state_decay)
}

/// Token `m`'s decay is a factor of `D[i][j]` if `j < m ≤ i`, and of `f[i]` if `m ≤ i`.
fn decays_backward(grad_log_d: &Tile, grad_log_f: &[f32]) -> Vec<f32> {
    let mut grads = vec![0.0; grad_log_f.len()];
    for (token, &of_state) in grad_log_f.iter().enumerate() {
        let mut sum = of_state;
        for (grad, of_pair) in grads[..=token].iter_mut().zip(&grad_log_d[token]) {
            *grad += sum;
            sum += of_pair;
        }
    }
    grads
}

/// `(I + β ⊙ G)⁻¹` by forward substitution, for a `G` that is zero from its diagonal on.
fn invert(cpu: Cpu, overlaps: &Tile, beta: &[f32]) -> Tile {
    let len = beta.len();
    let mut inverse = Tile::zeros(cpu, len, len);
    for token in 0..len {
        let (earlier_rows, rest) = inverse.values.split_at_mut(token * len);
        let row = &mut rest[..=token];
        for (earlier_row, overlap) in earlier_rows.chunks_exact(len).zip(&overlaps[token]) {
            let factor = flushed(beta[token] * overlap);
            for (value, earlier) in row.iter_mut().zip(earlier_row) {
                *value -= factor * earlier;
            }
        }
        for value in row.iter_mut() {
            *value = flushed(*value);
        }
        row[token] = 1.0;
    }
    inverse
}
