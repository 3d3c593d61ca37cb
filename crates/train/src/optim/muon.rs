//! Muon: momentum whose update matrix is replaced by the nearest orthogonal matrix, roughly.
//!
//! Orthogonalizing mixes all values of a matrix, so Muon cannot work on a shard. It asks the engine
//! for whole parameters, and its result must be reproducible to the bit: every rank that computes
//! an update of the same matrix has to get the same weights.

use ashloom_core::{Error, Optimizer, Param, Result, StateSpec, Update, Updated};
use burn::Tensor;

/// `[a, b, c]` of the polynomial `a·s + b·s³ + c·s⁵`, which pushes a singular value `s` towards 1.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const NEWTON_SCHULZ_STEPS: usize = 5;

/// The usual root mean square of an AdamW update, which Muon's updates are scaled to match.
const ADAMW_RMS: f64 = 0.2;

/// Nesterov momentum, orthogonalized: PyTorch's `Muon` with `adjust_lr_fn="match_rms_adamw"`, in `f32`.
///
/// Muon is for matrices. Its updates have the size of AdamW's, so one learning rate serves both.
///
/// ```text
/// average   = momentum · average + (1 − momentum) · grad
/// direction = orthogonalize(momentum · average + (1 − momentum) · grad)
/// weight    = (1 − lr · weight_decay) · weight − lr · 0.2 · √max(rows, cols) · direction
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Muon {
    momentum: f64,
}

impl Muon {
    /// Muon with this momentum.
    pub fn new(momentum: f64) -> Self {
        Self { momentum }
    }
}

impl Default for Muon {
    fn default() -> Self {
        Self::new(0.95)
    }
}

impl Optimizer for Muon {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        vec![StateSpec::per_value("momentum")]
    }

    fn needs_whole(&self, _: &Param) -> bool {
        true
    }

    fn update(&self, update: Update) -> Result<Updated> {
        let Update {
            param,
            weight,
            gradient,
            mut state,
            lr,
            weight_decay,
            ..
        } = update;
        let (&[rows, cols], Some(average)) = (param.shape().as_slice(), state.pop()) else {
            return Err(Error::Config(format!(
                "Muon is for matrices, and `{}` is none; give it another optimizer",
                param.path()
            )));
        };

        // Nesterov momentum applies the moving average twice. Tensors are flat: [rows * cols].
        let weighted_grad = gradient.into_tensor() * (1.0 - self.momentum);
        let average = average * self.momentum + weighted_grad.clone();
        let nesterov = average.clone() * self.momentum + weighted_grad;

        // The Gram matrix is smaller for the orientation with fewer rows.
        let matrix = nesterov.reshape([rows, cols]);
        let orthogonal = if rows > cols {
            orthogonalize(matrix.transpose()).transpose()
        } else {
            orthogonalize(matrix)
        };

        let step_size = lr * ADAMW_RMS * (rows.max(cols) as f64).sqrt();
        let decayed_weight = weight * (1.0 - lr * weight_decay);
        let direction = orthogonal.reshape([rows * cols]);
        Ok((decayed_weight - direction * step_size, vec![average]))
    }
}

/// Newton-Schulz iterations on a `[rows, cols]` matrix with `rows <= cols`.
fn orthogonalize(matrix: Tensor<2>) -> Tensor<2> {
    let [a, b, c] = COEFFICIENTS;

    // Dividing by the Frobenius norm brings every singular value to at most 1. The sum goes row by
    // row, because Burn's sum over a whole large tensor is not reproducible.
    let row_squares = (matrix.clone() * matrix.clone()).sum_dim(1); // [rows, 1]
    let norm = row_squares.sum_dim(0).sqrt().clamp_min(1e-7); // [1, 1]
    let mut x = matrix / norm;

    for _ in 0..NEWTON_SCHULZ_STEPS {
        // X ← (c·G² + b·G)·X + a·X, where G = X·Xᵀ.
        let gram = x.clone().matmul(x.clone().transpose()); // [rows, rows]
        let polynomial = gram.clone().matmul(gram.clone()) * c + gram * b; // [rows, rows]
        x = polynomial.matmul(x.clone()) + x * a; // [rows, cols]
    }
    x
}
