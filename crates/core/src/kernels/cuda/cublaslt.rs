//! Matrix products by cuBLASLt.
//!
//! cuBLASLt's matrices are column-major, so it sees each of ours transposed. It is therefore asked for `Cᵀ = Bᵀ · Aᵀ`,
//! which leaves `C` row-major in memory.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;

use burn::Tensor;
use burn::tensor::{DType, Device};
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys;
use cudarc::driver::sys::CUstream;

use super::install::check_cublaslt;
use crate::kernels::gpu::{Buffer, Gpu, profile};
use crate::kernels::spec::{Destination, Matrix};
use crate::{Error, Result};

/// What NVIDIA recommends for Hopper, whose fastest algorithms need it.
const WORKSPACE_BYTES: usize = 32 << 20;
/// `CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE`: a split inner dimension is summed afterwards, in `f32` and in a fixed order.
const REPEATABLE_REDUCTION: u32 = 2;

/// A matrix as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stored {
    rows: usize,
    row_len: usize,
    dtype: DType,
    transposed: bool,
}

impl Stored {
    fn of(matrix: &Matrix) -> Self {
        let [rows, row_len] = matrix.stored_shape();
        Self {
            rows,
            row_len,
            dtype: matrix.values.dtype(),
            transposed: matrix.transposed,
        }
    }

    fn layout(self) -> Result<sys::cublasLtMatrixLayout_t, CublasError> {
        let dtype = match self.dtype {
            DType::F32 => sys::cudaDataType::CUDA_R_32F,
            DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
            DType::F16 => sys::cudaDataType::CUDA_R_16F,
            _ => {
                return Err(CublasError(
                    sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED,
                ));
            }
        };
        lt::create_matrix_layout(
            dtype,
            self.row_len as u64,
            self.rows as u64,
            self.row_len as i64,
        )
    }
}

/// The shapes and types of `c = a · b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Product {
    a: Stored,
    b: Stored,
    c: Stored,
}

