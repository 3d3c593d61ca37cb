//! A rank's weights: the `f32` windows that it stores, and the gathered copies that its layers
//! compute with.
//!
//! Every copy is made from the stored window, so replacing a window drops the copies of it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ashloom_core::kernels::Kernels;
use ashloom_core::{Param, host};
use burn::Tensor;
use burn::tensor::{DType, Device};

use crate::error::Result;
use crate::lock::lock;

#[derive(Default)]
struct Weight {
    /// This rank's window, in `f32`: the master weights. The optimizer updates them, and a checkpoint
    /// holds them. A frozen matrix that no checkpoint holds may be in bf16 instead.
    stored: Option<Tensor<1>>,
    /// The window in the compute type, where it is gathered more than once between updates.
    cast: Option<Tensor<1>>,
    /// The whole box that this rank computes with.
    gathered: Option<Tensor<1>>,
}

pub(crate) struct WeightStore {
    kernels: Arc<dyn Kernels>,
    weights: Mutex<BTreeMap<usize, Weight>>,
}

impl WeightStore {
    pub(crate) fn new(kernels: Arc<dyn Kernels>) -> Self {
        Self {
            kernels,
            weights: Mutex::default(),
        }
    }

    /// This rank's window of `param`; empty if it has none.
    pub(crate) fn stored(&self, param: usize) -> Tensor<1> {
        let weights = lock(&self.weights);
        let stored = weights.get(&param).and_then(|weight| weight.stored.clone());
        stored.unwrap_or_else(|| host::flat(Vec::new()))
    }

    /// Removes the window with all copies made from it. It then has one owner, and can be updated in
    /// place.
    pub(crate) fn take_stored(&self, param: usize) -> Tensor<1> {
        let weight = lock(&self.weights).remove(&param).unwrap_or_default();
        weight.stored.unwrap_or_else(|| host::flat(Vec::new()))
    }

    pub(crate) fn set_stored(&self, param: usize, window: Tensor<1>) {
        let weight = Weight {
            stored: Some(window),
            ..Weight::default()
        };
        lock(&self.weights).insert(param, weight);
    }

    /// This rank's windows of `params` as they are all-gathered: matrices in the compute type, which
    /// also halves the bytes of a bf16 all-gather.
    ///
    /// With `keeps_casts` each matrix is cast once per update, however often it is asked for.
    pub(crate) fn windows_to_gather(
        &self,
        params: &[&Param],
        keeps_casts: bool,
    ) -> Result<Vec<Tensor<1>>> {
        let mut windows: Vec<_> = params
            .iter()
            .map(|param| self.stored(param.index()))
            .collect();
        let dtype = self.kernels.compute_dtype();
        if dtype == DType::F32 {
            return Ok(windows.into_iter().map(host::widen).collect());
        }

        let mut weights = lock(&self.weights);
        let mut to_cast = Vec::new();
        for (at, param) in params.iter().enumerate() {
            if !param.is_multiplied() || windows[at].dtype() == dtype {
                continue;
            }
            let weight = weights.entry(param.index()).or_default();
            if let Some(cast) = &weight.cast {
                windows[at] = cast.clone();
            } else if windows[at].dims() == [0] {
                windows[at] = Tensor::empty([0], (&Device::flex(), dtype));
            } else {
                to_cast.push(at);
            }
        }

        // A GPU casts them all in one launch.
        let uncast = to_cast.iter().map(|&at| windows[at].clone()).collect();
        let casts = self.kernels.cast_weights(uncast)?;
        for (at, cast) in to_cast.into_iter().zip(casts) {
            if keeps_casts {
                weights.entry(params[at].index()).or_default().cast = Some(cast.clone());
            }
            windows[at] = cast;
        }
        Ok(windows)
    }

    /// Whether a weight that is stored in bf16 must be widened for each use, as on the CPU.
    pub(crate) fn widens_bf16(&self) -> bool {
        self.kernels.compute_dtype() == DType::F32
    }

    pub(crate) fn gathered(&self, param: usize) -> Option<Tensor<1>> {
        lock(&self.weights).get(&param)?.gathered.clone()
    }

    pub(crate) fn set_gathered(&self, param: usize, values: Tensor<1>) {
        lock(&self.weights).entry(param).or_default().gathered = Some(values);
    }

    pub(crate) fn drop_gathered(&self, param: usize) {
        lock(&self.weights).entry(param).or_default().gathered = None;
    }
}
