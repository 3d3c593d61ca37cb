//! The SIMD kernels of `ashloom-kernels`, on Burn's CPU tensors.

mod arguments;

use arguments::{
    StoredMatrix, ints, row_keys, row_starts, with_attention, with_delta_rule, with_short_conv,
};
use ashloom_kernels::{self as simd, ClampedSwiglu, Cpu};
use burn::Tensor;
use burn::tensor::{DType, Int, TensorData};

use super::bf16_bits::{Bf16Bits, bf16_tensor};
use super::expert_spec::{RowGroups, RowSources};
use super::interface::Kernels;
use super::recurrent_spec::{
    DeltaInputs, DeltaOutput, DeltaShape, ShortConvGradients, ShortConvSpec,
};
use super::spec::*;
use crate::Result;
use crate::host::{self, Values};

/// The CPU's kernels. Their tensors are always `f32`: in bf16 they round the operands of a product as they pack them,
/// and round the activations that are saved. Only a table that is looked up, or an operand of a product, may come in bf16.
#[derive(Debug)]
pub struct CpuKernels {
    /// The instruction set.
    pub cpu: Cpu,
    /// The precision.
    pub precision: Precision,
}

impl CpuKernels {
    /// `a · b` if `a` has only a few rows, and `b` is a weight in bf16 that is stored `[outputs, inputs]`.
    fn few_rows_times_bf16(&self, a: &Matrix, b: &Matrix) -> Option<Vec<f32>> {
        if a.transposed || !b.transposed || a.stored_shape()[0] > self.cpu.few_rows() {
            return None;
        }
        let weights = Bf16Bits::of(&b.values)?;
        let mut x = Values::of(a.values.clone());
        if self.precision == Precision::Bf16 {
            x = Values::of(host::flat(self.cpu.widen(&self.cpu.narrow(&x))));
        }
        Some(self.cpu.times_bf16_weights(&x, &weights, a.row_len))
    }

    /// The product of each pair, one after the other, within `len` values.
    fn matmul_each(
        &self,
        pairs: &[(simd::Operand, simd::Operand)],
        len: usize,
        destination: Destination,
    ) -> Tensor<1> {
        let products = self.cpu.products(self.precision == Precision::Bf16);
        match destination {
            Destination::New(_) => host::flat(products.matmul_each(pairs, len)),
            Destination::AddTo(sum) => {
                let mut sum = Values::of(sum);
                products.matmul_add_each(pairs, sum.make_mut());
                sum.into_tensor()
            }
        }
    }
}

impl Kernels for CpuKernels {
    fn compute_dtype(&self) -> DType {
        DType::F32
    }

    fn save(&self, x: Tensor<3>) -> SavedTensor {
        if self.precision == Precision::F32 {
            return SavedTensor::Tensor(x);
        }
        let shape = x.dims();
        SavedTensor::Rounded {
            cpu: self.cpu,
            tensor: bf16_tensor(self.cpu.narrow(&Values::of(x)), shape),
        }
    }

    fn add(&self, sum: Tensor<1>, addend: Tensor<1>) -> Tensor<1> {
        let mut sum = Values::of(sum);
        self.cpu.add_assign(sum.make_mut(), &Values::of(addend));
        sum.into_tensor()
    }

    fn matmul(&self, a: Matrix, b: Matrix, destination: Destination) -> Result<Tensor<1>> {
        if let Destination::New(_) = destination
            && let Some(product) = self.few_rows_times_bf16(&a, &b)
        {
            return Ok(host::flat(product));
        }
        let products = self.cpu.products(self.precision == Precision::Bf16);
        let [a, b] = [a, b].map(StoredMatrix::of);
        Ok(match destination {
            Destination::New(_) => host::flat(products.matmul(a.whole(), b.whole())),
            Destination::AddTo(sum) => {
                let mut sum = Values::of(sum);
                products.matmul_add(a.whole(), b.whole(), sum.make_mut());
                sum.into_tensor()
            }
        })
    }

