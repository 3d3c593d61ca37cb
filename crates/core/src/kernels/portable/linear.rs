//! Matrix products and biases.

use burn::Tensor;
use burn::tensor::DType;

use crate::Result;
use crate::host::{cast, flatten, widen};
use crate::kernels::spec::{Destination, Matrix};

pub fn cast_all(tensors: Vec<Tensor<1>>, dtype: DType) -> Vec<Tensor<1>> {
    tensors
        .into_iter()
        .map(|tensor| cast(tensor, dtype))
        .collect()
}

/// `a · b` in `f32`, of operands that are rounded to `dtype` and have the same leading dimensions.
pub fn product<const D: usize>(dtype: DType, a: Tensor<D>, b: Tensor<D>) -> Result<Tensor<D>> {
    let a = cast(a, dtype);
    let b = cast(b, dtype);
    #[cfg(feature = "gpu")]
    if !crate::host::is_cpu(&a.device()) {
        return product_on_gpu(a, b);
    }
    Ok(widen(a).matmul(widen(b)))
}

/// Burn's own product would round `f32` operands to TF32's 10 bits on CUDA, and a product of bf16 operands to bf16.
/// So this calls the library behind it, and states the types.
#[cfg(feature = "gpu")]
fn product_on_gpu<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Result<Tensor<D>> {
    use burn::backend::Cube;
    use burn::backend::cubecl::dtype_to_elem_type;
    use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
    use cubek::matmul::multi_level::Strategy;
    use cubek::std::InputBinding;

    use crate::Error;

    let mut shape = a.dims();
    shape[D - 1] = b.dims()[D - 1];
    let result = Tensor::empty(shape, (&a.device(), DType::F32));
    let operand = dtype_to_elem_type(a.dtype());
    let globals = MatmulGlobalElems {
        lhs: operand,
        rhs: operand,
        out: dtype_to_elem_type(DType::F32),
    };
    let launch = |strategy: Strategy| -> Result<(), String> {
        let on_gpu = |x: &Tensor<D>| {
            x.clone()
                .try_into_primitive::<Cube>()
                .map_err(|error| format!("{error:?}"))
        };
        let left = InputBinding::new(on_gpu(&a)?.binding(), operand);
        let right = InputBinding::new(on_gpu(&b)?.binding(), operand);
        let out = on_gpu(&result)?;
        let client = out.client.clone();
        let mut types = MatmulElems::from_globals(&globals);
        cubek::matmul::launch::launch_ref(
            &strategy.into(),
            &client,
            left,
            right,
            out.binding(),
            &mut types,
        )
        .map_err(|error| error.to_string())
    };

    // Tensor cores are exact for bf16 operands, but not every device and shape allows them.
    if a.dtype() == DType::BF16 && launch(Strategy::SimpleCyclicCmma(Default::default())).is_ok() {
        return Ok(result);
    }
    match launch(Strategy::SimpleUnit(Default::default())) {
        Ok(()) => Ok(result),
        Err(cause) => Err(Error::Device(format!(
            "the device cannot multiply {:?} by {:?} values ({cause}); use a smaller micro-batch or another device",
            a.dims(),
            b.dims()
        ))),
    }
}

fn as_tensor(matrix: Matrix, dtype: DType) -> Tensor<2> {
    let shape = matrix.stored_shape();
    let stored = cast(matrix.values, dtype).reshape(shape);
    if matrix.transposed {
        stored.transpose()
    } else {
        stored
    }
}

pub fn matmul(dtype: DType, a: Matrix, b: Matrix, destination: Destination) -> Result<Tensor<1>> {
    let product = flatten(product(dtype, as_tensor(a, dtype), as_tensor(b, dtype))?);
    Ok(match destination {
        Destination::New(dtype) => cast(product, dtype),
        Destination::AddTo(sum) => {
            let dtype = sum.dtype();
            cast(widen(sum) + product, dtype)
        }
    })
}

pub fn add_bias(x: Tensor<3>, bias: Tensor<1>) -> Tensor<3> {
    let dtype = x.dtype();
    cast(widen(x) + bias.unsqueeze(), dtype)
}

pub fn sum_rows(rows: Tensor<2>, sum: Option<Tensor<1>>) -> Tensor<1> {
    let total = flatten(widen(rows).sum_dim(0));
    match sum {
        Some(sum) => sum + total,
        None => total,
    }
}
