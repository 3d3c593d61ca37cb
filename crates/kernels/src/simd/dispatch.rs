//! Which instruction sets this machine has, and running a kernel with one of them.

/// An instruction set that this machine has. All kernels are its methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu(pub(crate) Isa);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Cpu {
    /// The widest instruction set of this machine.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Isa::Portable))
    }

    /// Every instruction set of this machine, widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (
                Isa::Avx2,
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            ),
            #[cfg(target_arch = "aarch64")]
            (Isa::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (Isa::Portable, true),
        ]
        .into_iter()
        .filter_map(|(isa, present)| present.then_some(Self(isa)))
    }

    /// Whether it has an instruction for products of bf16.
    pub fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.0 == Isa::Avx512
            && is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw");
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// The instruction set's name, for logs.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => "NEON",
            Isa::Portable => "portable",
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
pub(crate) fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(crate) fn with_avx512_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
pub(crate) fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Makes a closure `FnOnce` alone. Any other kind is called through a shim that the compiler does not inline.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn once<R, F: FnOnce() -> R>(body: F) -> F {
    body
}

/// Compiles `$body` once per instruction set, with `$V` as its [`Vector`], and runs the one that `$cpu` names. A body that
/// leaves the vectorizing to the compiler calls it `_V`.
///
/// Only this and `paired!` name a vector type, which is what makes their safe methods sound. Functions that `$body`
/// calls with vectors must be `#[inline(always)]`, or they are compiled without the instruction set.
macro_rules! vectorized {
    ($cpu:expr, |$V:ident| $body:expr) => {
        match $cpu.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::dispatch::Isa::Avx512 => {
                type $V = $crate::simd::avx512::Avx512;
                let body = $crate::simd::dispatch::once(
                    #[inline(always)]
                    || $body,
                );
                // SAFETY: a `Cpu` holds only instruction sets that were detected.
                unsafe { $crate::simd::dispatch::with_avx512(body) }
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::dispatch::Isa::Avx2 => {
                type $V = $crate::simd::narrow::Avx2;
                let body = $crate::simd::dispatch::once(
                    #[inline(always)]
                    || $body,
                );
                // SAFETY: a `Cpu` holds only instruction sets that were detected.
                unsafe { $crate::simd::dispatch::with_avx2(body) }
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::dispatch::Isa::Neon => {
                type $V = $crate::simd::narrow::Neon;
                $body
            }
            $crate::simd::dispatch::Isa::Portable => {
                type $V = $crate::simd::narrow::Portable;
                $body
            }
        }
    };
}
pub(crate) use vectorized;
