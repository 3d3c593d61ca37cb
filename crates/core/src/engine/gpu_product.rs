//! Matrix products on a GPU.
//!
//! Burn's own would round `f32` operands to TF32's 10 bits on CUDA, and a product of bf16 operands to bf16.

use burn::Tensor;
use burn::backend::Cube;
use burn::cubecl::prelude::Scalar;
use burn::tensor::{DType, bf16};
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;

/// `a · b` in `f32`, of two `f32` or two bf16 tensors with the same leading axes. `None` if they are not on a GPU.
pub(super) fn product<const D: usize>(a: &Tensor<D>, b: &Tensor<D>) -> Option<Tensor<D>> {
    let tensor_cores = (a.dtype() == DType::BF16).then(|| Strategy::SimpleCyclicCmma(Default::default()));
    tensor_cores.into_iter().chain([Strategy::SimpleUnit(Default::default())]).find_map(|strategy| by(strategy, a, b))
}

/// `None` also if the device or the shapes do not allow `strategy`.
fn by<const D: usize>(strategy: Strategy, a: &Tensor<D>, b: &Tensor<D>) -> Option<Tensor<D>> {
    let on_gpu = |x: &Tensor<D>| x.clone().try_into_primitive::<Cube>().ok();
    let (left, right) = (on_gpu(a)?, on_gpu(b)?);
    let mut shape = a.dims();
    shape[D - 1] = b.dims()[D - 1];
    let result = Tensor::empty(shape, (&a.device(), DType::F32));
    let (out, wide) = (on_gpu(&result)?, f32::elem_type_native());
    let operand = if a.dtype() == DType::BF16 { bf16::elem_type_native() } else { wide };
    let mut types = MatmulElems::from_globals(&MatmulGlobalElems { lhs: operand, rhs: operand, out: wide });
    let client = out.client.clone();
    let [left, right] = [left, right].map(|x| InputBinding::new(x.binding(), operand));
    cubek::matmul::launch::launch_ref(&strategy.into(), &client, left, right, out.binding(), &mut types).ok()?;
    Some(result)
}
