//! Sums in fixed point, on the host. A GPU's tensors are copied there and back, unless it has the fast path for them.
//!
//! `n` integers are a flat `f32` tensor of `2 * n` *words*, whose values are bits. Only these kernels may compute with it.

use ashloom_kernels::{Cpu, Quantization};
use burn::Tensor;

use crate::host::{self, Values};

/// Integers to add to, and the record of any value that could not be added.
pub struct FixedSum {
    /// `None` before the first addend.
    pub words: Option<Tensor<1>>,
    /// One value, which becomes 1 when an addend is out of range. The words then mean nothing.
    pub overflow: Tensor<1>,
}

pub(super) fn add_quantized(sum: FixedSum, addend: Tensor<1>, how: Quantization) -> FixedSum {
    let device = addend.device();
    let addend = Values::of(addend);
    let (words, is_in_range) = match sum.words.map(Values::of) {
        Some(mut words) => {
            let is_in_range = Cpu::best().add_quantized(words.make_mut(), &addend, how);
            (words.into_tensor(), is_in_range)
        }
        None => {
            let (words, is_in_range) = Cpu::best().quantize(&addend, how);
            (host::flat(words), is_in_range)
        }
    };
    FixedSum {
        overflow: if is_in_range {
            sum.overflow
        } else {
            sum.overflow.ones_like()
        },
        words: Some(host::send_to(words, device)),
    }
}

pub(super) fn add_integers(words: Tensor<1>, addend: Tensor<1>) -> Tensor<1> {
    let device = words.device();
    let mut words = Values::of(words);
    Cpu::best().add_integers(words.make_mut(), &Values::of(addend));
    host::send_to(words.into_tensor(), device)
}

pub(super) fn dequantize(words: Tensor<1>, scale: f32) -> Tensor<1> {
    let device = words.device();
    let mut words = Values::of(words);
    let len = words.len() / 2;
    Cpu::best().dequantize(words.make_mut(), scale);
    host::send_to(host::window(&words.into_tensor(), 0..len), device)
}

pub(super) fn integer_sum_of_squares(tensors: Vec<Tensor<1>>) -> Option<i128> {
    let mut total = 0i128;
    for tensor in tensors {
        total = total.checked_add(Cpu::best().integer_sum_of_squares(&Values::of(tensor))?)?;
    }
    Some(total)
}
