use std::ops::Range;

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use crate::Context;
use crate::context::Site;
use crate::engine::Facts;
use crate::engine::host::{self, Values};

/// The factors of [`DropoutMask`] in Burn operations, which give the same bits on any device.
#[derive(Clone)]
pub(crate) struct PortableMask {
    mask: DropoutMask,
    /// The halves of each row's key, `[groups, rows, 2]`.
    keys: Tensor<3, Int>,
    columns: Tensor<1, Int>,
}

impl PortableMask {
    /// `keys` gives those of `[groups, rows]`.
    pub(crate) fn new(
        ctx: &Context,
        (mask, site): (DropoutMask, Site),
        [groups, rows]: [usize; 2],
        columns: Range<usize>,
        keys: impl Fn(Facts) -> Vec<Key> + Send + 'static,
    ) -> Self {
        let halves = move |facts: Facts| {
            keys(facts).iter().flat_map(|key| [key.bits() as i32, (key.bits() >> 32) as i32]).collect()
        };
        let keys = ctx.feed_ints(format!("dropout at {site:?}, {rows}"), halves).reshape([groups, rows, 2]);
        Self { mask, keys, columns: ctx.numbers(columns) }
    }

    /// `[groups, rows, columns]`, for some rows and the first columns.
    pub(crate) fn factors(&self, rows: Range<usize>, columns: usize) -> Tensor<3> {
        // The integers are signed, so a shift needs a mask and the comparison an offset.
        let fold = |x: Tensor<3, Int>, bits: i32| {
            x.clone().bitwise_xor(x.bitwise_right_shift_scalar(bits).bitwise_and_scalar((1i32 << (32 - bits)) - 1))
        };
        let mix = |x| fold(fold(fold(x, 16) * 0x85eb_ca6b_u32.cast_signed(), 13) * 0xc2b2_ae35_u32.cast_signed(), 16);
        let [low, high] = [0, 1].map(|half| self.keys.clone().narrow(1, rows.start, rows.len()).narrow(2, half, 1));
        let once = mix(low + self.columns.clone().narrow(0, 0, columns).unsqueeze());
        let bits = mix(high.expand(once.dims()).bitwise_xor(once)).bitwise_xor_scalar(i32::MIN);
        let (threshold, scale) = self.mask.threshold_and_scale();
        bits.greater_equal_elem(threshold.cast_signed() ^ i32::MIN).float() * scale
    }
}

/// Dropout on a tensor that starts at `first_position` and `first_column` of the whole one.
pub(crate) fn dropout(ctx: &Context, x: Tensor<3>, rate: f64, first_position: usize, first_column: usize) -> Tensor<3> {
    let (shape @ [batch, seq, width], mask, site) = (x.dims(), DropoutMask::new(rate), ctx.next_site());
    let keys = move |facts: Facts| -> Vec<Key> {
        let positions = first_position as u64..(first_position + seq) as u64;
        site.sample_keys(facts).flat_map(|key| positions.clone().map(move |at| key.at(at))).collect()
    };
    let apply: Box<dyn Fn(Tensor<3>) -> Tensor<3> + Send> = match ctx.cpu() {
        Some(cpu) => {
            let keys = keys(ctx.pass.facts);
            Box::new(move |x| host::tensor(cpu.dropout(&Values::of(x), mask, &keys, first_column), shape))
        }
        None => {
            let mask = PortableMask::new(ctx, (mask, site), [batch, seq], first_column..first_column + width, keys);
            Box::new(move |x| x * mask.factors(0..seq, width))
        }
    };
    let (op, [x]) = Op::begin([x], None);
    op.finish(apply(x), move |gradient| Ok([Some(apply(gradient))]))
}
