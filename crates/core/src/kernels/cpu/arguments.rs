//! From Burn's tensors to the slices and descriptions that the SIMD kernels take.

use std::ops::Range;

use ashloom_kernels::{self as simd, Key};
use burn::Tensor;
use burn::backend::Flex;
use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Int};

use crate::host::{self, Values};
use crate::kernels::bf16_bits::Bf16Bits;
use crate::kernels::recurrent_spec::{DeltaInputs, DeltaShape, ShortConvSpec};
use crate::kernels::spec::{
    AttentionShape, AttentionSpec, DropoutSpec, Matrix, Precision, Qkv, TableRows,
};

pub(super) fn ints(tensor: &Tensor<1, Int>) -> Vec<i64> {
    tensor.to_data().iter().collect()
}

pub(super) fn row_keys(spec: &DropoutSpec) -> Vec<Key> {
    let halves = ints(&spec.row_keys);
    let key = |halves: &[i64]| {
        Key::from_bits(u64::from(halves[0] as u32) | u64::from(halves[1] as u32) << 32)
    };
    halves.chunks_exact(2).map(key).collect()
}

/// A matrix whose values can be borrowed, in the type that they are stored in.
pub(super) struct StoredMatrix {
    matrix: Matrix,
    values: StoredValues,
}

enum StoredValues {
    F32(Values),
    Bf16(Bf16Bits),
}

impl StoredMatrix {
    pub(super) fn of(matrix: Matrix) -> Self {
        let values = match Bf16Bits::of(&matrix.values) {
            Some(bits) => StoredValues::Bf16(bits),
            None => StoredValues::F32(Values::of(matrix.values.clone())),
        };
        Self { matrix, values }
    }

    pub(super) fn whole(&self) -> simd::Operand<'_> {
        self.rows(0..self.matrix.stored_shape()[0])
    }

    /// Some of the stored rows, which in a transposed matrix are the operand's columns.
    pub(super) fn rows(&self, rows: Range<usize>) -> simd::Operand<'_> {
        match &self.values {
            StoredValues::F32(values) => view_of_rows(&self.matrix, values, rows).into(),
            StoredValues::Bf16(bits) => view_of_rows(&self.matrix, bits, rows).into(),
        }
    }
}

fn view_of_rows<'a, T: Copy>(
    matrix: &Matrix,
    values: &'a [T],
    rows: Range<usize>,
) -> simd::Matrix<'a, T> {
    let values = &values[rows.start * matrix.row_len..rows.end * matrix.row_len];
    let stored = simd::Matrix::new(values, rows.len(), matrix.row_len);
    if matrix.transposed {
        stored.transposed()
    } else {
        stored
    }
}

/// Where each id's row starts in the held part of the table, if it is there.
pub(super) fn row_starts(rows: &TableRows, ids: &[i64]) -> impl Iterator<Item = Option<usize>> {
    ids.iter().map(|&id| {
        rows.held
            .contains(&(id as usize))
            .then(|| (id as usize - rows.held.start) * rows.width)
    })
}

/// Calls `kernel` with the description of an attention call and with the values of its tensors.
pub(super) fn with_attention<R>(
    spec: &AttentionSpec,
    precision: Precision,
    qkv: Qkv,
    kernel: impl FnOnce(simd::Attention, [&[f32]; 3]) -> R,
) -> R {
    let AttentionShape {
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
    } = AttentionShape::of(&qkv, spec.head_dim);
    let visible_keys: Vec<u32> = spec.visible_keys.to_data().iter().collect();
    let (first_keys, last_keys) = visible_keys.split_at(batch * queries);
    let bias = spec.bias.clone().map(Values::of);
    let sinks = spec.sinks.clone().map(Values::of);
    let dropout = spec
        .dropout
        .as_ref()
        .map(|dropout| (dropout.mask, row_keys(dropout)));
    let (key_capacity, [k, v]) = match [&qkv.k, &qkv.v].map(in_cache) {
        [Some((capacity, k)), Some((other, v))] if capacity == other => (capacity, [k, v]),
        _ => (keys, [qkv.k, qkv.v].map(Values::of)),
    };
    let call = simd::Attention {
        key_capacity,
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
        scale: spec.scale,
        first_key: Some(first_keys),
        last_key: Some(last_keys),
        soft_cap: spec.soft_cap,
        bias: bias.as_deref(),
        sinks: sinks.as_deref(),
        dropout: dropout
            .as_ref()
            .map(|(mask, keys)| simd::AttentionDropout { mask: *mask, keys }),
        is_bf16: precision == Precision::Bf16,
    };
    kernel(call, [&Values::of(qkv.q), &k, &v])
}

/// If `x`, `[batch, seq, width]`, is the start of each sequence in a longer buffer, the tokens that a sequence has room for,
/// and the buffer from the first value of `x` to its last. So a step of generation does not copy the KV cache.
fn in_cache(x: &Tensor<3>) -> Option<(usize, Values)> {
    let [batch, seq, width] = x.dims();
    let flex = x.clone().try_into_primitive::<Flex>().ok()?;
    let layout = flex.layout();
    let capacity = usize::try_from(layout.strides()[0]).ok()? / width;
    let strides = [capacity * width, width, 1].map(usize::cast_signed);
    if x.dtype() != DType::F32 || capacity <= seq || layout.strides()[..] != strides {
        return None;
    }

    let start = layout.start_offset();
    let end = start + ((batch - 1) * capacity + seq) * width;
    let buffer = FlexTensor::from_arc(
        flex.data_arc(),
        Layout::contiguous([end].into()),
        DType::F32,
    );
    let buffer = Tensor::<1>::from_primitive::<Flex>(buffer);
    Some((capacity, Values::of(host::window(&buffer, start..end))))
}

/// Calls `kernel` with the description of a convolution and with the values of its input.
pub(super) fn with_short_conv<R>(
    spec: ShortConvSpec,
    x: Tensor<3>,
    kernel: impl FnOnce(simd::ShortConv, &[f32]) -> R,
) -> R {
    let [_, input_len, channels] = x.dims();
    let seq = spec.positions.dims()[1];
    let positions: Vec<u32> = spec.positions.to_data().iter().collect();
    let call = simd::ShortConv {
        seq,
        history: input_len - seq,
        channels,
        weight: &Values::of(spec.weight),
        positions: &positions,
    };
    kernel(call, &Values::of(x))
}

/// Calls `kernel` with the description of a call of the delta rule.
pub(super) fn with_delta_rule<R>(
    inputs: DeltaInputs,
    key_dim: usize,
    kernel: impl FnOnce(simd::DeltaRule) -> R,
) -> R {
    let shape = DeltaShape::of(&inputs, key_dim);
    let values = inputs.map(Values::of);
    kernel(simd::DeltaRule {
        batch: shape.batch,
        seq: shape.seq,
        heads: shape.heads,
        key_heads: shape.key_heads,
        key_dim: shape.key_dim,
        value_dim: shape.value_dim,
        q: &values.q,
        k: &values.k,
        v: &values.v,
        log_decay: &values.log_decay,
        beta: &values.beta,
    })
}
