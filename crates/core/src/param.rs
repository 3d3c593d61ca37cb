//! Parameters, as declarations.
//!
//! A [`Param`] says what a parameter is: its path, its axes and its initializer. The engine holds
//! the values. Each initial value is a function of the seed, the path and its own index, so a rank
//! can initialize its shard without the rest.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ashloom_kernels::Key;

use crate::{Axis, Error, Result};

/// How a parameter's initial values are drawn. Each value depends on the seed, the path and its own index alone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(
    unpredictable_function_pointer_comparisons,
    reason = "declarations that share a parameter pass one function"
)]
pub enum Init {
    /// Every value the same.
    Constant(f32),
    /// Normal around zero, with this standard deviation.
    Normal(f32),
    /// Uniform between this bound and its negative.
    Uniform(f32),
    /// A function of the value's index in each dimension, and of a key for any random numbers that
    /// it needs. `|index, _| f32::from(index[0] == index[1])` gives an identity matrix.
    ByIndex(fn(&[usize], Key) -> f32),
}

/// Where a parameter lies within a larger published tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fused {
    /// The published tensor's name.
    pub tensor: String,
    /// The dimension along which parameters are joined in that tensor.
    pub dim: usize,
    /// Where this parameter starts along that dimension.
    pub offset: usize,
    /// That dimension's whole length.
    pub total: usize,
}

/// The stretch of a fused tensor that one of several layers takes.
#[derive(Clone, Copy)]
pub(crate) struct FusedSlot {
    offset: usize,
    total: usize,
}

impl FusedSlot {
    /// Each named axis with its slot, when they are joined in order.
    pub(crate) fn of_each<const N: usize>(axes: [(&str, Axis); N]) -> [(&str, Axis, Self); N] {
        // Sizes saturate, because the scope refuses an oversized axis only once it is declared.
        let total = axes
            .iter()
            .map(|(_, axis)| axis.values())
            .fold(0, usize::saturating_add);
        let mut next_offset = 0usize;
        axes.map(|(name, axis)| {
            let offset = next_offset;
            next_offset = offset.saturating_add(axis.values());
            (name, axis, Self { offset, total })
        })
    }

    /// This slot along the dimension `dim` of the published `tensor`.
    pub(crate) fn within(self, tensor: String, dim: usize) -> Fused {
        Fused {
            tensor,
            dim,
            offset: self.offset,
            total: self.total,
        }
    }
}

/// What the engine must know about a parameter's use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Plain,
    /// A matrix or a bias for each expert, stacked along the first axis. Each token uses `per_token` of them.
    Experts {
        per_token: usize,
    },
    /// A router's bias, which moves by `rate` in each step to even out the experts' load.
    BalancingBias {
        rate: f32,
    },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Declaration {
    pub path: String,
    pub axes: Vec<Axis>,
    pub init: Init,
    pub fused: Option<Fused>,
    pub role: Role,
}

/// What layers have noted of their use of a parameter.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    is_multiplied: AtomicBool,
    /// Set for the weight of a layer that can take an adapter.
    pub linear: OnceLock<LinearUsage>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LinearUsage {
    pub input_first: bool,
    /// Whether the weight is an embedding's table, which is a linear layer's only as an output layer.
    pub is_table: bool,
}

/// A handle to a parameter, from [`Scope::param`](crate::Scope::param). It is a declaration and holds no values.
#[derive(Clone, Debug)]
pub struct Param {
    pub(crate) index: usize,
    pub(crate) declaration: Arc<Declaration>,
    /// Shared by all handles, since a tied parameter may be declared by a layer after it was declared by hand.
    pub(crate) usage: Arc<Usage>,
}

impl Param {
    /// The parameter's path, which is also its name in a checkpoint.
    pub fn path(&self) -> &str {
        &self.declaration.path
    }

    /// The axis of each dimension.
    pub fn axes(&self) -> &[Axis] {
        &self.declaration.axes
    }

    /// The whole shape, over all ranks.
    pub fn shape(&self) -> Vec<usize> {
        self.axes().iter().map(|axis| axis.values()).collect()
    }

    /// The number of values, over all ranks.
    #[doc(alias = "numel")]
    pub fn count(&self) -> usize {
        self.axes().iter().map(|axis| axis.values()).product()
    }

