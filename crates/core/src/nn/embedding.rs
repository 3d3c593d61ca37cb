//! Embedding tables, which also serve as the output layer.
//!
//! Tensor parallelism may cut a table's rows. Each rank then looks up the ids in its own shard,
//! gives zeros for the other ids, and the ranks add up their results.

use burn::Tensor;
use burn::tensor::Int;

use super::linear::check_whole_input;
use crate::logits_form::{LazyLogits, Projection};
use crate::ops::embedding::lookup;
use crate::ops::exchange;
use crate::param::LinearUsage;
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Embed, Error, Init, Logits, Param, Result, Scope};

/// A table with a row for each token id or position. Transposed, it is a language model's output
/// layer.
///
/// ```text
/// forward:  y = weight[ids]
/// logits:   y = x · weightᵀ
/// ```
///
/// # Shapes
/// - `weight`: `[rows, embed]`
/// - [`forward`](Self::forward): `[batch, seq]` to `[batch, seq, embed]`
/// - [`logits`](Self::logits): `[batch, seq, embed]` to `[batch, seq, rows]`
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let vocab = Axis::new("vocab", 100);
/// let embed = Axis::new("embed", 16);
/// let table = nn::Embedding::new(&scope.at("embed_tokens"), vocab, embed, Init::Normal(0.02));
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x: Tensor<3> = table.forward(ctx.tokens(), ctx)?;
/// assert_eq!(x.dims(), [2, 4, 16]);
///
/// let logits = table.logits(x, ctx)?;
/// assert_eq!(logits.into_split(ctx)?.axis(), vocab);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "VocabParallelEmbedding")]
pub struct Embedding {
    weight: Param,
}

impl Embedding {
    /// Declares `weight`, as `[rows, embed]`.
    pub fn new(scope: &Scope, rows: Axis, embed: Axis, init: Init) -> Self {
        let weight = scope.param("weight", &[rows, embed], init).multiplied();
        weight.note_linear(LinearUsage {
            input_first: false,
            is_table: true,
        });
        Self { weight }
    }

    /// Looks up the row of each id.
    ///
    /// # Shapes
    /// `[batch, seq]` to `[batch, seq, embed]`.
    pub fn forward(&self, ids: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        let rows = self.weight.axes()[0];
        let embed = self.weight.axes()[1];
        if ctx.is_cut(embed) {
            let path = self.weight.path();
            return Err(ctx.model_error(format!(
                "the rows of `{path}` lie along {embed}, which the layout cuts; \
                 give them an axis of their own"
            )));
        }

        if ctx.part.adapters.contains_key(&self.weight.index()) {
            return Err(Error::Config(format!(
                "the rows of `{}` are looked up, so it cannot take an adapter; train it whole with lora.train_whole",
                self.weight.path()
            )));
        }

        let share = ctx.runtime().share(rows);
        let local_rows = share.values(rows);
        if !share.is_cut(rows) {
            return lookup(ctx, &self.weight, ids, local_rows, ctx.placement());
        }

        // The row of any position's id may be on any rank, so every rank looks up every position.
        let ids = exchange::all_gather_ids(ctx, ids)?;
        let placement = GradientPlacement::Partial;
        let partial = lookup(ctx, &self.weight, ids, local_rows, placement)?;
        exchange::leave_parallel_region(ctx, share.once(partial))
    }

    /// Multiplies `x` with every row, as a language model's output layer does.
    ///
    /// # Shapes
    /// `[batch, seq, embed]` to logits along `rows`.
    #[doc(alias = "lm_head", alias = "unembed")]
    pub fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let embed = self.weight.axes()[1];
        check_whole_input(ctx, &x, &self.weight, embed)?;

        let projection = Projection {
            input: exchange::enter_parallel_region(ctx, x)?,
            table: self.weight.clone(),
            frozen_values: None,
            soft_cap: None,
        };
        let logits = LazyLogits::Deferred(Box::new(projection));
        // The losses that take logits in blocks know nothing of adapters.
        if ctx.part.adapters.contains_key(&self.weight.index()) {
            return Ok(logits.compute(ctx)?.into());
        }
        Ok(Logits(logits))
    }
}

impl Embed for Embedding {
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        Self::forward(self, tokens, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