    fn grouped_matmul(
        &self,
        x: Matrix,
        weights: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let rows_per_weight = weights.stored_shape()[0] / groups.ranges().len();
        let outputs = rows_per_weight * weights.row_len / x.row_len;
        let len = x.stored_shape()[0] * outputs;
        let [x, weights] = [x, weights].map(StoredMatrix::of);

        let mut pairs = Vec::new();
        for (group, rows) in groups.ranges().iter().enumerate() {
            let weight_rows = group * rows_per_weight..(group + 1) * rows_per_weight;
            pairs.push((x.rows(rows.clone()), weights.rows(weight_rows)));
        }
        Ok(self.matmul_each(&pairs, len, destination))
    }

    fn grouped_weight_gradient(
        &self,
        a: Matrix,
        b: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let len = groups.ranges().len() * a.row_len * b.row_len;
        let [a_transposed, b] = [a.transposed(), b].map(StoredMatrix::of);

        let mut pairs = Vec::new();
        for rows in groups.ranges() {
            pairs.push((a_transposed.rows(rows.clone()), b.rows(rows.clone())));
        }
        Ok(self.matmul_each(&pairs, len, destination))
    }

    fn top_k(&self, scores: Tensor<2>, k: usize) -> Result<Tensor<1, Int>> {
        let [rows, width] = scores.dims();
        let device = scores.device();
        let chosen = self.cpu.top_k(&Values::of(scores), width, k);
        Ok(Tensor::from_data(
            TensorData::new(chosen, [rows * k]),
            &device,
        ))
    }

    fn gather_rows(
        &self,
        x: Tensor<2>,
        sources: &RowSources,
        weights: Option<Tensor<1>>,
        _dtype: DType,
    ) -> Result<Tensor<2>> {
        let width = x.dims()[1];
        let shape = [sources.result_rows(), width];
        let sources = simd::RowSources {
            rows: &ints(&sources.rows),
            per_row: sources.per_row,
            width,
        };
        let weights = weights.map(Values::of);
        let rows = self
            .cpu
            .gather_rows(&Values::of(x), sources, weights.as_deref());
        Ok(host::tensor(rows, shape))
    }

    fn dot_rows(&self, a: Tensor<2>, x: Tensor<2>, sources: &RowSources) -> Result<Tensor<1>> {
        let sources = simd::RowSources {
            rows: &ints(&sources.rows),
            per_row: sources.per_row,
            width: x.dims()[1],
        };
        Ok(host::flat(self.cpu.dot_rows(
            &Values::of(a),
            &Values::of(x),
            sources,
        )))
    }

    fn add_bias(&self, x: Tensor<3>, bias: Tensor<1>) -> Result<Tensor<3>> {
        let mut x = Values::of(x);
        self.cpu.add_to_rows(x.make_mut(), &Values::of(bias));
        Ok(x.into_tensor())
    }

    fn sum_rows(&self, rows: Tensor<2>, sum: Option<Tensor<1>>) -> Result<Tensor<1>> {
        let width = rows.dims()[1];
        let total = host::flat(self.cpu.sum_rows(&Values::of(rows), width));
        Ok(match sum {
            Some(sum) => self.add(sum, total),
            None => total,
        })
    }

    fn norm(
        &self,
        spec: NormSpec,
        x: Tensor<3>,
        branch: Option<Tensor<3>>,
        bias: Option<Tensor<1>>,
    ) -> Result<Normed> {
        let shape = x.dims();
        // The branch has no other owner, so the sum takes its place.
        let input = match branch {
            Some(branch) => self
                .add(host::flatten(branch), host::flatten(x))
                .reshape(shape),
            None => x,
        };
        let norm = simd::Norm {
            weight: &Values::of(spec.weight),
            eps: spec.eps,
            centered: spec.centered,
        };
        let mut output = self.cpu.norm(norm, &Values::of(input.clone()));
        if let Some(bias) = bias {
            self.cpu.add_to_rows(&mut output, &Values::of(bias));
        }
        Ok(Normed {
            input,
            output: host::tensor(output, shape),
        })
    }

