//! A flat tensor as MPI sees it: adjacent values of one of two types.

use std::ops::Range;

use ashloom_core::host::{self, Values};
use burn::Tensor;
use burn::tensor::{DType, Device, TensorData, bf16};
use serde::{Deserialize, Serialize};

/// Values are added in blocks that stay in the cache.
const SUM_BLOCK: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Element {
    F32,
    Bf16,
}

impl Element {
    /// Any type but bf16 travels as `f32`.
    pub(super) fn of(dtype: DType) -> Self {
        if dtype == DType::BF16 {
            Self::Bf16
        } else {
            Self::F32
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::F32 => size_of::<f32>(),
            Self::Bf16 => size_of::<bf16>(),
        }
    }
}

/// The values are on the heap, so they stay in place when this is moved.
pub(super) enum Contents {
    F32(Values),
    Bf16(Vec<bf16>),
}

impl Contents {
    /// An `f32` tensor on the CPU is not copied.
    pub(super) fn of(tensor: Tensor<1>) -> Self {
        match Element::of(tensor.dtype()) {
            Element::F32 => Self::F32(Values::of(tensor)),
            Element::Bf16 => Self::Bf16(tensor.into_data().iter().collect()),
        }
    }

    pub(super) fn zeros(element: Element, len: usize) -> Self {
        match element {
            Element::F32 => Self::F32(Values::of(host::flat(vec![0.0; len]))),
            Element::Bf16 => Self::Bf16(vec![bf16::ZERO; len]),
        }
    }

    /// `pieces` end to end.
    pub(super) fn concatenate(element: Element, pieces: &[&[u8]]) -> Self {
        match element {
            Element::F32 => Self::F32(Values::of(host::flat(typed(pieces).concat()))),
            Element::Bf16 => Self::Bf16(typed(pieces).concat()),
        }
    }

    /// The sum of equally long `rows`, added in `f32` and in their order.
    pub(super) fn sum(element: Element, rows: &[&[u8]]) -> Self {
        match element {
            Element::F32 => Self::F32(Values::of(host::flat(sum(&typed(rows), |sum| sum)))),
            Element::Bf16 => Self::Bf16(sum(&typed(rows), bf16::from_f32)),
        }
    }

    pub(super) fn into_tensor(self) -> Tensor<1> {
        match self {
            Self::F32(values) => values.into_tensor(),
            Self::Bf16(values) => {
                let shape = [values.len()];
                Tensor::from_data(
                    TensorData::new(values, shape),
                    (&Device::flex(), DType::BF16),
                )
            }
        }
    }

    pub(super) fn element(&self) -> Element {
        match self {
            Self::F32(_) => Element::F32,
            Self::Bf16(_) => Element::Bf16,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes().len() / self.element().bytes()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
        }
    }

    /// The bytes of the values in `range`.
    pub(super) fn bytes_of(&self, range: Range<usize>) -> &[u8] {
        let size = self.element().bytes();
        &self.bytes()[range.start * size..range.end * size]
    }

    /// The bytes for writing. They are copied first if a tensor shares them.
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values.make_mut()),
            Self::Bf16(values) => bytemuck::cast_slice_mut(values),
        }
    }
}

/// The pieces must have come from values of the type `T`.
fn typed<'a, T: bytemuck::Pod>(pieces: &[&'a [u8]]) -> Vec<&'a [T]> {
    pieces
        .iter()
        .map(|piece| bytemuck::cast_slice(piece))
        .collect()
}

fn sum<T: Copy + Into<f32>>(rows: &[&[T]], round: impl Fn(f32) -> T) -> Vec<T> {
    let len = rows[0].len();
    let mut result = Vec::with_capacity(len);
    let mut sums: Vec<f32> = Vec::with_capacity(SUM_BLOCK);
    for start in (0..len).step_by(SUM_BLOCK) {
        let block = start..len.min(start + SUM_BLOCK);
        sums.clear();
        sums.extend(rows[0][block.clone()].iter().map(|&value| value.into()));
        for row in &rows[1..] {
            for (sum, &value) in sums.iter_mut().zip(&row[block.clone()]) {
                *sum += value.into();
            }
        }
        result.extend(sums.iter().map(|&sum| round(sum)));
    }
    result
}
