use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How a tensor's values are stored. In memory they are always `f32`, which holds each of these exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(["f32", "f16", "bf16"][*self as usize])
    }
}

impl Dtype {
    /// Bytes per value.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    pub(crate) fn in_header(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::F16 => safetensors::Dtype::F16,
            Self::Bf16 => safetensors::Dtype::BF16,
        }
    }

    pub(crate) fn from_header(dtype: safetensors::Dtype) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16]
            .into_iter()
            .find(|known| known.in_header() == dtype)
    }

    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let pairs = bytes.as_chunks::<2>().0.iter();
        match self {
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => pairs
                .zip(values)
                .for_each(|(pair, value)| *value = f16::from_le_bytes(*pair).to_f32()),
            Self::Bf16 => pairs
                .zip(values)
                .for_each(|(pair, value)| *value = bf16::from_le_bytes(*pair).to_f32()),
        }
    }

    /// The stored form of `values`, in `scratch` if it differs from theirs.
    pub(crate) fn encode<'a>(self, values: &'a [f32], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        match self {
            Self::F32 => return bytemuck::cast_slice(values),
            Self::F16 => scratch.extend(
                values
                    .iter()
                    .flat_map(|&value| f16::from_f32(value).to_le_bytes()),
            ),
            Self::Bf16 => scratch.extend(
                values
                    .iter()
                    .flat_map(|&value| bf16::from_f32(value).to_le_bytes()),
            ),
        }
        scratch
    }
}