    fn norm_backward(
        &self,
        spec: NormSpec,
        input: Tensor<3>,
        grad_output: Tensor<3>,
        grad_residual: Option<Tensor<3>>,
    ) -> Result<NormGradients> {
        let shape = input.dims();
        let width = spec.weight.dims()[0];
        let norm = simd::Norm {
            weight: &Values::of(spec.weight),
            eps: spec.eps,
            centered: spec.centered,
        };
        let grad_residual = grad_residual.map(Values::of);
        let gradients = self.cpu.norm_backward(
            norm,
            &Values::of(input),
            &Values::of(grad_output),
            grad_residual.as_deref(),
        );
        Ok(NormGradients {
            input: host::tensor(gradients.input, shape),
            weight_rows: host::tensor(gradients.weight, [1, width]),
        })
    }

    fn rope(
        &self,
        x: Tensor<3>,
        angles: Tensor<3>,
        layout: RopeLayout,
        inverse: bool,
    ) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(
            self.cpu
                .rope(&Values::of(x), &Values::of(angles), layout, inverse),
            shape,
        ))
    }

    fn swiglu(&self, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
        let shape = gate.dims();
        Ok(host::tensor(
            self.cpu.swiglu(&Values::of(gate), &Values::of(up)),
            shape,
        ))
    }

    fn swiglu_backward(
        &self,
        gate: Tensor<3>,
        up: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<[Tensor<3>; 2]> {
        let mut gate = Values::of(gate);
        let mut up = Values::of(up);
        self.cpu
            .swiglu_backward(gate.make_mut(), up.make_mut(), &Values::of(grad_output));
        Ok([gate.into_tensor(), up.into_tensor()])
    }

    fn silu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(self.cpu.silu(&Values::of(x)), shape))
    }

    fn silu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        let grad_x = self
            .cpu
            .silu_backward(&Values::of(x), &Values::of(grad_output));
        Ok(host::tensor(grad_x, shape))
    }

    fn clamped_swiglu(&self, spec: ClampedSwiglu, pairs: Tensor<3>) -> Result<Tensor<3>> {
        let [batch, seq, width] = pairs.dims();
        let output = self.cpu.clamped_swiglu(spec, &Values::of(pairs));
        Ok(host::tensor(output, [batch, seq, width / 2]))
    }

    fn clamped_swiglu_backward(
        &self,
        spec: ClampedSwiglu,
        pairs: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<Tensor<3>> {
        let mut pairs = Values::of(pairs);
        self.cpu
            .clamped_swiglu_backward(spec, pairs.make_mut(), &Values::of(grad_output));
        Ok(pairs.into_tensor())
    }

    fn gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(self.cpu.gelu(&Values::of(x)), shape))
    }

    fn gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(
            self.cpu
                .gelu_backward(&Values::of(x), &Values::of(grad_output)),
            shape,
        ))
    }

    fn exact_gelu(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(self.cpu.exact_gelu(&Values::of(x)), shape))
    }

    fn exact_gelu_backward(&self, x: Tensor<3>, grad_output: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        let grad_x = self
            .cpu
            .exact_gelu_backward(&Values::of(x), &Values::of(grad_output));
        Ok(host::tensor(grad_x, shape))
    }

    fn dropout(&self, spec: &DropoutSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(host::tensor(
            self.cpu.dropout(
                &Values::of(x),
                spec.mask,
                &row_keys(spec),
                spec.first_column,
            ),
            shape,
        ))
    }

    fn embedding(
        &self,
        rows: &TableRows,
        table: Tensor<1>,
        ids: Tensor<1, Int>,
    ) -> Result<Embedded> {
        let ids = ints(&ids);
        let mut found = vec![0.0; ids.len() * rows.width];
        let mut fill = |read_row: &dyn Fn(usize, &mut [f32])| {
            for (start, row) in row_starts(rows, &ids).zip(found.chunks_exact_mut(rows.width)) {
                if let Some(start) = start {
                    read_row(start, row);
                }
            }
        };
        if let Some(bits) = Bf16Bits::of(&table) {
            fill(&|start, row| row.copy_from_slice(&self.cpu.widen(&bits[start..][..rows.width])));
        } else {
            let table = Values::of(table);
            fill(&|start, row| row.copy_from_slice(&table[start..][..rows.width]));
        }

        let out_of_range = ids
            .iter()
            .copied()
            .find(|id| !(0..rows.total as i64).contains(id));
        Ok(Embedded {
            rows: host::tensor(found, [ids.len(), rows.width]),
            ids: out_of_range.map_or(IdCheck::InRange, IdCheck::OutOfRange),
        })
    }

    fn embedding_backward(
        &self,
        rows: &TableRows,
        ids: Tensor<1, Int>,
        grad_output: Tensor<2>,
        sum: Option<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        let mut sum =
            Values::of(sum.unwrap_or_else(|| host::flat(vec![0.0; rows.held.len() * rows.width])));
        let grad_table = sum.make_mut();
        let grad_output = Values::of(grad_output);
        for (start, grad_row) in
            row_starts(rows, &ints(&ids)).zip(grad_output.chunks_exact(rows.width))
        {
            let Some(start) = start else { continue };
            for (sum, grad) in grad_table[start..].iter_mut().zip(grad_row) {
                *sum += grad;
            }
        }
        Ok(sum.into_tensor())
    }

    fn attention(&self, spec: &AttentionSpec, qkv: Qkv) -> Result<Attended> {
        let shape = qkv.q.dims();
        let output = with_attention(spec, self.precision, qkv, |call, qkv| {
            self.cpu.attention(call, qkv)
        });
        Ok(Attended {
            output: host::tensor(output, shape),
            log_sum_exp: None,
        })
    }

    fn attention_backward(
        &self,
        spec: &AttentionSpec,
        qkv: Qkv,
        _forward: Option<Attended>,
        grad_output: Tensor<3>,
    ) -> Result<AttentionGradients> {
        let q_shape = qkv.q.dims();
        let kv_shape = qkv.k.dims();
        let grad_output = Values::of(grad_output);
        let grads = with_attention(spec, self.precision, qkv, |call, qkv| {
            self.cpu.attention_backward(call, qkv, &grad_output)
        });

        let [q, k, v] = grads.qkv;
        let trained_bias = spec.bias.as_ref().filter(|_| spec.is_bias_trained);
        Ok(AttentionGradients {
            qkv: Qkv {
                q: host::tensor(q, q_shape),
                k: host::tensor(k, kv_shape),
                v: host::tensor(v, kv_shape),
            },
            bias: trained_bias.map(|bias| host::tensor(grads.bias, bias.dims())),
            sinks: spec.sinks.is_some().then(|| host::flat(grads.sinks)),
        })
    }

    fn short_conv(&self, spec: ShortConvSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        let [batch, seq] = spec.positions.dims();
        let channels = x.dims()[2];
        let output = with_short_conv(spec, x, |call, x| self.cpu.short_conv(call, x));
        Ok(host::tensor(output, [batch, seq, channels]))
    }

    fn short_conv_backward(
        &self,
        spec: ShortConvSpec,
        x: Tensor<3>,
        grad_output: Tensor<3>,
    ) -> Result<ShortConvGradients> {
        let shape = x.dims();
        let grad_output = Values::of(grad_output);
        let grads = with_short_conv(spec, x, |call, x| {
            self.cpu.short_conv_backward(call, x, &grad_output)
        });
        Ok(ShortConvGradients {
            input: host::tensor(grads.input, shape),
            weight: host::flat(grads.weight),
        })
    }

    fn delta_rule(
        &self,
        inputs: DeltaInputs,
        key_dim: usize,
        state: Option<Tensor<3>>,
    ) -> Result<DeltaOutput> {
        let shape = DeltaShape::of(&inputs, key_dim);
        let output_shape = inputs.v.dims();
        let state = state.map(Values::of);
        let result = with_delta_rule(inputs, key_dim, |call| {
            self.cpu.delta_rule(call, state.as_deref())
        });
        Ok(DeltaOutput {
            output: host::tensor(result.output, output_shape),
            state: host::tensor(
                result.state,
                [shape.batch * shape.heads, key_dim, shape.value_dim],
            ),
        })
    }

    fn delta_rule_backward(
        &self,
        inputs: DeltaInputs,
        key_dim: usize,
        grad_output: Tensor<3>,
    ) -> Result<DeltaInputs> {
        let [batch, seq, _] = grad_output.dims();
        let grad_output = Values::of(grad_output);
        let grads = with_delta_rule(inputs, key_dim, |call| {
            self.cpu.delta_rule_backward(call, &grad_output)
        });
        Ok(DeltaInputs::from(grads)
            .map(|grad| host::flat(grad).reshape([batch as i32, seq as i32, -1])))
    }

    fn logits_blocks(&self, size: LogitsSize, is_gradient_known: bool) -> Option<LogitsBlocks> {
        size.is_cut_on_cpu(is_gradient_known).then(|| LogitsBlocks {
            tokens: size.block_on_cpu(),
            columns: size.vocab,
        })
    }

    fn loss_terms(
        &self,
        TokenLogits {
            logits,
            vocab,
            targets,
        }: TokenLogits,
    ) -> Result<Tensor<2>> {
        let tokens = logits.dims()[0];
        let logits = Values::of(logits);
        let mut terms = self.cpu.log_sum_exp(&logits, vocab);
        for (target, row) in ints(&targets).into_iter().zip(logits.chunks_exact(vocab)) {
            terms.push(usize::try_from(target).map_or(0.0, |column| row[column]));
        }
        Ok(host::tensor(terms, [2, tokens]))
    }

    fn loss_terms_backward(
        &self,
        logits: TokenLogits,
        terms: Tensor<2>,
        grad_terms: Tensor<2>,
    ) -> Result<Tensor<2>> {
        let TokenLogits {
            logits,
            vocab,
            targets,
        } = logits;
        let tokens = logits.dims()[0];
        let log_sum_exp = &Values::of(terms)[..tokens];
        let grad_terms = Values::of(grad_terms);
        let (grad_log_sum_exp, grad_target) = grad_terms.split_at(tokens);

        let mut logits = Values::of(logits);
        let grad_logits = logits.make_mut();
        self.cpu
            .scaled_softmax(grad_logits, log_sum_exp, grad_log_sum_exp);
        for (token, target) in ints(&targets).into_iter().enumerate() {
            if let Ok(column) = usize::try_from(target) {
                grad_logits[token * vocab + column] += grad_target[token];
            }
        }
        Ok(logits.into_tensor())
    }

    fn sums_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<SumsOfSquares> {
        let values: Vec<Values> = tensors.into_iter().map(Values::of).collect();
        let slices: Vec<&[f32]> = values.iter().map(|values| &**values).collect();
        Ok(SumsOfSquares::Known(self.cpu.sums_of_squares(&slices)))
    }

    fn adamw(&self, updates: Vec<AdamWUpdate>) -> Result<Vec<AdamWState>> {
        let apply = |AdamWUpdate { step, grad, state }| {
            let mut weight = Values::of(state.weight);
            let mut exp_avg = Values::of(state.exp_avg);
            let mut exp_avg_sq = Values::of(state.exp_avg_sq);
            self.cpu.adamw(
                step,
                weight.make_mut(),
                &Values::of(grad),
                exp_avg.make_mut(),
                exp_avg_sq.make_mut(),
            );
            AdamWState {
                weight: weight.into_tensor(),
                exp_avg: exp_avg.into_tensor(),
                exp_avg_sq: exp_avg_sq.into_tensor(),
            }
        };
        Ok(updates.into_iter().map(apply).collect())
    }
}
