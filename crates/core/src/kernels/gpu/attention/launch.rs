//! Allocating attention's results and launching its kernels.

use burn::Tensor;
use burn::backend::cubecl::dtype_to_elem_type;
use burn::cubecl::prelude::{CubeDim, ElemType};
use burn::tensor::DType;

use super::backward::{attention_backward_kv, attention_backward_q};
use super::forward::attention_forward;
use super::problem::{ByHeadLaunch, ProblemLaunch};
use super::tiling::{TensorCores, Tiling};
use crate::kernels::gpu::buffer::{Buffer, Gpu, grid};
use crate::kernels::gpu::dropout::{DropoutLaunch, dropout_arg};
use crate::kernels::spec::{Attended, AttentionGradients, AttentionShape, AttentionSpec, Qkv};
use crate::{Error, Result, host};

/// What the launches of one call have in common.
struct Call<'a> {
    spec: &'a AttentionSpec,
    shape: AttentionShape,
    tiling: Tiling,
    /// The type of the tensors, and that of the tiles.
    dtypes: [ElemType; 2],
}

impl<'a> Call<'a> {
    fn new(
        gpu: &Gpu,
        spec: &'a AttentionSpec,
        qkv: &Qkv,
        cores: Option<TensorCores>,
    ) -> Result<Self> {
        let Some(tiling) = Tiling::choose(gpu, spec.head_dim.div_ceil(4), cores) else {
            return Err(Error::Device(format!(
                "heads of {} values do not fit in this device's shared memory; \
                 set run.disabled_fast_paths to [\"attention\", \"tensor_core_attention\"]",
                spec.head_dim
            )));
        };
        let dtype = qkv.q.dtype();
        let tile_dtype = if tiling.uses_tensor_cores {
            dtype
        } else {
            DType::F32
        };
        let shape = AttentionShape::of(qkv, spec.head_dim);
        Ok(Self {
            spec,
            shape,
            tiling,
            dtypes: [dtype, tile_dtype].map(dtype_to_elem_type),
        })
    }

    fn problem(&self) -> Result<ProblemLaunch> {
        let AttentionShape {
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            ..
        } = self.shape;
        let visible_keys = Buffer::of_ints(self.spec.visible_keys.clone())?;
        let soft_cap = self.spec.soft_cap.unwrap_or(1.0);
        Ok(ProblemLaunch::new(
            visible_keys.arg(),
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            self.spec.scale,
            soft_cap,
            -2.0 * self.spec.scale / soft_cap,
        ))
    }

    fn dropout(&self) -> Result<Option<DropoutLaunch>> {
        self.spec.dropout.as_ref().map(dropout_arg).transpose()
    }

    fn cube(&self) -> CubeDim {
        CubeDim::new_1d(self.tiling.units() as u32)
    }

    fn query_cubes(&self) -> usize {
        self.shape.batch * self.shape.heads * self.shape.queries.div_ceil(self.tiling.rows)
    }

    /// `x` with each head padded to whole quads, which common sizes already are.
    fn padded(&self, x: Tensor<3>) -> Result<Buffer> {
        let head_dim = self.spec.head_dim;
        let by_head: Tensor<2> = x.reshape([-1, head_dim as i32]);
        Buffer::of(host::place(
            by_head,
            1,
            0..head_dim,
            4 * self.tiling.head_quads,
        ))
    }

    fn padded_qkv(&self, qkv: Qkv) -> Result<Qkv<Buffer>> {
        Ok(Qkv {
            q: self.padded(qkv.q)?,
            k: self.padded(qkv.k)?,
            v: self.padded(qkv.v)?,
        })
    }

    /// The inverse of [`Call::padded`].
    fn unpadded(&self, x: Buffer, shape: [usize; 3]) -> Tensor<3> {
        let padded_dim = 4 * self.tiling.head_quads;
        if padded_dim == self.spec.head_dim {
            return x.into_tensor(shape);
        }
        let heads = x.count() / padded_dim;
        x.into_tensor([heads, padded_dim])
            .narrow(1, 0, self.spec.head_dim)
            .reshape(shape)
    }
}

fn by_head<const D: usize>(values: Option<&Tensor<D>>) -> Result<Option<ByHeadLaunch>> {
    let buffer = values.cloned().map(Buffer::of).transpose()?;
    Ok(buffer.map(|buffer| ByHeadLaunch::new(buffer.arg())))
}

