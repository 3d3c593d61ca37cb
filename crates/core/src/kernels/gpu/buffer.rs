//! Burn's tensors as the flat buffers that kernels take.

use burn::Tensor;
use burn::backend::cubecl::dtype_to_elem_type;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Cube, TensorMetadata};
use burn::cubecl::prelude::*;
use burn::tensor::{DType, Device, Int};

use crate::{Error, Result, host};

/// The units in a cube of a kernel that gives each unit a few values of its own. Every GPU allows this many.
pub(super) const CUBE_UNITS: usize = 256;
/// The most cubes along one dimension of a grid that every GPU allows.
const MOST_CUBES_IN_A_ROW: usize = 65_535;

/// Contiguous values on a GPU.
#[derive(Clone)]
pub struct Buffer(FloatTensor<Cube>);

fn not_on_gpu(cause: impl std::fmt::Debug) -> Error {
    Error::Model(format!(
        "a tensor is not on the run's GPU ({cause:?}); create tensors on `ctx.device()`"
    ))
}

impl Buffer {
    /// The values of `tensor` in row-major order, copied only if it is strided.
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Result<Self> {
        Self::contiguous(
            host::flatten(tensor)
                .try_into_primitive::<Cube>()
                .map_err(not_on_gpu)?,
        )
    }

    /// Like [`Buffer::of`], but also copied if another tensor shares the values.
    pub fn writable<const D: usize>(tensor: Tensor<D>) -> Result<Self> {
        let Self(values) = Self::of(tensor)?;
        Ok(Self(if values.can_mut() {
            values
        } else {
            values.copy()
        }))
    }

    /// The values of `tensor` as 32-bit integers.
    pub(super) fn of_ints(tensor: Tensor<1, Int>) -> Result<Self> {
        let tensor = if tensor.dtype() == DType::I32 {
            tensor
        } else {
            tensor.cast(DType::I32)
        };
        Self::contiguous(tensor.try_into_primitive::<Cube>().map_err(not_on_gpu)?)
    }

    fn contiguous(values: FloatTensor<Cube>) -> Result<Self> {
        let len = values.shape().num_elements();
        if u32::try_from(len).is_err() {
            return Err(too_large(
                len,
                values.dtype,
                u64::from(u32::MAX) * values.dtype.size() as u64,
            ));
        }
        Ok(Self(if values.is_contiguous() {
            values
        } else {
            values.copy()
        }))
    }

    /// The number of values, which is never zero.
    pub fn count(&self) -> usize {
        self.0.shape().num_elements()
    }

    /// Their type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// A tensor that takes over the values.
    pub fn into_tensor<const D: usize>(self, shape: [usize; D]) -> Tensor<D> {
        self.into_flat().reshape(shape)
    }

    /// A flat tensor that takes over the values.
    pub fn into_flat(self) -> Tensor<1> {
        Tensor::from_primitive::<Cube>(self.0)
    }

    pub(super) fn elem(&self) -> ElemType {
        dtype_to_elem_type(self.0.dtype)
    }

    pub(super) fn arg(&self) -> BufferArg {
        self.0.clone().into_buffer_arg()
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn binding(&self) -> burn::cubecl::server::BufferBinding {
        self.0.handle.clone().binding()
    }
}

fn too_large(len: usize, dtype: DType, limit: u64) -> Error {
    Error::Device(format!(
        "a tensor of {len} values needs {} MiB, and this device allows {} MiB in one buffer; \
         use a smaller --micro-batch or --seq-len, or a larger --tp",
        (len * dtype.size()).div_ceil(1 << 20),
        limit >> 20
    ))
}

/// A GPU, as a place to allocate buffers and launch kernels.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) client: Client,
    device: Device,
}

impl Gpu {
    /// Starts the device's runtime, if that has not happened yet.
    pub fn new(device: &Device) -> Result<Self> {
        let Buffer(probe) = Buffer::of(Tensor::<1>::empty([1], device))?;
        Ok(Self {
            client: probe.client,
            device: device.clone(),
        })
    }

    /// Burn's name for it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether it is reached through CUDA.
    pub fn is_cuda(&self) -> bool {
        self.client.name() == "cuda"
    }

    /// The most values of type `dtype` that one buffer can hold. Kernels index with 32 bits.
    pub fn most_values(&self, dtype: DType) -> usize {
        let by_bytes = self.client.properties().memory.max_page_size / dtype.size() as u64;
        by_bytes.min(u32::MAX.into()) as usize
    }

    /// A buffer whose values are not initialized.
    pub fn empty(&self, len: usize, dtype: DType) -> Result<Buffer> {
        self.check_fits(len, dtype)?;
        Buffer::of(Tensor::<1>::empty([len], (&self.device, dtype)))
    }

    /// A buffer of as many values of the same type as `other`.
    pub(super) fn empty_like(&self, other: &Buffer) -> Result<Buffer> {
        self.empty(other.count(), other.dtype())
    }

    /// A buffer of `f32` zeros.
    pub(super) fn zeros(&self, len: usize) -> Result<Buffer> {
        self.check_fits(len, DType::F32)?;
        Buffer::of(Tensor::<1>::zeros([len], &self.device))
    }

    fn check_fits(&self, len: usize, dtype: DType) -> Result<()> {
        let most = self.most_values(dtype);
        if len > most {
            Err(too_large(len, dtype, (most * dtype.size()) as u64))
        } else {
            Ok(())
        }
    }
}

/// The size of the vectors in which to read runs of `len` values. Wider loads use memory better.
pub(super) fn vector_size(len: usize) -> usize {
    if len.is_multiple_of(4) { 4 } else { 1 }
}

/// A grid of at least `cubes` cubes. A kernel must ignore those whose `CUBE_POS` is beyond its work.
pub(super) fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(MOST_CUBES_IN_A_ROW).max(1);
    CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
}

/// A grid of [`full_cube`]s with at least `units` units in all.
pub(super) fn grid_of_units(units: usize) -> CubeCount {
    grid(units.div_ceil(CUBE_UNITS))
}

pub(super) fn full_cube() -> CubeDim {
    CubeDim::new_1d(CUBE_UNITS as u32)
}

/// The units of a cube that shares a row of `vectors` vectors: a power of two, with a few vectors for each unit.
pub(super) fn units_for_row(vectors: usize) -> usize {
    vectors
        .div_ceil(4)
        .next_power_of_two()
        .clamp(32, CUBE_UNITS)
}
