//! Dropout by key, with the same masks as `DropoutMask::factor` on any device.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::{Device, Int};

use crate::host::{cast, widen};
use crate::kernels::spec::DropoutSpec;

/// The numbers from 0 to `len - 1`. Burn's `arange` uploads them, which a graph cannot capture on wgpu.
pub fn count_up(len: usize, device: &Device) -> Tensor<1, Int> {
    Tensor::<1, Int>::ones([len], device).cumsum(0) - 1
}

/// `x ^ (x >> bits)`. Burn's integers are signed, so the shift needs a mask.
fn xor_shift(x: Tensor<3, Int>, bits: i32) -> Tensor<3, Int> {
    let shifted = x
        .clone()
        .bitwise_right_shift_scalar(bits)
        .bitwise_and_scalar((1i32 << (32 - bits)) - 1);
    x.bitwise_xor(shifted)
}

/// MurmurHash3's finalizer.
fn mix(x: Tensor<3, Int>) -> Tensor<3, Int> {
    let x = xor_shift(x, 16) * 0x85eb_ca6b_u32.cast_signed();
    let x = xor_shift(x, 13) * 0xc2b2_ae35_u32.cast_signed();
    xor_shift(x, 16)
}

/// The factors `[groups, rows, columns]` for some `rows` of each of `groups` equal groups of the spec's rows.
pub fn factors(
    spec: &DropoutSpec,
    groups: usize,
    rows: Range<usize>,
    columns: Tensor<1, Int>,
) -> Tensor<3> {
    let keys = spec
        .row_keys
        .clone()
        .reshape([groups as i32, -1, 2])
        .narrow(1, rows.start, rows.len());
    let low = keys.clone().narrow(2, 0, 1);
    let high = keys.narrow(2, 1, 1);
    let mixed_once = mix(low + (columns + spec.first_column as i32).unsqueeze());
    let bits = mix(high.expand(mixed_once.dims()).bitwise_xor(mixed_once));

    // Flipping the sign bit of both sides turns the signed comparison into an unsigned one.
    let (threshold, scale) = spec.mask.threshold_and_scale();
    bits.bitwise_xor_scalar(i32::MIN)
        .greater_equal_elem(threshold.cast_signed() ^ i32::MIN)
        .float()
        * scale
}

pub fn dropout(spec: &DropoutSpec, x: Tensor<3>) -> Tensor<3> {
    let [batch, seq, width] = x.dims();
    let dtype = x.dtype();
    let factors = factors(spec, batch, 0..seq, count_up(width, &x.device()));
    cast(widen(x) * factors, dtype)
}