/// cuBLASLt's descriptors of a product, and the algorithm that its heuristic chose. Nothing is timed, so the choice is
/// the same in every run.
struct Plan {
    operation: sys::cublasLtMatmulDesc_t,
    a: sys::cublasLtMatrixLayout_t,
    b: sys::cublasLtMatrixLayout_t,
    c: sys::cublasLtMatrixLayout_t,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

fn pointer_to<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

impl Plan {
    fn new(handle: sys::cublasLtHandle_t, product: Product) -> Result<Self, CublasError> {
        use sys::cublasLtMatmulDescAttributes_t::{
            CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB,
        };
        use sys::cublasLtMatmulPreferenceAttributes_t::{
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        };

        // This compute type never rounds `f32` operands to TF32.
        let operation = lt::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let a = product.a.layout()?;
        let b = product.b.layout()?;
        let c = product.c.layout()?;
        let preference = lt::create_matmul_pref()?;
        // `cublasOperation_t` is an `int`, with 1 for a transposed operand.
        let transposes_first = i32::from(product.b.transposed);
        let transposes_second = i32::from(product.a.transposed);
        let workspace = WORKSPACE_BYTES as u64;
        // SAFETY: the descriptors were just made, and each attribute is a value of the type and size that it documents.
        let algorithm = unsafe {
            lt::set_matmul_desc_attribute(
                operation,
                CUBLASLT_MATMUL_DESC_TRANSA,
                pointer_to(&transposes_first),
                4,
            )?;
            lt::set_matmul_desc_attribute(
                operation,
                CUBLASLT_MATMUL_DESC_TRANSB,
                pointer_to(&transposes_second),
                4,
            )?;
            lt::set_matmul_pref_attribute(
                preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                pointer_to(&workspace),
                8,
            )?;
            let scheme = pointer_to(&REPEATABLE_REDUCTION);
            lt::set_matmul_pref_attribute(
                preference,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                scheme,
                4,
            )?;
            let found = lt::get_matmul_algo_heuristic(handle, operation, b, a, c, c, preference);
            lt::destroy_matmul_pref(preference)?;
            found?.algo
        };
        Ok(Self {
            operation,
            a,
            b,
            c,
            algorithm,
        })
    }
}

/// cuBLASLt on one device.
struct Library {
    device: Device,
    handle: sys::cublasLtHandle_t,
    plans: HashMap<Product, Plan>,
}

thread_local! {
    /// Only the thread that serves a device calls cuBLASLt for it. These last as long as that thread, as its kernels do.
    static LIBRARIES: RefCell<Vec<Library>> = const { RefCell::new(Vec::new()) };
}

/// One call, as it travels to the device's thread.
struct Call {
    device: Device,
    product: Product,
    accumulates: bool,
}

impl Call {
    fn run(
        &self,
        libraries: &mut Vec<Library>,
        stream: CUstream,
        [a, b, workspace, c]: [u64; 4],
    ) -> Result<(), CublasError> {
        let library = match libraries
            .iter()
            .position(|library| library.device == self.device)
        {
            Some(index) => &mut libraries[index],
            None => libraries.push_mut(Library {
                device: self.device.clone(),
                handle: lt::create_handle()?,
                plans: HashMap::new(),
            }),
        };
        let plan = match library.plans.entry(self.product) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Plan::new(library.handle, self.product)?),
        };
        let alpha = 1.0f32;
        let beta = f32::from(self.accumulates);
        // SAFETY: `CublasLt::matmul` checked that each buffer has the size and type of its layout. The buffers are
        // pinned during this call, and anything that reuses them later is behind it on the same stream.
        unsafe {
            lt::matmul(
                library.handle,
                plan.operation,
                pointer_to(&alpha),
                pointer_to(&beta),
                b as *const c_void,
                plan.b,
                a as *const c_void,
                plan.a,
                c as *const c_void,
                plan.c,
                c as *mut c_void,
                plan.c,
                &plan.algorithm,
                workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream.cast(),
            )
        }
    }
}

/// One rank's use of cuBLASLt.
pub(crate) struct CublasLt {
    gpu: Gpu,
    workspace: Buffer,
}

impl CublasLt {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        check_cublaslt()?;
        Ok(Self {
            gpu: gpu.clone(),
            workspace: gpu.empty(WORKSPACE_BYTES / 4, DType::F32)?,
        })
    }

    /// Both operands must have one type. A sum is added to in place, which is how gradients accumulate in `f32`.
    pub(crate) fn matmul(
        &self,
        a: Matrix,
        b: Matrix,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let [rows, depth] = a.shape();
        let [b_depth, columns] = b.shape();
        let (output, accumulates) = self.gpu.product_output(destination, rows * columns)?;
        let c = Stored {
            rows,
            row_len: columns,
            dtype: output.dtype(),
            transposed: false,
        };
        let product = Product {
            a: Stored::of(&a),
            b: Stored::of(&b),
            c,
        };
        if depth != b_depth || output.count() != rows * columns {
            return Err(Error::Engine(
                format!("the shapes of {product:?} do not agree").into(),
            ));
        }

        let a = Buffer::of(a.values)?;
        let b = Buffer::of(b.values)?;
        let call = Call {
            device: self.gpu.device().clone(),
            product,
            accumulates,
        };
        profile::vendor_call("cuBLASLt matmul", || {
            self.gpu.enqueue(
                &[&a, &b, &self.workspace],
                &[&output],
                move |stream, addresses| {
                    let addresses = std::array::from_fn(|buffer| addresses[buffer]);
                    LIBRARIES
                        .with_borrow_mut(|libraries| call.run(libraries, stream, addresses))
                        .map_err(|error| format!("cuBLASLt refused {product:?} with {error}"))
                },
            );
        });
        Ok(output.into_flat())
    }
}
