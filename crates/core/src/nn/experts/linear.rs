//! Declaring experts and their weights.

use crate::nn::linear::LinearConfig;
use crate::param::{FusedSlot, Role};
use crate::{Axis, Init, Param, Scope};

const MOST_EXPERTS: usize = 1 << 16;

/// The experts of one layer: how many there are, and how many of them each token uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    count: usize,
    per_token: usize,
}

impl Experts {
    /// `count` experts, at most 65,536, of which each token uses `per_token`.
    pub fn new(scope: &Scope, count: usize, per_token: usize) -> Self {
        if count > MOST_EXPERTS || !(1..=count).contains(&per_token) {
            scope.refuse(format!(
                "a token cannot use {per_token} of {count} experts; give 1 to {MOST_EXPERTS} experts, \
                 and let a token use at least 1 and at most all of them"
            ));
        }
        Self { count, per_token }
    }

    /// The axis `experts`, with an entry for each expert.
    pub fn axis(self) -> Axis {
        Axis::new("experts", self.count)
    }

    /// The number of experts.
    pub fn count(self) -> usize {
        self.count
    }

    /// How many experts each token uses.
    #[doc(alias = "top_k", alias = "num_experts_per_tok")]
    pub fn per_token(self) -> usize {
        self.per_token
    }
}

/// A linear layer for each expert, made by [`LinearConfig::init_experts`] and applied by
/// [`Dispatched`](super::Dispatched).
///
/// The weight is one parameter, `[experts, output, input]`. Expert parallelism cuts its first axis,
/// and tensor parallelism may cut another. A bias is `[experts, output]`.
#[derive(Clone, Debug)]
#[doc(alias = "GroupedLinear")]
pub struct ExpertLinear {
    pub(super) weight: Param,
    pub(super) bias: Option<Param>,
    pub(super) experts: Experts,
    pub(super) input: Axis,
    pub(super) output: Axis,
    pub(super) input_first: bool,
}

impl LinearConfig {
    /// Declares the weights of one layer for each expert, as the parameter `name`, and any bias as
    /// `<name>_bias`.
    ///
    /// Published files may hold them as that one tensor, or as `<scope>.<expert>.<name>.weight`.
    pub fn init_experts(
        &self,
        scope: &Scope,
        name: &str,
        experts: Experts,
        input: Axis,
        output: Axis,
    ) -> ExpertLinear {
        self.declare_experts(scope, name, experts, [input, output], None)
    }

    /// [`LinearConfig::init_experts`] for several layers on one input. Where published files stack
    /// the experts, they join these layers along the output, in the tensor `fused_name`.
    pub fn init_experts_fused<const N: usize>(
        &self,
        scope: &Scope,
        fused_name: &str,
        experts: Experts,
        input: Axis,
        outputs: [(&str, Axis); N],
    ) -> [ExpertLinear; N] {
        FusedSlot::of_each(outputs).map(|(name, output, slot)| {
            self.declare_experts(
                scope,
                name,
                experts,
                [input, output],
                Some((fused_name, slot)),
            )
        })
    }

    fn declare_experts(
        &self,
        scope: &Scope,
        name: &str,
        experts: Experts,
        [input, output]: [Axis; 2],
        fused: Option<(&str, FusedSlot)>,
    ) -> ExpertLinear {
        let axes = if self.input_first {
            [experts.axis(), input, output]
        } else {
            [experts.axis(), output, input]
        };
        let role = Role::Experts {
            per_token: experts.per_token,
        };
        let declare = |suffix: &str, axes: &[Axis], init, output_dim| {
            let fused =
                fused.map(|(tensor, slot)| slot.within(scope.path_of(tensor) + suffix, output_dim));
            scope.declare_as(role, &format!("{name}{suffix}"), axes, init, fused)
        };
        ExpertLinear {
            weight: declare("", &axes, self.init, if self.input_first { 2 } else { 1 })
                .multiplied(),
            bias: self
                .bias
                .then(|| declare("_bias", &[experts.axis(), output], Init::Constant(0.0), 1)),
            experts,
            input,
            output,
            input_first: self.input_first,
        }
    }
}