impl Gpu {
    pub(crate) fn attention(
        &self,
        spec: &AttentionSpec,
        qkv: Qkv,
        cores: Option<TensorCores>,
    ) -> Result<Attended> {
        let call = Call::new(self, spec, &qkv, cores)?;
        let AttentionShape {
            batch,
            queries,
            heads,
            ..
        } = call.shape;
        let q_shape = qkv.q.dims();
        let Qkv { q, k, v } = call.padded_qkv(qkv)?;
        let output = self.empty_like(&q)?;
        let log_sum_exp = self.empty(batch * heads * queries, DType::F32)?;
        attention_forward::launch(
            &self.client,
            grid(call.query_cubes()),
            call.cube(),
            q.arg(),
            k.arg(),
            v.arg(),
            output.arg(),
            log_sum_exp.arg(),
            call.problem()?,
            call.dropout()?.into(),
            by_head(spec.bias.as_ref())?.into(),
            by_head(spec.sinks.as_ref())?.into(),
            spec.soft_cap.is_some(),
            spec.is_causal,
            call.tiling,
            call.dtypes,
        );
        Ok(Attended {
            output: call.unpadded(output, q_shape),
            log_sum_exp: Some(log_sum_exp.into_tensor([batch, heads, queries])),
        })
    }

    pub(crate) fn attention_backward(
        &self,
        spec: &AttentionSpec,
        qkv: Qkv,
        forward: Option<Attended>,
        grad_output: Tensor<3>,
        cores: Option<TensorCores>,
    ) -> Result<AttentionGradients> {
        let Some(Attended {
            output,
            log_sum_exp: Some(log_sum_exp),
        }) = forward
        else {
            return Err(Error::Engine(
                "attention's backward pass was not given the forward pass's results".into(),
            ));
        };
        let call = Call::new(self, spec, &qkv, cores)?;
        let AttentionShape {
            batch,
            keys,
            kv_heads,
            ..
        } = call.shape;
        let q_shape = qkv.q.dims();
        let kv_shape = qkv.k.dims();
        let Qkv { q, k, v } = call.padded_qkv(qkv)?;
        let grad_output = call.padded(grad_output)?;
        let softmax_rows = log_sum_exp.dims();
        let log_sum_exp = Buffer::of(log_sum_exp)?;

        let deltas = self.empty_like(&log_sum_exp)?;
        let grad_q = self.empty_like(&q)?;
        attention_backward_q::launch(
            &self.client,
            grid(call.query_cubes()),
            call.cube(),
            q.arg(),
            k.arg(),
            v.arg(),
            call.padded(output)?.arg(),
            grad_output.arg(),
            log_sum_exp.arg(),
            deltas.arg(),
            grad_q.arg(),
            call.problem()?,
            call.dropout()?.into(),
            by_head(spec.bias.as_ref())?.into(),
            spec.soft_cap.is_some(),
            spec.is_causal,
            call.tiling,
            call.dtypes,
        );

        let grad_k = self.empty_like(&k)?;
        let grad_v = self.empty_like(&v)?;
        attention_backward_kv::launch(
            &self.client,
            grid(batch * kv_heads * keys.div_ceil(call.tiling.rows)),
            call.cube(),
            q.arg(),
            k.arg(),
            v.arg(),
            grad_output.arg(),
            log_sum_exp.arg(),
            deltas.arg(),
            grad_k.arg(),
            grad_v.arg(),
            call.problem()?,
            call.dropout()?.into(),
            by_head(spec.bias.as_ref())?.into(),
            spec.soft_cap.is_some(),
            spec.is_causal,
            call.tiling,
            call.dtypes,
        );

        // The sink is a key whose value is zero, so its score has the gradient -P ∘ delta.
        let grad_sinks = spec.sinks.clone().map(|sinks| {
            let probs = (sinks.reshape([1, -1, 1]) - log_sum_exp.into_tensor(softmax_rows)).exp();
            let by_query = probs * deltas.into_tensor(softmax_rows);
            -host::flatten(by_query.sum_dim(2).sum_dim(0))
        });
        Ok(AttentionGradients {
            qkv: Qkv {
                q: call.unpadded(grad_q, q_shape),
                k: call.unpadded(grad_k, kv_shape),
                v: call.unpadded(grad_v, kv_shape),
            },
            bias: None,
            sinks: grad_sinks,
        })
    }
}
