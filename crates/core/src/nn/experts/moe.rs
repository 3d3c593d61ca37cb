//! The usual expert layer: a router, SwiGLU experts, and perhaps shared experts.

use burn::Tensor;

use super::linear::{ExpertLinear, Experts};
use super::router::{Router, RouterConfig};
use crate::nn::activation::swiglu;
use crate::nn::linear::{Linear, LinearConfig};
use crate::{Axis, Context, Init, Result, Scope};

/// How a [`Moe`] layer is made.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MoeConfig {
    linear: LinearConfig,
    router: RouterConfig,
    shared_mlp: Option<Axis>,
}

impl MoeConfig {
    /// Experts whose weights `init` draws, with this router.
    pub fn new(init: Init, router: RouterConfig) -> Self {
        Self {
            linear: LinearConfig::new(init),
            router,
            shared_mlp: None,
        }
    }

    /// Adds an MLP along `mlp` that every token goes through. Several shared experts are one MLP
    /// of their summed width.
    pub fn with_shared_experts(self, mlp: Axis) -> Self {
        Self {
            shared_mlp: Some(mlp),
            ..self
        }
    }

    /// Declares `gate`, `experts` and any `shared_experts`, with transformers' names. `mlp` is the
    /// hidden axis of one expert.
    pub fn init(&self, scope: &Scope, embed: Axis, experts: Experts, mlp: Axis) -> Moe {
        let router = self.router.init(&scope.at("gate"), embed, experts);

        let routed = scope.at("experts");
        let outputs = [("gate_proj", mlp), ("up_proj", mlp)];
        let gate_up_proj =
            self.linear
                .init_experts_fused(&routed, "gate_up_proj", experts, embed, outputs);
        let down_proj = self
            .linear
            .init_experts(&routed, "down_proj", experts, mlp, embed);

        let shared = scope.at("shared_experts");
        let shared_experts = self.shared_mlp.map(|mlp| SharedExperts {
            gate_up_proj: ["gate_proj", "up_proj"]
                .map(|name| self.linear.init(&shared.at(name), embed, mlp)),
            down_proj: self.linear.init(&shared.at("down_proj"), mlp, embed),
        });
        Moe {
            router,
            gate_up_proj,
            down_proj,
            shared_experts,
        }
    }
}

/// A mixture of SwiGLU experts, which takes the place of a block's MLP.
///
/// ```text
/// expertₑ(x) = downₑ(silu(gateₑ(x)) * upₑ(x))
/// y = Σ weightₑ * expertₑ(x) over the token's chosen experts, plus shared(x)
/// ```
///
/// # Shapes
/// `[batch, seq, embed]`, unchanged.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let init = Init::Normal(0.02);
/// let router = nn::RouterConfig::softmax(init).with_normalization(true).with_balance_loss(0.01);
/// let experts = nn::Experts::new(scope, 8, 2);
/// let moe = nn::MoeConfig::new(init, router)
///     .init(&scope.at("mlp"), Axis::new("embed", 16), experts, Axis::new("mlp", 32));
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// assert_eq!(moe.forward(x, ctx)?.dims(), [2, 4, 16]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(
    alias = "MixtureOfExperts",
    alias = "SparseMoeBlock",
    alias = "MoELayer"
)]
pub struct Moe {
    router: Router,
    gate_up_proj: [ExpertLinear; 2],
    down_proj: ExpertLinear,
    shared_experts: Option<SharedExperts>,
}

#[derive(Clone, Debug)]
struct SharedExperts {
    gate_up_proj: [Linear; 2],
    down_proj: Linear,
}

impl Moe {
    /// Routes each token of `x`, applies its experts, and adds the router's losses.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` is not `[batch, seq, embed]`.
    // ANCHOR: forward
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let routing = self.router.forward(x.clone(), ctx)?;
        let tokens = routing.dispatch(x.clone(), ctx)?;
        let [gate, up] = tokens.expand_all(self.gate_up_proj.each_ref(), ctx)?; // each [rows, mlp]
        let hidden = swiglu(gate, up, ctx)?; // [rows, mlp]
        let routed = tokens.contract(&self.down_proj, hidden, ctx)?; // [batch, seq, embed]

        match &self.shared_experts {
            Some(shared) => Ok(routed + shared.forward(x, ctx)?),
            None => Ok(routed),
        }
    }
    // ANCHOR_END: forward
}

impl SharedExperts {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [gate, up] = Linear::expand_all(self.gate_up_proj.each_ref(), x, ctx)?;
        self.down_proj.contract(swiglu(gate, up, ctx)?, ctx)
    }
}
