//! Self-attention.
//!
//! Heads are independent, so under tensor parallelism each rank attends with its own query heads
//! and needs no collective. The rank must hold the KV head of each of those query heads.
//! Under context parallelism the ranks divide those heads further, for the length of the call.

use ashloom_kernels::DropoutMask;

use super::dropout::Dropout;
use super::head_groups::align_kv_heads;
use super::score_terms::ScoreTerms;
use crate::kernels::Qkv;
use crate::ops::attention::{AttentionDropout, AttentionSettings, attention};
use crate::ops::attention_mask::Mask;
use crate::ops::cast::to_compute_dtype;
use crate::{Context, Result, Split, host};

/// Scaled dot-product attention, with grouped KV heads.
///
/// ```text
/// y = dropout(softmax(soft_cap(scale * q · kᵀ) + bias + mask)) · v
/// ```
///
/// The mask hides tokens of other documents, tokens outside the window, and by default later tokens.
/// Every option runs within the fused kernels, so memory stays linear in the length. During
/// generation the layer appends to the KV cache and attends to all of the cache. The layer has no
/// parameters: the projections around it are [`Linear`](super::Linear) layers.
///
/// # Shapes
/// - `q`: `[batch, seq, heads * head_dim]`
/// - `k`: `[batch, seq, kv_heads * head_dim]`, where `kv_heads` divides `heads`
/// - `v`: `[batch, seq, kv_heads * value_dim]`
/// - the result: `[batch, seq, heads * value_dim]`
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let heads = Axis::new("heads", 4).of_width(8);
/// let kv_heads = Axis::new("kv_heads", 2).of_width(8);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02));
/// let q_proj = linear.init(&scope.at("q_proj"), embed, heads);
/// let k_proj = linear.init(&scope.at("k_proj"), embed, kv_heads);
/// let v_proj = linear.init(&scope.at("v_proj"), embed, kv_heads);
/// let o_proj = linear.init(&scope.at("o_proj"), heads, embed);
/// let attention = nn::Attention::new();
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let [q, k, v] = nn::Linear::expand_all([&q_proj, &k_proj, &v_proj], x, ctx)?;
/// let attended = attention.forward(q, k, v, ctx)?;
/// let y = o_proj.contract(attended, ctx)?;
/// assert_eq!(y.dims(), [2, 4, 16]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[doc(
    alias = "scaled_dot_product_attention",
    alias = "flash_attention",
    alias = "GQA"
)]
pub struct Attention {
    scale: Option<f32>,
    soft_cap: Option<f32>,
    mask: Mask,
    window: Option<usize>,
    dropout: Dropout,
}

impl Attention {
    /// Attention to all earlier tokens, with a scale of `1 / sqrt(head_dim)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the scale of the scores, which must be positive.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    /// Bounds the scaled scores by `cap * tanh(score / cap)`, as Gemma 2 does.
    #[must_use]
    #[doc(alias = "attn_logit_softcapping")]
    pub fn with_soft_cap(self, cap: f32) -> Self {
        Self {
            soft_cap: Some(cap),
            ..self
        }
    }

    /// Lets a token also see the later tokens of its document, as in an encoder. Such a model cannot
    /// generate with a cache.
    #[must_use]
    #[doc(alias = "is_causal")]
    pub fn bidirectional(self) -> Self {
        Self {
            mask: Mask::Bidirectional,
            ..self
        }
    }

    /// Lets the tokens of each document's prompt see each other, as in a prefix language model. The
    /// prompt ends at the first position that has a target, and all that follows is causal.
    #[must_use]
    #[doc(alias = "prefix_lm")]
    pub fn with_bidirectional_prompt(self) -> Self {
        Self {
            mask: Mask::Prefix,
            ..self
        }
    }

    /// Lets a token see only tokens that are fewer than `window` positions away.
    #[must_use]
    #[doc(alias = "sliding_window")]
    pub fn with_window(self, window: usize) -> Self {
        Self {
            window: Some(window),
            ..self
        }
    }

    /// Applies `dropout` to the attention probabilities during training.
    #[must_use]
    pub fn with_dropout(self, dropout: Dropout) -> Self {
        Self { dropout, ..self }
    }

