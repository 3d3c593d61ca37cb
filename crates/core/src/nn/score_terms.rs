//! What attention may add to its scores: a bias by distance, and sinks.

use burn::Tensor;
use burn::tensor::Int;

use crate::ops::attention::HeadTerms;
use crate::ops::exchange;
use crate::{Context, Result, Split};

/// Further inputs of [`Attention::forward_with`](super::Attention::forward_with).
///
/// They are whole tensors with a row for each head, so any Burn operations can make them, and
/// gradients flow back through them.
///
/// # Example
/// A learned bias for each distance up to 8, and a learned sink:
///
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// # let heads = Axis::new("heads", 2).of_width(8);
/// # let qkv = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("qkv"), Axis::new("embed", 16), heads);
/// let each_head = heads.of_width(1);
/// let table = scope.param("bias", &[each_head, Axis::new("distance", 9)], Init::Constant(0.0));
/// let sinks = scope.param("sinks", &[each_head], Init::Constant(0.0));
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// # let [q, k, v] = nn::Linear::expand_all([&qkv; 3], Tensor::ones([2, 4, 16], &ctx.device()), ctx)?;
/// let distances = nn::ScoreTerms::offsets(ctx).abs().clamp_max(8);
/// let terms = nn::ScoreTerms::new()
///     .with_bias(table.value::<2>(ctx)?.select(1, distances))
///     .with_sinks(sinks.value(ctx)?);
/// let attended = nn::Attention::new().forward_with(q, k, v, terms, ctx)?;
/// assert_eq!(attended.axis(), heads);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ScoreTerms {
    bias: Option<Tensor<2>>,
    sinks: Option<Tensor<1>>,
}

impl ScoreTerms {
    /// No bias and no sinks.
    pub fn new() -> Self {
        Self::default()
    }

    /// ALiBi: a bias that falls linearly with the distance, by the paper's slope for each of `heads`.
    pub fn alibi(heads: usize, ctx: &Context) -> Self {
        let offsets = offset_range(ctx);
        let bias = ctx.float_input(format!("ALiBi of {heads} heads"), move |_| {
            let row = |head| {
                let slope = alibi_slope(head, heads);
                offsets
                    .clone()
                    .map(move |offset| -slope * offset.abs() as f32)
            };
            (0..heads).flat_map(row).collect()
        });
        Self::new().with_bias(bias.reshape([heads as i32, -1]))
    }

    /// Every offset that a key can have from a query in this call, in rising order. An earlier key's
    /// offset is negative.
    pub fn offsets(ctx: &Context) -> Tensor<1, Int> {
        let offsets = offset_range(ctx);
        ctx.int_input("offsets of keys".into(), move |_| offsets.clone().collect())
    }

    /// Adds `bias` to the scores. It is `[heads, offsets]`, with a column for each of [`ScoreTerms::offsets`].
    #[doc(alias = "relative_attention_bias")]
    pub fn with_bias(self, bias: Tensor<2>) -> Self {
        Self {
            bias: Some(bias),
            ..self
        }
    }

    /// Gives each head's softmax a further score, which has no value, as gpt-oss does. `sinks` is `[heads]`.
    pub fn with_sinks(self, sinks: Tensor<1>) -> Self {
        Self {
            sinks: Some(sinks),
            ..self
        }
    }

    /// The rows of the heads that this rank has of `q`.
    pub(super) fn for_heads_of(self, q: &Split, ctx: &Context) -> Result<HeadTerms> {
        let heads = q.share(ctx).entries;
        let own_rows = |name: &str, term: Tensor<2>, columns: usize| {
            let expected = [q.axis.size(), columns];
            if term.dims() != expected {
                return Err(ctx.model_error(format!(
                    "attention's {name} must have {expected:?} heads and columns, not {:?}",
                    term.dims()
                )));
            }
            let mut term = term.unsqueeze();
            // Each rank gives a gradient for its own heads. Under sequence parallelism the gradients
            // of whole tensors without positions are partial in any case.
            if !ctx.sequence_split {
                term = exchange::enter_parallel_region(ctx, term)?;
            }
            Ok(term.narrow(1, heads.start, heads.len()))
        };

        let mut terms = HeadTerms::default();
        if let Some(bias) = self.bias {
            terms.bias = Some(own_rows("bias", bias, offset_range(ctx).len())?);
        }
        if let Some(sinks) = self.sinks {
            terms.sinks = Some(own_rows("sinks", sinks.unsqueeze_dim(1), 1)?);
        }
        Ok(terms)
    }
}

fn offset_range(ctx: &Context) -> std::ops::Range<i32> {
    let queries = ctx.pass.inputs.batch.seq_len() as i32;
    let keys = ctx.kv_cache_len() as i32 + queries;
    1 - keys..queries
}

/// The slopes of a power of two of heads are a geometric series down to 2⁻⁸. Further heads take
/// every other slope of twice as many.
fn alibi_slope(head: usize, heads: usize) -> f32 {
    let power_of_two = 1 << heads.ilog2();
    let place = match head.checked_sub(power_of_two) {
        None => head as f32 + 1.0,
        Some(further) => further as f32 + 0.5,
    };
    (-8.0 * place / power_of_two as f32).exp2()
}
