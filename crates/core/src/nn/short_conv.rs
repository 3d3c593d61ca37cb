//! The short causal convolution that comes before linear attention.
//!
//! Channels are independent, so under tensor parallelism each rank convolves its own. Under context
//! parallelism a rank borrows the few tokens before its shard.

use crate::ops::linear::add_bias;
use crate::ops::short_conv::short_conv;
use crate::param::{Fused, FusedSlot};
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Init, Param, Result, Scope, Split};

/// The time of a convolution grows with its taps, and it is meant for a handful.
const MOST_TAPS: usize = 64;

/// How [`ShortConv`] layers are made.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ShortConvConfig {
    taps: usize,
    init: Init,
    bias: bool,
}

impl ShortConvConfig {
    /// A convolution over a token and the `kernel_size - 1` before it, at most 64 in all, with weights
    /// drawn by `init` and no bias.
    pub fn new(kernel_size: usize, init: Init) -> Self {
        Self {
            taps: kernel_size,
            init,
            bias: false,
        }
    }

    /// Whether to add a bias, which starts as zeros.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Declares `weight`, and `bias` if there is one.
    pub fn init(&self, scope: &Scope, channels: Axis) -> ShortConv {
        self.declare(scope, channels, |_| None)
    }

    /// Declares several layers whose published weights are one tensor, as
    /// [`LinearConfig::init_fused`](super::LinearConfig::init_fused) does.
    pub fn init_fused<const N: usize>(
        &self,
        scope: &Scope,
        channels: [(&str, Axis); N],
    ) -> [ShortConv; N] {
        FusedSlot::of_each(channels).map(|(name, channels, slot)| {
            self.declare(&scope.at(name), channels, |param_name| {
                Some(slot.within(scope.path_of(param_name), 0))
            })
        })
    }

    fn declare(
        &self,
        scope: &Scope,
        channels: Axis,
        fused: impl Fn(&str) -> Option<Fused>,
    ) -> ShortConv {
        if !(1..=MOST_TAPS).contains(&self.taps) {
            scope.refuse(format!(
                "a short convolution cannot have a kernel of {} tokens; give 1 to {MOST_TAPS}",
                self.taps
            ));
        }
        let axes = [
            channels,
            Axis::new("in_channel", 1),
            Axis::new("taps", self.taps),
        ];
        ShortConv {
            weight: scope.declare("weight", &axes, self.init, fused("weight")),
            bias: self
                .bias
                .then(|| scope.declare("bias", &[channels], Init::Constant(0.0), fused("bias"))),
        }
    }
}

/// A causal convolution along the sequence, of each channel on its own, made by a [`ShortConvConfig`].
///
/// ```text
/// y[t] = Σ weight[tap] * x[t - (kernel_size - 1) + tap] + bias
/// ```
///
/// It starts anew at each document, and during generation it keeps the last tokens in the cache. A
/// block that uses it is still [tokenwise](crate::Block::is_tokenwise).
///
/// # Shapes
/// `[batch, seq, channels]`, unchanged. `weight` is `[channels, 1, kernel_size]`, as in PyTorch's
/// `Conv1d` with a group for each channel.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let heads = Axis::new("heads", 2).of_width(8);
/// let k_proj = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("k_proj"), Axis::new("embed", 16), heads);
/// let k_conv = nn::ShortConvConfig::new(4, Init::Uniform(0.5)).init(&scope.at("k_conv1d"), heads);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let k = nn::silu(k_conv.forward(k_proj.expand(x, ctx)?, ctx)?, ctx)?;
/// assert_eq!(k.axis(), heads);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(
    alias = "causal_conv1d",
    alias = "ShortConvolution",
    alias = "token_shift"
)]
pub struct ShortConv {
    weight: Param,
    bias: Option<Param>,
}

impl ShortConv {
    /// Convolves `x`, which must lie along the layer's channels.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` lies along another axis, or holds the rows of
    /// an expert, which have no positions.
    pub fn forward(&self, x: Split, ctx: &Context) -> Result<Split> {
        x.check_axis(self.weight.axes()[0], ctx)?;
        x.check_positions("a convolution", ctx)?;
        x.apply(|x| {
            let y = short_conv(ctx, x, &self.weight)?;
            add_bias(ctx, y, self.bias.as_ref(), GradientPlacement::Partial)
        })
    }
}
