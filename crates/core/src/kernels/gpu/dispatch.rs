//! Sends each kernel call on a GPU to its fast path, or to the portable definition if that path is off.

use std::collections::BTreeSet;
use std::fmt;

use ashloom_kernels::Quantization;
use burn::Tensor;
use burn::tensor::{DType, Int};

use super::attention::TensorCores;
use super::buffer::Gpu;
#[cfg(feature = "cuda")]
use crate::kernels::cuda::CublasLt;
use crate::kernels::expert_spec::{RowGroups, RowSources};
use crate::kernels::fast_path::FastPath;
use crate::kernels::fixed_point::{self, FixedSum};
use crate::kernels::interface::Kernels;
use crate::kernels::portable;
use crate::kernels::spec::*;
use crate::{Result, host};

/// Logits are padded to a multiple of this many columns, unless they already are a multiple of 8. Tensor cores are
/// several times slower on rows that do not start at multiples of 16 bytes, and GPT-2's vocabulary is odd.
const LOGITS_ALIGNMENT: usize = 64;

pub(crate) struct GpuKernels {
    gpu: Gpu,
    compute_dtype: DType,
    paths: BTreeSet<FastPath>,
    /// `None` if attention does not use them.
    tensor_cores: Option<TensorCores>,
    #[cfg(feature = "cuda")]
    cublaslt: Option<CublasLt>,
}

impl GpuKernels {
    /// The paths that `gpu` has for this compute type. Of two for the same work, the faster comes first.
    pub(crate) fn possible_paths(gpu: &Gpu, compute_dtype: DType) -> Vec<FastPath> {
        use FastPath::*;

        let is_possible = |path: &FastPath| match path {
            Cublaslt => gpu.is_cuda(),
            // The portable product uses tensor cores for bf16, which makes it the faster.
            Matmul => compute_dtype != DType::BF16,
            TensorCoreAttention => TensorCores::of(gpu, compute_dtype).is_some(),
            Cast => compute_dtype != DType::F32,
            _ => true,
        };
        let all = [
            Cublaslt,
            Matmul,
            TensorCoreAttention,
            Attention,
            Norm,
            Bias,
            Rope,
            Activation,
            Dropout,
            Embedding,
            Loss,
            Cast,
            GradNorm,
            Adamw,
            Routing,
            GroupedMatmul,
            FixedPoint,
        ];
        all.into_iter().filter(is_possible).collect()
    }

    /// Kernels that use these of the possible paths.
    pub(crate) fn new(gpu: &Gpu, compute_dtype: DType, paths: BTreeSet<FastPath>) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            compute_dtype,
            tensor_cores: TensorCores::of(gpu, compute_dtype)
                .filter(|_| paths.contains(&FastPath::TensorCoreAttention)),
            #[cfg(feature = "cuda")]
            cublaslt: paths
                .contains(&FastPath::Cublaslt)
                .then(|| CublasLt::new(gpu))
                .transpose()?,
            paths,
        })
    }

    fn uses(&self, path: FastPath) -> bool {
        self.paths.contains(&path)
    }

    fn in_compute_dtype(&self, operands: [Matrix; 2]) -> [Matrix; 2] {
        operands.map(|matrix| Matrix {
            values: host::cast(matrix.values, self.compute_dtype),
            ..matrix
        })
    }

    fn uses_flash_attention(&self) -> bool {
        self.tensor_cores.is_some() || self.uses(FastPath::Attention)
    }
}

impl fmt::Debug for GpuKernels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("GpuKernels")
            .field(&self.compute_dtype)
            .field(&self.paths)
            .finish()
    }
}

impl Kernels for GpuKernels {
    fn compute_dtype(&self) -> DType {
        self.compute_dtype
    }

    fn cast_weights(&self, weights: Vec<Tensor<1>>) -> Result<Vec<Tensor<1>>> {
        if !self.uses(FastPath::Cast) {
            return Ok(portable::cast_all(weights, self.compute_dtype));
        }
        self.gpu.cast_weights(weights, self.compute_dtype)
    }

    fn matmul(&self, a: Matrix, b: Matrix, destination: Destination) -> Result<Tensor<1>> {
        let [a, b] = self.in_compute_dtype([a, b]);
        #[cfg(feature = "cuda")]
        if let Some(cublaslt) = &self.cublaslt {
            return cublaslt.matmul(a, b, destination);
        }
        if !self.uses(FastPath::Matmul) {
            return portable::matmul(self.compute_dtype, a, b, destination);
        }
        self.gpu.matmul(a, b, destination)
    }

