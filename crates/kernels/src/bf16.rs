//! Values kept as bf16, by their bits.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{Unwritten, even_task_len, new_rows};
use crate::simd::{bf16_bits, vectorized};

impl Cpu {
    /// Each value as the nearest bf16.
    pub fn narrow(self, values: &[f32]) -> Vec<u16> {
        let mut narrow = Vec::with_capacity(values.len());
        let task_len = even_task_len(values.len(), 1);
        let tasks = narrow
            .spare_capacity_mut()
            .par_chunks_mut(task_len)
            .zip(values.par_chunks(task_len));
        tasks.for_each(|(out, values)| {
            vectorized!(self, |_V| for (out, value) in out.iter_mut().zip(values) {
                out.write((bf16_bits(value.to_bits()) >> 16) as u16);
            })
        });
        // SAFETY: the tasks wrote an element for each value.
        unsafe { narrow.set_len(values.len()) };
        narrow
    }

    /// The reverse of [`Cpu::narrow`].
    pub fn widen(self, narrow: &[u16]) -> Vec<f32> {
        let task = |range: std::ops::Range<usize>, out: &mut [Unwritten]| {
            vectorized!(
                self,
                |_V| for (out, &bits) in out.iter_mut().zip(&narrow[range.clone()]) {
                    out.write(f32::from_bits(u32::from(bits) << 16));
                }
            )
        };
        // SAFETY: the task writes all of its part.
        unsafe { new_rows(narrow.len(), 1, task).0 }
    }
}

#[test]
fn narrowing_rounds_to_even_and_keeps_special_values() {
    let cases = [
        (0x3f80_7fff, 0x3f80),
        (0x3f80_8000, 0x3f80),
        (0x3f80_8001, 0x3f81),
        (0xbf81_8000, 0xbf82),
        (0x7f7f_ffff, 0x7f80),
        (0xff80_0000, 0xff80),
        (0x7fff_ffff, 0x7fff),
        (0x7f80_0001, 0x7fc0),
    ];
    let (values, expected): (Vec<_>, Vec<u16>) = cases
        .repeat(5001)
        .into_iter()
        .map(|(wide, narrow)| (f32::from_bits(wide), narrow))
        .unzip();
    for cpu in Cpu::available() {
        assert!(
            cpu.narrow(&values) == expected && cpu.narrow(&cpu.widen(&expected)) == expected,
            "{}",
            cpu.name()
        );
    }
}
