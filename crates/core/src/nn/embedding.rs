use burn::Tensor;
use burn::tensor::Int;

use crate::engine::GradientPlacement;
use crate::logits::{Projection, Scores};
use crate::ops::{self, exchange};
use crate::{Axis, Context, Embed, Init, Logits, Param, Result, Scope};

/// A table with a row per token or position. Used the other way round, it is a language model's output layer.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Param,
}

impl Embedding {
    /// Declares `weight`, as `[rows, embed]`.
    pub fn new(scope: &Scope, rows: Axis, embed: Axis, init: Init) -> Self {
        Self {
            weight: scope.param("weight", &[rows, embed], init).multiplied(),
        }
    }

    /// The row of each id.
    ///
    /// # Shapes
    /// `[batch, seq]` to `[batch, seq, embed]`.
    pub fn forward(&self, ids: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        let [rows, embed] = [0, 1].map(|dim| self.weight.axes()[dim]);
        let [share, embed_share] = [rows, embed].map(|axis| ctx.runtime().share(axis));
        if !share.is_cut(rows) && !embed_share.is_cut(embed) {
            return ops::embedding::lookup(
                ctx,
                &self.weight,
                ids,
                share.values(rows),
                ctx.placement(),
            );
        }
        if embed_share.is_cut(embed) {
            let path = self.weight.path();
            return Err(ctx.mistake(format!(
                "the rows of `{path}` lie along {embed}, which the layout cuts; give them an axis of their own"
            )));
        }
        // Any peer may hold the row of any position.
        let ids = exchange::all_positions(ctx, ids)?;
        let found = ops::embedding::lookup(
            ctx,
            &self.weight,
            ids,
            share.values(rows),
            GradientPlacement::Partial,
        )?;
        exchange::leave(ctx, share.once(found))
    }

    /// The product of `x` with every row.
    ///
    /// # Shapes
    /// `[batch, seq, embed]` to logits along `rows`.
    pub fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        super::linear::check_whole_input(ctx, &x, &self.weight, self.weight.axes()[1])?;
        Ok(Logits(Scores::Projected(Projection {
            input: exchange::enter(ctx, x)?,
            table: self.weight.clone(),
            cap: None,
        })))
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