    /// The parameter's position among [`Model::params`](crate::Model::params).
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether the parameter is the matrix of a linear layer or an embedding. In bf16, a GPU computes with a bf16 copy of such matrices.
    #[doc(hidden)]
    pub fn is_multiplied(&self) -> bool {
        self.usage.is_multiplied.load(Ordering::Relaxed)
    }

    /// Notes that a layer uses the parameter in products.
    pub(crate) fn multiplied(self) -> Self {
        self.usage.is_multiplied.store(true, Ordering::Relaxed);
        self
    }

    /// Notes that the parameter's layer can take an adapter.
    pub(crate) fn note_linear(&self, usage: LinearUsage) {
        self.usage.linear.get_or_init(|| usage);
    }

    /// The number of experts, if the parameter stacks a matrix or a bias for each along its first axis.
    ///
    /// Expert parallelism cuts that axis. An optimizer that needs whole parameters is given one
    /// expert's matrix at a time.
    pub fn experts(&self) -> Option<usize> {
        self.experts_per_token().map(|_| self.axes()[0].size())
    }

    /// How many of the stacked experts each token uses.
    #[doc(hidden)]
    pub fn experts_per_token(&self) -> Option<usize> {
        match self.declaration.role {
            Role::Experts { per_token } => Some(per_token),
            _ => None,
        }
    }

    /// The number of values that one token is multiplied by.
    #[doc(hidden)]
    pub fn active_count(&self) -> usize {
        match self.experts_per_token() {
            Some(per_token) => self.count() / self.axes()[0].size() * per_token,
            None => self.count(),
        }
    }

    /// One expert's matrix, as a parameter with the same path; any other parameter as it is.
    #[doc(hidden)]
    #[must_use]
    pub fn of_one_expert(&self) -> Self {
        if self.experts().is_none() {
            return self.clone();
        }
        let declaration = Declaration {
            path: self.path().to_owned(),
            axes: self.axes()[1..].to_vec(),
            init: self.declaration.init,
            fused: None,
            role: Role::Plain,
        };
        Self {
            declaration: Arc::new(declaration),
            ..self.clone()
        }
    }

    /// How far a router's balancing bias moves in a step; `None` for any other parameter.
    #[doc(hidden)]
    pub fn balancing_rate(&self) -> Option<f32> {
        match self.declaration.role {
            Role::BalancingBias { rate } => Some(rate),
            _ => None,
        }
    }

    /// Where the parameter lies in a published tensor of another name, if it does.
    #[doc(hidden)]
    pub fn fused(&self) -> Option<&Fused> {
        self.declaration.fused.as_ref()
    }

    /// The name and shape of the published tensor that holds the parameter.
    #[doc(hidden)]
    pub fn published_as(&self) -> (&str, Vec<usize>) {
        let mut shape = self.shape();
        match self.fused() {
            Some(fused) => {
                shape[fused.dim] = fused.total;
                (&fused.tensor, shape)
            }
            None => (self.path(), shape),
        }
    }

    /// The initial value at each row-major index.
    #[doc(hidden)]
    pub fn initial_values(&self, seed: u64) -> impl Fn(usize) -> f32 + Sync + use<> {
        let key = Key::new(seed).named("init").named(self.path());
        let init = self.declaration.init;
        let shape = self.shape();
        move |index| match init {
            Init::Constant(value) => value,
            Init::Normal(deviation) => deviation * key.at(index as u64).normal(),
            Init::Uniform(bound) => bound * (2.0 * key.at(index as u64).uniform() - 1.0) as f32,
            Init::ByIndex(value_at) => value_at(&unravel(index, &shape), key.at(index as u64)),
        }
    }

    /// The whole shape, with leading dimensions of 1 to make `D`.
    pub(crate) fn padded_shape<const D: usize>(&self) -> Result<[usize; D]> {
        let shape = self.shape();
        let Some(leading) = D.checked_sub(shape.len()) else {
            return Err(Error::Model(format!(
                "`{}` has {} dimensions and was read with {D}",
                self.path(),
                shape.len()
            )));
        };

        let mut padded = [1; D];
        padded[leading..].copy_from_slice(&shape);
        Ok(padded)
    }
}

/// The index in each dimension of the value at the row-major `index`.
fn unravel(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut indices = vec![0; shape.len()];
    for (at, len) in indices.iter_mut().zip(shape).rev() {
        *at = index % len;
        index /= len;
    }
    indices
}