    fn grouped_matmul(
        &self,
        x: Matrix,
        weights: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let [x, weights] = self.in_compute_dtype([x, weights]);
        if !self.uses(FastPath::GroupedMatmul) {
            return portable::grouped_matmul(
                |a, b, to| self.matmul(a, b, to),
                x,
                weights,
                groups,
                destination,
            );
        }
        self.gpu.grouped_matmul(x, weights, groups, destination)
    }

    fn grouped_weight_gradient(
        &self,
        a: Matrix,
        b: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let [a, b] = self.in_compute_dtype([a, b]);
        if !self.uses(FastPath::GroupedMatmul) {
            return portable::grouped_weight_gradient(
                |a, b, to| self.matmul(a, b, to),
                a,
                b,
                groups,
                destination,
            );
        }
        self.gpu.grouped_weight_gradient(a, b, groups, destination)
    }

    fn top_k(&self, scores: Tensor<2>, k: usize) -> Result<Tensor<1, Int>> {
        if !self.uses(FastPath::Routing) {
            return Ok(portable::top_k(scores, k));
        }
        self.gpu.top_k(scores, k)
    }

    fn gather_rows(
        &self,
        x: Tensor<2>,
        sources: &RowSources,
        weights: Option<Tensor<1>>,
        dtype: DType,
    ) -> Result<Tensor<2>> {
        if !self.uses(FastPath::Routing) {
            return Ok(portable::gather_rows(x, sources, weights, dtype));
        }
        self.gpu.gather_rows(x, sources, weights, dtype)
    }

    fn dot_rows(&self, a: Tensor<2>, x: Tensor<2>, sources: &RowSources) -> Result<Tensor<1>> {
        if !self.uses(FastPath::Routing) {
            return Ok(portable::dot_rows(a, x, sources));
        }
        self.gpu.dot_rows(a, x, sources)
    }