    /// Attends from the queries `q` to the keys `k` and the values `v`.
    ///
    /// # Shapes
    /// `q` and the result lie along the heads. `k` and `v` lie along the KV heads, whose number
    /// divides the number of heads. A key is as wide as a query, and the result as wide as a value.
    pub fn forward(&self, q: Split, k: Split, v: Split, ctx: &Context) -> Result<Split> {
        self.forward_with(q, k, v, ScoreTerms::new(), ctx)
    }

    /// [`Attention::forward`] with a bias on the scores, or with sinks.
    ///
    /// [`ScoreTerms`] has an example.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if the axes of `q`, `k` and `v` do not fit each other,
    /// if one of the `terms` has the wrong shape, if the scale, the soft cap or the window is not
    /// positive, or if bidirectional attention meets a generation cache.
    pub fn forward_with(
        &self,
        q: Split,
        k: Split,
        v: Split,
        terms: ScoreTerms,
        ctx: &Context,
    ) -> Result<Split> {
        let key_dim = q.axis.width();
        let value_dim = v.axis.width();
        k.check_axis(k.axis.of_width(key_dim), ctx)?;
        v.check_axis(k.axis.of_width(value_dim), ctx)?;
        for x in [&q, &k, &v] {
            x.check_positions("attention", ctx)?;
        }

        let scale = self.scale.unwrap_or((key_dim as f32).sqrt().recip());
        self.check(scale, ctx)?;
        let terms = terms.for_heads_of(&q, ctx)?;

        // The kernels have one size for all heads. Zeros change no product.
        let head_dim = key_dim.max(value_dim);
        let [q, k, v] = [q, k, v].map(|x| with_width(x, head_dim));

        let k = align_kv_heads(&q, k, ctx)?;
        let v = align_kv_heads(&q, v, ctx)?;
        let mut k = to_compute_dtype(ctx, k);
        let mut v = to_compute_dtype(ctx, v);
        if let Some(cache) = ctx.pass.cache {
            [k, v] = cache.borrow_mut().extend(ctx.next_site(), [k, v]);
        }

        let dropout = self.dropout.active_rate(ctx).map(|rate| AttentionDropout {
            mask: DropoutMask::new(rate),
            site: ctx.next_site(),
            heads: q.share(ctx).entries,
        });
        let settings = AttentionSettings {
            head_dim,
            scale,
            soft_cap: self.soft_cap,
            mask: self.mask,
            window: self.window,
            dropout,
        };

        let attended = q.apply(|q| {
            let q = to_compute_dtype(ctx, q);
            attention(ctx, Qkv { q, k, v }, terms, settings)
        })?;
        Ok(with_width(attended, value_dim))
    }

    fn check(&self, scale: f32, ctx: &Context) -> Result<()> {
        let is_positive = |number: f32| number > 0.0 && number.is_finite();
        if !is_positive(scale) || !self.soft_cap.is_none_or(is_positive) || self.window == Some(0) {
            let message =
                "attention needs a positive scale and soft cap, and a window of at least 1";
            return Err(ctx.model_error(message.into()));
        }
        if self.mask == Mask::Bidirectional && ctx.pass.cache.is_some() {
            let message = "bidirectional attention changes earlier tokens, so their keys cannot be cached; \
                           to generate, let `is_tokenwise` return false";
            return Err(ctx.model_error(message.into()));
        }
        Ok(())
    }
}

/// `x` with each entry cut to `width` values, or padded to them with zeros.
fn with_width(x: Split, width: usize) -> Split {
    let old_width = x.axis.width();
    if width == old_width {
        return x;
    }
    let axis = x.axis.of_width(width);
    let [batch, seq, values] = x.tensor.dims();
    let entries = values / old_width;

    let rows = x.tensor.reshape([batch * seq * entries, old_width]);
    let rows = if width < old_width {
        rows.narrow(1, 0, width)
    } else {
        host::place(rows, 1, 0..old_width, width)
    };
    Split {
        tensor: rows.reshape([batch, seq, entries * width]),
        axis,
    }
}
