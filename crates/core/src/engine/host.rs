//! Tensors as slices, without a copy where they already are on the CPU.

use std::ops::Deref;

use burn::Tensor;
use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Device, TensorData};

use super::Cpu;

/// The fused kernels for tensors on `device`, if it is the CPU.
pub fn kernels_for(device: &Device) -> Option<Cpu> {
    (device.clone().without_autodiff() == Device::flex()).then(Cpu::best)
}

/// A CPU tensor that takes over `values`.
pub fn tensor<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(TensorData::new(values, shape)))
}

/// A flat CPU tensor that takes over `values`.
pub fn flat(values: Vec<f32>) -> Tensor<1> {
    let len = values.len();
    tensor(values, [len])
}

/// A tensor's values in row-major order.
#[derive(Clone, Debug)]
pub struct Values(FlexTensor);

impl Values {
    /// The values of `tensor`, copied only if it is strided, not `f32`, or on another device.
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = tensor.inner();
        let flex = match tensor.clone().try_into_primitive::<Flex>() {
            Ok(flex) if flex.dtype() == DType::F32 => flex,
            _ => FlexTensor::from_data(tensor.into_data().convert::<f32>()),
        };
        Self(if flex.is_contiguous() { flex } else { flex.to_contiguous() })
    }

    /// The values for writing, copied first if another tensor shares them.
    pub fn make_mut(&mut self) -> &mut [f32] {
        if !self.0.is_unique() {
            self.0 = FlexTensor::from_data(TensorData::new(self.to_vec(), self.0.shape()));
        }
        let (start, len) = (self.0.layout().start_offset(), self.0.layout().num_elements());
        if len == 0 { &mut [] } else { &mut self.0.storage_mut()[start..start + len] }
    }

    /// A CPU tensor of these values, in the shape that they came in.
    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_primitive::<Flex>(self.0)
    }
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        let (start, len) = (self.0.layout().start_offset(), self.0.layout().num_elements());
        if len == 0 { &[] } else { &self.0.storage()[start..start + len] }
    }
}