    fn add_bias(&self, x: Tensor<3>, bias: Tensor<1>) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Bias) {
            return Ok(portable::add_bias(x, bias));
        }
        self.gpu.add_bias(x, bias)
    }

    fn sum_rows(&self, rows: Tensor<2>, sum: Option<Tensor<1>>) -> Result<Tensor<1>> {
        if !self.uses(FastPath::Bias) {
            return Ok(portable::sum_rows(rows, sum));
        }
        self.gpu.sum_rows(rows, sum)
    }

    fn norm(
        &self,
        spec: NormSpec,
        x: Tensor<3>,
        branch: Option<Tensor<3>>,
        bias: Option<Tensor<1>>,
    ) -> Result<Normed> {
        if !self.uses(FastPath::Norm) {
            return Ok(portable::norm(spec, x, branch, bias));
        }
        self.gpu.norm(spec, x, branch, bias)
    }

    fn norm_backward(
        &self,
        spec: NormSpec,
        input: Tensor<3>,
        grad_output: Tensor<3>,
        grad_residual: Option<Tensor<3>>,
    ) -> Result<NormGradients> {
        if !self.uses(FastPath::Norm) {
            return Ok(portable::norm_backward(
                spec,
                input,
                grad_output,
                grad_residual,
            ));
        }
        self.gpu
            .norm_backward(spec, input, grad_output, grad_residual)
    }

    fn rope(
        &self,
        x: Tensor<3>,
        angles: Tensor<3>,
        layout: RopeLayout,
        inverse: bool,
    ) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Rope) {
            return Ok(portable::rope(x, angles, layout, inverse));
        }
        self.gpu.rope(x, angles, layout, inverse)
    }

    fn swiglu(&self, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Activation) {
            return Ok(portable::swiglu(gate, up));
        }
        self.gpu.swiglu(gate, up)
    }

    fn swiglu_backward(
        &self,
        gate: Tensor<3>,
        up: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<[Tensor<3>; 2]> {
        if !self.uses(FastPath::Activation) {
            return Ok(portable::swiglu_backward(gate, up, grad_output));
        }
        self.gpu.swiglu_backward(gate, up, grad_output)
    }

    fn gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Activation) {
            return Ok(portable::gelu(x));
        }
        self.gpu.gelu(x)
    }

    fn gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Activation) {
            return Ok(portable::gelu_backward(x, grad_output));
        }
        self.gpu.gelu_backward(x, grad_output)
    }

    fn dropout(&self, spec: &DropoutSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        if !self.uses(FastPath::Dropout) {
            return Ok(portable::dropout(spec, x));
        }
        self.gpu.dropout(spec, x)
    }

    fn embedding(
        &self,
        rows: &TableRows,
        table: Tensor<1>,
        ids: Tensor<1, Int>,
    ) -> Result<Embedded> {
        if !self.uses(FastPath::Embedding) {
            return Ok(portable::embedding(rows, table, ids));
        }
        self.gpu.embedding(rows, table, ids)
    }

    fn embedding_backward(
        &self,
        rows: &TableRows,
        ids: Tensor<1, Int>,
        grad_output: Tensor<2>,
        sum: Option<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        if !self.uses(FastPath::Embedding) {
            return Ok(portable::embedding_backward(rows, ids, grad_output, sum));
        }
        self.gpu.embedding_backward(rows, ids, grad_output, sum)
    }

    fn attention(&self, spec: &AttentionSpec, qkv: Qkv) -> Result<Attended> {
        if !self.uses_flash_attention() {
            return portable::attention(spec, qkv);
        }
        self.gpu.attention(spec, qkv, self.tensor_cores)
    }

    fn attention_backward(
        &self,
        spec: &AttentionSpec,
        qkv: Qkv,
        forward: Option<Attended>,
        grad_output: Tensor<3>,
    ) -> Result<AttentionGradients> {
        // A bias's gradient sums along the diagonals of the scores, which cross the kernels' tiles.
        if !self.uses_flash_attention() || spec.is_bias_trained {
            return portable::attention_backward(spec, qkv, grad_output);
        }
        self.gpu
            .attention_backward(spec, qkv, forward, grad_output, self.tensor_cores)
    }

    fn logits_blocks(&self, size: LogitsSize, _is_gradient_known: bool) -> Option<LogitsBlocks> {
        let pads = self.compute_dtype != DType::F32 && !size.vocab.is_multiple_of(8);
        let columns = if pads {
            size.vocab.next_multiple_of(LOGITS_ALIGNMENT)
        } else {
            size.vocab
        };
        // The portable loss holds several `f32` copies of a block.
        let wanted = if self.uses(FastPath::Loss) {
            size.block_on_gpu()
        } else {
            size.block_on_cpu()
        };
        let tokens = size.even_block(wanted.min(self.gpu.most_values(DType::F32) / columns));
        Some(LogitsBlocks { tokens, columns })
    }

    fn loss_terms(&self, logits: TokenLogits) -> Result<Tensor<2>> {
        if !self.uses(FastPath::Loss) {
            return Ok(portable::loss_terms(logits));
        }
        self.gpu.loss_terms(logits)
    }

    fn loss_terms_backward(
        &self,
        logits: TokenLogits,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Tensor<2>> {
        if !self.uses(FastPath::Loss) {
            return Ok(portable::loss_terms_backward(logits, terms, grad_terms));
        }
        self.gpu.loss_terms_backward(logits, terms, grad_terms)
    }

    fn sums_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<SumsOfSquares> {
        if !self.uses(FastPath::GradNorm) {
            return Ok(portable::sums_of_squares(tensors));
        }
        self.gpu.sums_of_squares(tensors)
    }

    fn add_quantized(
        &self,
        sum: FixedSum,
        addend: Tensor<1>,
        how: Quantization,
    ) -> Result<FixedSum> {
        if !self.uses(FastPath::FixedPoint) {
            return Ok(fixed_point::add_quantized(sum, addend, how));
        }
        self.gpu.add_quantized(sum, addend, how)
    }

    fn add_integers(&self, words: Tensor<1>, addend: Tensor<1>) -> Result<Tensor<1>> {
        if !self.uses(FastPath::FixedPoint) {
            return Ok(fixed_point::add_integers(words, addend));
        }
        self.gpu.add_integers(words, addend)
    }

    fn dequantize(&self, words: Tensor<1>, scale: f32) -> Result<Tensor<1>> {
        if !self.uses(FastPath::FixedPoint) {
            return Ok(fixed_point::dequantize(words, scale));
        }
        self.gpu.dequantize(words, scale)
    }

    fn integer_sum_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<Option<i128>> {
        if !self.uses(FastPath::FixedPoint) {
            return Ok(fixed_point::integer_sum_of_squares(tensors));
        }
        self.gpu.integer_sum_of_squares(tensors)
    }

    fn adamw(&self, updates: Vec<AdamWUpdate>) -> Result<Vec<AdamWState>> {
        if !self.uses(FastPath::Adamw) {
            return Ok(updates.into_iter().map(portable::adamw).collect());
        }
        self.gpu.adamw(updates)
    }
}
