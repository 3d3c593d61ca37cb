use ashloom_core::{Error, Optimizer, Param, Result, StateSpec, Update, Updated};
use burn::Tensor;

/// The quintic that pushes singular values towards 1, and how often it is applied.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 5;

/// Nesterov momentum, orthogonalized: PyTorch's `Muon` with `adjust_lr_fn="match_rms_adamw"`, in `f32`.
///
/// It is for matrices. That scaling gives its updates the size of AdamW's, so one learning rate serves both.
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
        let fresh = gradient.into_tensor() * (1.0 - self.momentum);
        let average = average * self.momentum + fresh.clone();
        let direction = (average.clone() * self.momentum + fresh).reshape([rows, cols]);
        let direction = if rows > cols {
            orthogonalize(direction.transpose()).transpose()
        } else {
            orthogonalize(direction)
        };
        let step = lr * 0.2 * (rows.max(cols) as f64).sqrt();
        Ok((
            weight * (1.0 - lr * weight_decay) - direction.reshape([rows * cols]) * step,
            vec![average],
        ))
    }
}

/// Newton-Schulz iterations on a matrix with no more rows than columns.
fn orthogonalize(x: Tensor<2>) -> Tensor<2> {
    let [a, b, c] = COEFFICIENTS;
    // By rows first: Burn's sum over a whole large tensor is not reproducible.
    let norm = (x.clone() * x.clone())
        .sum_dim(1)
        .sum_dim(0)
        .sqrt()
        .clamp_min(1e-7);
    (0..ITERATIONS).fold(x / norm, |x, _| {
        let gram = x.clone().matmul(x.clone().transpose());
        (gram.clone().matmul(gram.clone()) * c + gram * b).matmul(x.clone()) + x * a
    })
}
