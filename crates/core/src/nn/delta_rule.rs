//! The gated delta rule, the linear attention of Gated DeltaNet.
//!
//! Heads are independent, so tensor and context parallelism divide them as they do in attention.

use super::head_groups::align_kv_heads;
use crate::kernels::DeltaInputs;
use crate::ops::cast::{to_compute_dtype, to_f32};
use crate::ops::delta_rule::delta_rule;
use crate::ops::norm::l2_normalize;
use crate::{Context, Result, Split};

/// Added to a query's or key's squared length, as in flash-linear-attention.
const NORM_EPS: f32 = 1e-6;

/// The logarithm of a decay that leaves nothing of the state. It is finite, so its products with zero are zero.
const FORGET_ALL: f32 = -1e4;

/// How much each token forgets and writes. Both lie along the value heads, with one value for each.
#[derive(Clone, Debug)]
pub struct DeltaGates {
    log_decay: Split,
    beta: Split,
}

impl DeltaGates {
    /// `log_decay` should be at most 0, and `beta` between 0 and 2.
    pub fn new(log_decay: Split, beta: Split) -> Self {
        Self { log_decay, beta }
    }
}

/// Linear attention by the gated delta rule. Each value head has a state `S`, `[key_dim, value_dim]`,
/// and each token in turn does this:
///
/// ```text
/// S = S * exp(log_decay)
/// S = S + beta * k · (v - Sᵀ·k)ᵀ
/// y = scale * Sᵀ·q
/// ```
///
/// Training goes through chunks of tokens, in matrix products, so time and memory are linear in the
/// length. The state starts as zeros at each document, and during generation it is kept in the cache.
/// A block that uses the layer is still [tokenwise](crate::Block::is_tokenwise).
///
/// # Shapes
/// - `q`, `k`: `[batch, seq, kv_heads * key_dim]`, where `kv_heads` divides `heads`
/// - `v` and the result: `[batch, seq, heads * value_dim]`
/// - the gates: `[batch, seq, heads]`
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # use burn::tensor::activation::{log_sigmoid, sigmoid};
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let heads = Axis::new("heads", 2).of_width(8);
/// let linear = |name, output| nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at(name), embed, output);
/// let [q_proj, k_proj, v_proj] = ["q_proj", "k_proj", "v_proj"].map(|name| linear(name, heads));
/// let [a_proj, b_proj] = ["a_proj", "b_proj"].map(|name| linear(name, heads.of_width(1)));
/// let delta_rule = nn::DeltaRule::new().with_qk_l2_norm();
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let [q, k, v, a, b] = nn::Linear::expand_all([&q_proj, &k_proj, &v_proj, &a_proj, &b_proj], x, ctx)?;
/// let gates = nn::DeltaGates::new(a.map(&[], ctx, log_sigmoid)?, b.map(&[], ctx, sigmoid)?);
/// assert_eq!(delta_rule.forward(q, k, v, gates, ctx)?.axis(), heads);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[doc(
    alias = "GatedDeltaNet",
    alias = "chunk_gated_delta_rule",
    alias = "linear_attention"
)]
pub struct DeltaRule {
    scale: Option<f32>,
    normalizes_qk: bool,
}

impl DeltaRule {
    /// The rule with a scale of `1 / sqrt(key_dim)`. The state stays bounded only if the keys have at
    /// most unit length.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the scale of the result.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    /// First gives each query and key unit length, as `x / sqrt(Σ x² + 1e-6)`.
    #[must_use]
    #[doc(alias = "use_qk_l2norm_in_kernel")]
    pub fn with_qk_l2_norm(self) -> Self {
        Self {
            normalizes_qk: true,
            ..self
        }
    }

    /// Writes the values `v` under the keys `k`, and reads with the queries `q`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if the inputs do not have the shapes that
    /// [`DeltaRule`] lists, or if they are the rows of an expert, which have no positions.
    pub fn forward(
        &self,
        q: Split,
        k: Split,
        v: Split,
        gates: DeltaGates,
        ctx: &Context,
    ) -> Result<Split> {
        let DeltaGates { log_decay, beta } = gates;
        q.check_axis(k.axis, ctx)?;
        log_decay.check_axis(v.axis.of_width(1), ctx)?;
        beta.check_axis(v.axis.of_width(1), ctx)?;
        for x in [&q, &k, &v, &log_decay, &beta] {
            x.check_positions("the delta rule", ctx)?;
        }

        let key_dim = k.axis.width();
        let scale = self.scale.unwrap_or((key_dim as f32).sqrt().recip());
        let mut q = align_kv_heads(&v, q, ctx)?;
        let mut k = align_kv_heads(&v, k, ctx)?;
        if self.normalizes_qk {
            q = l2_normalize(ctx, q, key_dim, scale, NORM_EPS)?;
            k = l2_normalize(ctx, k, key_dim, 1.0, NORM_EPS)?;
        } else {
            q = q * scale;
        }

        // A document's first token forgets everything, so the kernels need not know about documents.
        let log_decay = to_f32(log_decay.tensor);
        let is_first = ctx.positions_at(ctx.context_positions()).equal_elem(0);
        let is_first = is_first.unsqueeze_dim::<3>(2).expand(log_decay.dims());
        let log_decay = log_decay
            .clamp_min(FORGET_ALL)
            .mask_fill(is_first, FORGET_ALL);

        v.apply(|v| {
            let inputs = DeltaInputs {
                q: to_compute_dtype(ctx, q),
                k: to_compute_dtype(ctx, k),
                v: to_compute_dtype(ctx, v),
                log_decay,
                beta: to_f32(beta.tensor),
            };
            delta_rule(ctx, inputs, key_dim)
        })
    }
}
