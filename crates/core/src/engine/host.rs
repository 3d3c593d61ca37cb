//! Tensors as slices, without a copy where they already are on the CPU.

use std::cell::Cell;
use std::ops::{Deref, Range};

use burn::Tensor;
use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Device, Element, TensorData, bf16};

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

thread_local! {
    static DEVICE_READS: Cell<u64> = const { Cell::new(0) };
}

/// How often this thread has waited for a GPU, to read a tensor from it.
pub fn device_reads() -> u64 {
    DEVICE_READS.get()
}

/// `tensor` on the CPU.
pub fn fetch<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if tensor.device().without_autodiff() == Device::flex() {
        return tensor;
    }
    DEVICE_READS.set(DEVICE_READS.get() + 1);
    // Burn reads lazily, and the device may reuse the buffer before that.
    let data = tensor.into_data();
    let data = if data.dtype() == DType::BF16 { read::<bf16>(&data) } else { read::<f32>(&data) };
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(data))
}

fn read<E: Element>(data: &TensorData) -> TensorData {
    TensorData::new(data.as_slice::<E>().map_or_else(|_| data.iter().collect(), <[E]>::to_vec), data.shape().clone())
}

/// The values of all `tensors`, which are on one device, in one read.
pub fn read_all(tensors: Vec<Tensor<1>>) -> Vec<f32> {
    if tensors.is_empty() { Vec::new() } else { Values::of(Tensor::cat(tensors, 0)).to_vec() }
}

/// `tensor` on `device`. An empty one stays where it is, since GPUs have no empty buffers.
pub fn send_to(tensor: Tensor<1>, device: Device) -> Tensor<1> {
    if tensor.dims() == [0] || tensor.device() == device {
        return tensor;
    }
    let dtype = tensor.dtype();
    Tensor::from_data(tensor.into_data(), (&device, dtype))
}

/// Zeros on `device`, or an empty tensor on the CPU.
pub fn zeros(len: usize, device: &Device) -> Tensor<1> {
    if len == 0 || *device == Device::flex() { flat(vec![0.0; len]) } else { Tensor::zeros([len], device) }
}

/// A view of some values, which may be none.
pub fn window(tensor: &Tensor<1>, range: Range<usize>) -> Tensor<1> {
    match range.len() {
        0 => Tensor::empty([0], (&Device::flex(), tensor.dtype())),
        len => tensor.clone().narrow(0, range.start, len),
    }
}

/// A tensor's values in row-major order.
#[derive(Clone, Debug)]
pub struct Values(FlexTensor);

impl Values {
    /// The values of `tensor`, copied only if it is strided, not `f32`, or on another device.
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = fetch(tensor.inner());
        let flex = match tensor.clone().try_into_primitive::<Flex>() {
            Ok(flex) if flex.dtype() == DType::F32 => flex,
            _ => FlexTensor::from_data(tensor.into_data().convert::<f32>()),
        };
        Self(if flex.is_contiguous() { flex } else { flex.to_contiguous() })
    }

    /// Whether they are a whole buffer that nothing else shares.
    pub fn is_unique(&self) -> bool {
        self.0.is_unique() && (self.is_empty() || self.0.storage::<f32>().len() == self.len())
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
