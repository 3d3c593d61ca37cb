//! The types in which values are stored, and conversion to and from `f32`.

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
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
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
        let (pairs, _) = bytes.as_chunks::<2>();
        match self {
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => {
                for (pair, value) in pairs.iter().zip(values) {
                    *value = f16::from_le_bytes(*pair).to_f32();
                }
            }
            Self::Bf16 => {
                for (pair, value) in pairs.iter().zip(values) {
                    *value = bf16::from_le_bytes(*pair).to_f32();
                }
            }
        }
    }

    /// The stored bytes of `values`: their own for `f32`, and otherwise a conversion in `scratch`.
    pub(crate) fn encode<'a>(self, values: &'a [f32], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let f16_bytes = |value: &f32| f16::from_f32(*value).to_le_bytes();
        let bf16_bytes = |value: &f32| bf16::from_f32(*value).to_le_bytes();
        scratch.clear();
        match self {
            Self::F32 => return bytemuck::cast_slice(values),
            Self::F16 => scratch.extend(values.iter().flat_map(f16_bytes)),
            Self::Bf16 => scratch.extend(values.iter().flat_map(bf16_bytes)),
        }
        scratch
    }
}
