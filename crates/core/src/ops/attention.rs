use ashloom_kernels::{Attention, AttentionDropout, DropoutMask, Key};
use burn::Tensor;
use burn::tensor::{TensorData, activation};

use super::custom::Op;
use super::dropout::factors;
use crate::Context;
use crate::engine::host::{self, Values};

/// All that causal attention needs besides its tensors.
pub(crate) struct Settings {
    pub head_dim: usize,
    pub scale: f32,
    /// The first key that each query sees, `[batch, queries]`.
    pub first_key: Vec<u32>,
    /// With a key per head, `[batch, heads]`.
    pub dropout: Option<(DropoutMask, Vec<Key>)>,
}

impl Settings {
    fn call(&self, [batch, queries, width]: [usize; 3], [_, keys, kv_width]: [usize; 3]) -> Attention<'_> {
        let Self { head_dim, scale, .. } = *self;
        let dropout = self.dropout.as_ref().map(|(mask, keys)| AttentionDropout { mask: *mask, keys });
        let (heads, kv_heads) = (width / head_dim, kv_width / head_dim);
        Attention { batch, queries, keys, heads, kv_heads, head_dim, scale, first_key: Some(&self.first_key), dropout }
    }
}

/// Causal attention on `[batch, tokens, heads * head_dim]`; the queries belong to the last of the keys' tokens.
pub(crate) fn attention(ctx: &Context, qkv: [Tensor<3>; 3], settings: Settings) -> Tensor<3> {
    let Some(cpu) = ctx.cpu() else { return portable(ctx, qkv, &settings) };
    let shapes @ [q_shape, k_shape, _] = qkv.each_ref().map(Tensor::dims);
    let (op, qkv) = Op::begin(qkv, None);
    let [q, k, v] = qkv.map(Values::of);
    let y = cpu.attention(settings.call(q_shape, k_shape), [&q, &k, &v]);
    op.finish(host::tensor(y, q_shape), move |gradient| {
        let mut gradients =
            cpu.attention_backward(settings.call(q_shape, k_shape), [&q, &k, &v], &Values::of(gradient));
        Ok(std::array::from_fn(|i| Some(host::tensor(std::mem::take(&mut gradients[i]), shapes[i]))))
    })
}

fn portable(ctx: &Context, [q, k, v]: [Tensor<3>; 3], settings: &Settings) -> Tensor<3> {
    let Attention { batch, queries, keys, heads, head_dim, scale, .. } = settings.call(q.dims(), k.dims());
    let by_head = |x: Tensor<3>| {
        let [_, tokens, width] = x.dims();
        let held = width / head_dim;
        let grouped =
            x.reshape([batch, tokens, held, 1, head_dim]).expand([batch, tokens, held, heads / held, head_dim]);
        grouped.reshape([batch, tokens, heads, head_dim]).swap_dims(1, 2)
    };
    let bias = settings.first_key.iter().enumerate().flat_map(|(index, &first)| {
        let visible = first as usize..=keys - queries + index % queries;
        (0..keys).map(move |key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY })
    });
    let bias = Tensor::from_data(TensorData::new(bias.collect(), [batch, 1, queries, keys]), &ctx.device());
    let mut weights = activation::softmax(by_head(q).matmul(by_head(k).transpose()) * scale + bias, 3);
    if let Some((mask, head_keys)) = &settings.dropout {
        let rows = head_keys.iter().flat_map(|key| (0..queries).map(|query| key.at(query as u64)));
        let factors = TensorData::new(factors(*mask, rows, 0..keys), [batch, heads, queries, keys]);
        weights = weights * Tensor::from_data(factors, &ctx.device());
    }
    weights.matmul(by_head(v)).swap_dims(1, 2).reshape([batch, queries, heads * head_dim])
}
