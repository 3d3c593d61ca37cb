//! Moving tensors between devices, types and slices, without a copy where none is needed.
//!
//! A read from a GPU makes the host wait for all queued work. So reads go through [`fetch`], which
//! counts them, and [`read_all`] joins several tensors into one read.

use std::cell::Cell;
use std::ops::{Deref, Range};

use burn::Tensor;
use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Device, Element, TensorData, bf16, f16};

use crate::Result;

/// Whether `device` is the CPU.
pub fn is_cpu(device: &Device) -> bool {
    device.clone().without_autodiff() == Device::flex()
}

/// `x` with one dimension.
pub fn flatten<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    let len = x.shape().num_elements();
    x.reshape([len])
}

/// The sum of all values, added in a fixed order. On a GPU Burn's `sum` uses atomics, so its last bits vary between runs.
pub(crate) fn total<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    flatten(x).sum_dim(0)
}

/// `x` in the type `dtype`, which costs nothing if it has that type.
pub fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    if x.dtype() == dtype {
        return x;
    }
    // On CUDA Burn pads the rows of a result, which a kernel would then have to copy. A flat result has one row.
    let shape = x.dims();
    flatten(x).cast(dtype).reshape(shape)
}

/// `x` in `f32`.
pub fn widen<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    cast(x, DType::F32)
}

/// `Tensor::cat`, without its copy if there is only one tensor.
pub fn join<const D: usize>(mut tensors: Vec<Tensor<D>>, dim: usize) -> Tensor<D> {
    if tensors.len() == 1 {
        tensors.swap_remove(0)
    } else {
        Tensor::cat(tensors, dim)
    }
}

/// The slices of `x` at `indices` along `dim`, like PyTorch's `index_select`.
pub(crate) fn select<const D: usize>(x: Tensor<D>, dim: usize, indices: &[usize]) -> Tensor<D> {
    // Neighbours are copied together.
    let runs = indices.chunk_by(|&index, &next| next == index + 1);
    let slices = runs.map(|run| x.clone().narrow(dim, run[0], run.len()));
    join(slices.collect(), dim)
}

/// Zeros of length `len` along `dim`, with `x` at `range`.
pub fn place<const D: usize>(
    x: Tensor<D>,
    dim: usize,
    range: Range<usize>,
    len: usize,
) -> Tensor<D> {
    if range.len() == len {
        return x;
    }

    let mut shape = x.dims();
    let mut ranges = shape.map(|len| 0..len);
    shape[dim] = len;
    ranges[dim] = range;
    let zeros = Tensor::zeros(shape, (&x.device(), x.dtype()));
    zeros.slice_assign(ranges, x)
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
    if is_cpu(&tensor.device()) {
        return tensor;
    }
    DEVICE_READS.set(DEVICE_READS.get() + 1);

    // Burn reads lazily, and the device may reuse the buffer in the meantime. So copy at once.
    let data = tensor.into_data();
    let data = match data.dtype() {
        DType::BF16 => copy_to_host::<bf16>(&data),
        DType::F16 => copy_to_host::<f16>(&data),
        _ => copy_to_host::<f32>(&data),
    };
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(data))
}

/// [`fetch`], with an error where that would panic.
///
/// A GPU reports a failed kernel or allocation only when something that depends on it is read.
pub fn try_fetch(tensor: Tensor<1>) -> Result<Tensor<1>> {
    #[cfg(feature = "gpu")]
    if let Ok(on_gpu) = tensor.clone().try_into_primitive::<burn::backend::Cube>() {
        let synced = burn::cubecl::future::block_on(on_gpu.client.sync_buffers([&on_gpu.handle]));
        if let Err(cause) = synced {
            return Err(crate::Error::Device(format!(
                "the device failed; if it is out of memory, lower --micro-batch: {cause}"
            )));
        }
    }
    Ok(fetch(tensor))
}

fn copy_to_host<E: Element>(data: &TensorData) -> TensorData {
    let values: Vec<E> = match data.as_slice::<E>() {
        Ok(slice) => slice.to_vec(),
        Err(_) => data.iter().collect(),
    };
    TensorData::new(values, data.shape().clone())
}

/// The values of all `tensors`, which are on one device, in one read.
pub fn read_all(tensors: Vec<Tensor<1>>) -> Result<Vec<f32>> {
    if tensors.is_empty() {
        return Ok(Vec::new());
    }
    let joined = join(tensors.into_iter().map(widen).collect(), 0);
    Ok(Values::of(try_fetch(joined)?).to_vec())
}

/// `tensor` on `device`. An empty tensor stays where it is, since GPUs have no empty buffers.
pub fn send_to(tensor: Tensor<1>, device: Device) -> Tensor<1> {
    if tensor.dims() == [0] || tensor.device() == device {
        return tensor;
    }
    let dtype = tensor.dtype();
    Tensor::from_data(tensor.into_data(), (&device, dtype))
}

/// Zeros on `device`, or an empty tensor on the CPU.
pub fn zeros(len: usize, device: &Device) -> Tensor<1> {
    if len == 0 || *device == Device::flex() {
        flat(vec![0.0; len])
    } else {
        Tensor::zeros([len], device)
    }
}

/// A view of `range` of `tensor`. Unlike in Burn, the range may be empty.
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

        if flex.is_contiguous() {
            Self(flex)
        } else {
            Self(flex.to_contiguous())
        }
    }

    /// Whether the values are a whole buffer that nothing else shares.
    pub fn is_unique(&self) -> bool {
        self.0.is_unique() && (self.is_empty() || self.0.storage::<f32>().len() == self.len())
    }

    /// The values for writing, copied first if another tensor shares them.
    pub fn make_mut(&mut self) -> &mut [f32] {
        if !self.0.is_unique() {
            self.0 = FlexTensor::from_data(TensorData::new(self.to_vec(), self.0.shape()));
        }

        let range = self.range_in_storage();
        if range.is_empty() {
            return &mut [];
        }
        &mut self.0.storage_mut()[range]
    }

    fn range_in_storage(&self) -> Range<usize> {
        let layout = self.0.layout();
        let start = layout.start_offset();
        start..start + layout.num_elements()
    }

    /// A CPU tensor of these values, in the shape that they came in.
    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_primitive::<Flex>(self.0)
    }
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        let range = self.range_in_storage();
        if range.is_empty() {
            return &[];
        }
        &self.0.storage()[range]
    }
}
