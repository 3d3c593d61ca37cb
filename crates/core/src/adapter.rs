//! Low-rank adapters (LoRA), added to a finished model with no change to its code.
//!
//! ```text
//! y = x · Wᵀ + scale · dropout(x) · Aᵀ · Bᵀ
//! ```
//!
//! `A` is `[rank, input]` and `B` is `[output, rank]`. They are ordinary parameters of the parts that use `W`,
//! along `W`'s own axes. So tensor parallelism cuts one factor as it cuts `W` and copies the other, and the
//! product joins `W`'s before any collective.
//!
//! Layers that published files fuse into one tensor are one layer to PEFT. They share `A`, and each has its
//! own rows of `B`.

use std::cell::RefCell;
use std::collections::BTreeMap;

pub use crate::factors::{Adapter, AdapterSpec};
use crate::param::Fused;
use crate::scope::Declarations;
use crate::{Axis, Init, Model, Param, Result, Scope};

/// The end of the path of an adapter's first factor. The start is its layer's name.
pub const A_SUFFIX: &str = ".lora_A.weight";
/// The end of the path of an adapter's second factor.
pub const B_SUFFIX: &str = ".lora_B.weight";

impl Param {
    /// Whether the parameter is a factor of a low-rank adapter.
    pub fn is_adapter(&self) -> bool {
        self.path().ends_with(A_SUFFIX) || self.path().ends_with(B_SUFFIX)
    }

    /// The name that PEFT knows this weight's layer by, if the layer can take an adapter.
    #[doc(hidden)]
    pub fn layer_name(&self) -> Option<&str> {
        self.usage.linear.get()?;
        let (name, _) = self.published_as();
        name.strip_suffix(".weight")
    }

    /// Whether the parameter is the table of an embedding or of an output layer.
    #[doc(hidden)]
    pub fn is_table(&self) -> bool {
        self.usage
            .linear
            .get()
            .is_some_and(|linear| linear.is_table)
    }

    /// Whether the parameter is a linear layer's weight that is stored `[input, output]`.
    #[doc(hidden)]
    pub fn is_input_first(&self) -> bool {
        self.usage
            .linear
            .get()
            .is_some_and(|linear| linear.input_first)
    }
}

impl Model {
    /// The same model with an adapter on each layer that `specs` names. Of its other parameters, only those
    /// that `is_trained_whole` accepts are trained unless a run says otherwise.
    #[doc(hidden)]
    pub fn with_adapters(
        mut self,
        specs: &BTreeMap<String, AdapterSpec>,
        is_trained_whole: impl Fn(&Param) -> bool,
    ) -> Result<Self> {
        let own_params = self.params.clone();
        let declarations = RefCell::new(Declarations::of(std::mem::take(&mut self.params)));
        for part in &mut self.parts {
            for &index in &part.params {
                let weight = &own_params[index];
                if let Some(layer) = weight.layer_name()
                    && let Some(&spec) = specs.get(layer)
                {
                    let adapter = declare(&Scope::root(&declarations), layer, weight, spec);
                    part.adapters.insert(index, adapter);
                }
            }
            // The factors come after all other parameters, so the list stays in order.
            let factors = std::mem::take(&mut declarations.borrow_mut().in_part);
            part.params.extend(factors);
        }

        let declarations = declarations.into_inner();
        if let Some(mistake) = declarations.mistake {
            return Err(mistake);
        }
        self.params = declarations.params;
        let is_frozen = |param: &Param| !param.is_adapter() && !is_trained_whole(param);
        self.frozen_by_adapters = self.params.iter().map(is_frozen).collect();
        Ok(self)
    }

    /// Whether the model has adapters that are trained in place of `param`.
    #[doc(hidden)]
    pub fn is_frozen_by_adapters(&self, param: &Param) -> bool {
        self.frozen_by_adapters.get(param.index()) == Some(&true)
    }

    /// The adapter of each weight that has one, by the weight's index.
    #[doc(hidden)]
    pub fn adapters(&self) -> BTreeMap<usize, &Adapter> {
        let by_part = self.parts.iter().flat_map(|part| &part.adapters);
        by_part
            .map(|(&weight, adapter)| (weight, adapter))
            .collect()
    }
}

/// Declares the factors as PEFT starts them: `A` as any linear layer, and `B` as zeros.
fn declare(root: &Scope, layer: &str, weight: &Param, spec: AdapterSpec) -> Adapter {
    let (input, output) = match weight.is_input_first() {
        true => (weight.axes()[0], weight.axes()[1]),
        false => (weight.axes()[1], weight.axes()[0]),
    };
    let rank = Axis::new("lora_rank", spec.rank);
    let scope = root.shared();

    let bound = (input.values() as f32).sqrt().recip();
    let a = scope.param(
        &format!("{layer}{A_SUFFIX}"),
        &[rank, input],
        Init::Uniform(bound),
    );

    let own_name = weight.path().strip_suffix(".weight").unwrap_or(layer);
    let rows_of_b = weight.fused().map(|fused| Fused {
        tensor: format!("{layer}{B_SUFFIX}"),
        dim: 0,
        ..fused.clone()
    });
    let b = scope.declare(
        &format!("{own_name}{B_SUFFIX}"),
        &[output, rank],
        Init::Constant(0.0),
        rows_of_b,
    );

    Adapter {
        a: a.multiplied(),
        b: b.multiplied(),
        spec,
    }
}
