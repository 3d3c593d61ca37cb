//! Every GPU kernel against its portable definition, on odd shapes.
//!
//! These run on CUDA if it is built, otherwise on wgpu, or as `ASHLOOM_TEST_DEVICE` says. Without a device they fail.

use ashloom_kernels::Key;
use burn::Tensor;
use burn::tensor::{DType, Device};

use super::fast_path::FastPath;
use super::gpu::{Gpu, GpuKernels};
use super::interface::Kernels;
use super::self_test::{Sizes, check, outcomes};
use super::spec::{Destination, Matrix};
use crate::Result;

pub(crate) fn device() -> Device {
    let default = if cfg!(feature = "cuda") {
        "cuda"
    } else {
        "wgpu"
    };
    match std::env::var("ASHLOOM_TEST_DEVICE")
        .as_deref()
        .unwrap_or(default)
    {
        #[cfg(feature = "cuda")]
        "cuda" => Device::cuda(0),
        #[cfg(feature = "wgpu")]
        "wgpu" => Device::wgpu(burn::tensor::DeviceKind::DefaultDevice),
        other => panic!("this build has no device `{other}`"),
    }
}

/// bf16 where the device has it. Software Vulkan has only f16, which takes the same paths.
pub(crate) fn half_dtype(device: &Device) -> DType {
    if device.supports_dtype(DType::BF16) {
        DType::BF16
    } else {
        DType::F16
    }
}

/// Kernels that use every path that `device` has for `dtype`.
pub(crate) fn fastest(device: &Device, dtype: DType) -> impl Kernels + use<> {
    let gpu = Gpu::new(device).unwrap();
    GpuKernels::new(
        &gpu,
        dtype,
        GpuKernels::possible_paths(&gpu, dtype)
            .into_iter()
            .collect(),
    )
    .unwrap()
}

fn draw(case: u64) -> Sizes {
    let up_to =
        |name: &str, most: usize| 1 + (Key::new(case).named(name).bits() % most as u64) as usize;
    // Every other case has sizes that can be read as vectors.
    let unit = if case.is_multiple_of(2) { 4 } else { 1 };
    let seq = if case == 3 { 1 } else { 1 + up_to("seq", 150) };
    Sizes {
        batch: 1 + case as usize % 3,
        seq,
        width: unit * (2 + up_to("width", 300)),
        vocab: unit * (4 + up_to("vocab", 200)),
        kv_heads: up_to("kv_heads", 2),
        group: [2, 1, 5, 3][case as usize % 4],
        head_dim: [64, 7, 24, 38, 128, 16][case as usize % 6],
        cached: if case.is_multiple_of(3) {
            up_to("cached", 90)
        } else {
            0
        },
        window: if case % 4 < 2 {
            2 + up_to("window", seq)
        } else {
            usize::MAX
        },
        document_len: 2 + up_to("document", 80),
        attention_dropout: case % 4 == 1 || case % 4 == 2,
        has_score_terms: !case.is_multiple_of(3),
        lookahead: if case % 4 == 1 {
            up_to("lookahead", 100)
        } else {
            0
        },
    }
}

fn assert_matches(path: FastPath, dtype: DType, cases: std::ops::Range<u64>) {
    let device = device();
    let gpu = Gpu::new(&device).unwrap();
    assert!(
        GpuKernels::possible_paths(&gpu, dtype).contains(&path),
        "this device has no `{path}` in {dtype:?}"
    );
    let kernels = GpuKernels::new(&gpu, dtype, [path].into()).unwrap();
    for sizes in cases.map(draw) {
        if let Err(cause) = check(path, &kernels, &device, sizes) {
            panic!("`{path}` in {dtype:?}: {cause}, at {sizes:?}");
        }
        let bits = || -> Vec<u32> {
            let outcomes = outcomes(path, &kernels, &device, sizes).unwrap();
            outcomes
                .into_iter()
                .flat_map(|outcome| outcome.values)
                .map(f32::to_bits)
                .collect()
        };
        assert!(
            bits() == bits(),
            "`{path}` in {dtype:?} does not repeat, at {sizes:?}"
        );
    }
}

fn assert_all_match(dtype: DType, cases: std::ops::Range<u64>) {
    let gpu = Gpu::new(&device()).unwrap();
    for path in GpuKernels::possible_paths(&gpu, dtype) {
        if path != FastPath::TensorCoreAttention {
            assert_matches(path, dtype, cases.clone());
        }
    }
}

#[test]
fn each_kernel_matches_its_portable_definition_in_f32() {
    assert_all_match(DType::F32, 0..6);
}

#[test]
fn each_kernel_matches_its_portable_definition_in_16_bits() {
    assert_all_match(half_dtype(&device()), 0..2);
}

/// On software Vulkan this needs the cooperative matrices of Mesa 25.2 or later.
#[test]
fn attention_on_tensor_cores_matches_its_portable_definition() {
    assert_matches(FastPath::TensorCoreAttention, half_dtype(&device()), 0..6);
}

#[test]
fn the_self_test_notices_a_kernel_that_is_slightly_wrong() {
    /// Forgets to add to the sum so far.
    #[derive(Debug)]
    struct Forgetful<K>(K);

    impl<K: Kernels> Kernels for Forgetful<K> {
        fn compute_dtype(&self) -> DType {
            DType::F32
        }
        fn matmul(&self, a: Matrix, b: Matrix, _: Destination) -> Result<Tensor<1>> {
            self.0.matmul(a, b, Destination::New(DType::F32))
        }
    }

    let device = device();
    let cause = check(
        FastPath::Matmul,
        &Forgetful(fastest(&device, DType::F32)),
        &device,
        Sizes::at_start(None),
    );
    assert!(cause.unwrap_err().contains("`grad_weight` is off"));
}

#[test]
fn a_tensor_beyond_the_limit_of_a_buffer_is_refused() {
    let gpu = Gpu::new(&device()).unwrap();
    let refusal = gpu
        .empty(gpu.most_values(DType::F32) + 1, DType::F32)
        .err()
        .unwrap();
    assert!(
        refusal
            .to_string()
            .contains("in one buffer; use a smaller --micro-batch"),
        "{refusal}"
    );
}
