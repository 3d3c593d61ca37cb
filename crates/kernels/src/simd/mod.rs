//! One vector type per instruction set, and the dispatch between them.
//!
//! A vector has 16 lanes everywhere (one AVX-512 register, two of AVX2, four of NEON), so a kernel is written once.
//! This is our own layer because the matrix tile needs a register budget per instruction set and a transpose.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod dispatch;
pub(crate) mod narrow;
mod vector;

pub use dispatch::Cpu;
pub(crate) use dispatch::vectorized;
pub(crate) use vector::{LANES, Slot, Vector, bf16_bits, offsets, prefetch};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_special_values() {
        for cpu in Cpu::available() {
            let exp = |x: f32| vectorized!(cpu, |V| V::splat(x).exp().to_array()[0]);
            for step in -5900..8700 {
                let x = step as f32 / 100.0;
                let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
                assert!(
                    error.abs() < 2e-7,
                    "{}: exp({x}) is off by {error}",
                    cpu.name()
                );
            }
            assert_eq!(exp(f32::NEG_INFINITY), 0.0);
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
