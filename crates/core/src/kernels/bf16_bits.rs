//! CPU tensors in bf16, as the bits that the SIMD kernels read and write.

use std::ops::Deref;

use burn::Tensor;
use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, TensorData, bf16};

/// The values of a contiguous CPU tensor in bf16, without a copy.
pub(super) struct Bf16Bits(FlexTensor);

impl Bf16Bits {
    /// `None` for any other kind of tensor.
    pub(super) fn of<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        if tensor.dtype() != DType::BF16 {
            return None;
        }
        let flex = tensor.clone().try_into_primitive::<Flex>().ok()?;
        flex.is_contiguous().then_some(Self(flex))
    }
}

impl Deref for Bf16Bits {
    type Target = [u16];

    fn deref(&self) -> &[u16] {
        let layout = self.0.layout();
        let values = &self.0.storage::<bf16>()[layout.start_offset()..];
        bytemuck::cast_slice(&values[..layout.num_elements()])
    }
}

/// A CPU tensor in bf16 that takes over `bits`.
pub(super) fn bf16_tensor<const D: usize>(bits: Vec<u16>, shape: [usize; D]) -> Tensor<D> {
    let values: Vec<bf16> = bytemuck::cast_vec(bits);
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(TensorData::new(values, shape)))
}
