//! Gradient clipping by the global norm, as PyTorch's `clip_grad_norm_`.

/// The factor that scales all gradients down to a norm of at most `max_norm`. A `max_norm` of 0
/// turns clipping off.
pub(crate) fn clip_scale(grad_norm: f64, max_norm: f64) -> f64 {
    if max_norm > 0.0 {
        // PyTorch adds the same 1e-6.
        (max_norm / (grad_norm + 1e-6)).min(1.0)
    } else {
        1.0
    }
}
