//! The all-to-alls of context parallelism, as in DeepSpeed-Ulysses.
//!
//! Outside attention a rank has a shard of the positions, with all of its heads. Attention needs all
//! positions, but treats each head on its own. So the ranks trade one for the other:
//!
//! ```text
//! [batch, seq / cp, heads] ── to_heads ──▶ [batch, seq, heads / cp]
//!                          ◀─ to_tokens ──
//! ```
//!
//! Each direction is the backward pass of the other. Neither the positions nor the heads need divide
//! evenly. Several ranks may need one KV head, and a rank may get no head at all.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;

use crate::host::{self, cast, flatten, widen};
use crate::pass::{Runtime, TokenGroup};
use crate::{Context, Result};

/// For each rank, the runs of a tensor's heads that it attends with, in order.
#[derive(Clone)]
pub(super) struct Assignment(Vec<Vec<Range<usize>>>);

impl Assignment {
    /// The query heads, given each rank's share of them.
    pub(super) fn of_queries(shares: &[Range<usize>]) -> Self {
        Self::of_kv(shares, 1)
    }

    /// The KV heads that go with each rank's share of the query heads. Query head `h` uses KV head
    /// `h / group_size`.
    pub(super) fn of_kv(shares: &[Range<usize>], group_size: usize) -> Self {
        let runs_of = |heads: &Range<usize>| {
            if heads.is_empty() {
                return Vec::new();
            }
            let kv_heads = heads.start / group_size..heads.end.div_ceil(group_size);
            if kv_heads.len() == 1 || heads.len() == kv_heads.len() * group_size {
                return vec![kv_heads];
            }
            // The kernels need groups of one size, so each query head gets a copy of its KV head.
            let own_kv_head = |head| head / group_size..head / group_size + 1;
            heads.clone().map(own_kv_head).collect()
        };
        Self(shares.iter().map(runs_of).collect())
    }

    fn heads_of(&self, rank: usize) -> usize {
        self.0[rank].iter().map(Range::len).sum()
    }

    /// The number of different heads.
    fn distinct_heads(&self) -> usize {
        self.0.iter().flatten().last().map_or(0, |run| run.end)
    }
}

#[derive(Clone)]
pub(super) struct HeadExchange {
    runtime: Arc<dyn Runtime>,
    rank: usize,
    /// The positions of each rank.
    shards: Vec<Range<usize>>,
    batch: usize,
    head_dim: usize,
    dtype: DType,
}

impl HeadExchange {
    /// For tensors in the compute type.
    pub(super) fn new(ctx: &Context, head_dim: usize) -> Self {
        Self {
            runtime: ctx.runtime().clone(),
            rank: ctx.context_group().rank,
            shards: ctx.context_shards(),
            batch: ctx.pass.inputs.batch.rows().len(),
            head_dim,
            dtype: ctx.kernels().compute_dtype(),
        }
    }

    /// For tensors of another type.
    pub(super) fn in_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// This rank's heads of `x` at all positions, or `None` if it has no heads.
    pub(super) fn to_heads(
        &self,
        x: Tensor<3>,
        assignment: &Assignment,
    ) -> Result<Option<Tensor<3>>> {
        let mut pieces = Vec::new();
        for runs in &assignment.0 {
            let heads: Vec<_> = runs.iter().map(|run| self.heads(&x, run.clone())).collect();
            pieces.push((!heads.is_empty()).then(|| host::join(heads, 2)));
        }

        let width = assignment.heads_of(self.rank) * self.head_dim;
        let shapes = self
            .shards
            .iter()
            .map(|shard| [self.batch, shard.len(), width]);
        let received = self.all_to_all(pieces, shapes.collect())?;
        Ok((width > 0).then(|| cast(host::join(received, 1), self.dtype)))
    }

    /// All heads of `y` at this rank's positions. The copies of a head are added up.
    pub(super) fn to_tokens(
        &self,
        y: Option<Tensor<3>>,
        assignment: &Assignment,
    ) -> Result<Tensor<3>> {
        let at_positions =
            |shard: &Range<usize>| Some(y.clone()?.narrow(1, shard.start, shard.len()));
        let pieces = self.shards.iter().map(at_positions).collect();

        let own_len = self.shards[self.rank].len();
        let shape_from = |peer| {
            [
                self.batch,
                own_len,
                assignment.heads_of(peer) * self.head_dim,
            ]
        };
        let shapes = (0..self.shards.len()).map(shape_from).collect();
        let mut received = host::join(self.all_to_all(pieces, shapes)?, 2);

        if received.dims()[2] > assignment.distinct_heads() * self.head_dim {
            received = self.add_copies(received, assignment);
        }
        Ok(cast(received, self.dtype))
    }

    /// `received` has the heads of all ranks side by side, in which the copies of a head are neighbours.
    fn add_copies(&self, received: Tensor<3>, assignment: &Assignment) -> Tensor<3> {
        let [batch, seq, _] = received.dims();
        let head_numbers: Vec<usize> = assignment.0.iter().flatten().cloned().flatten().collect();

        let mut sums = Vec::new();
        let mut start = 0;
        for copies in head_numbers.chunk_by(|a, b| a == b) {
            let side_by_side = self.heads(&received, start..start + copies.len());
            let stacked = side_by_side.reshape([batch * seq, copies.len(), self.head_dim]);
            sums.push(stacked.sum_dim(1).reshape([batch, seq, self.head_dim]));
            start += copies.len();
        }
        host::join(sums, 2)
    }

    fn heads(&self, x: &Tensor<3>, heads: Range<usize>) -> Tensor<3> {
        x.clone()
            .narrow(2, heads.start * self.head_dim, heads.len() * self.head_dim)
    }

    /// Returns in `f32` the pieces that are not empty. `shapes` has the shape of each rank's piece.
    fn all_to_all(
        &self,
        pieces: Vec<Option<Tensor<3>>>,
        shapes: Vec<[usize; 3]>,
    ) -> Result<Vec<Tensor<3>>> {
        let flat_piece = |piece: Option<Tensor<3>>| match piece {
            Some(piece) => widen(flatten(piece)),
            None => host::flat(Vec::new()),
        };
        let pieces = pieces.into_iter().map(flat_piece).collect();
        let lens: Vec<usize> = shapes.iter().map(|shape| shape.iter().product()).collect();
        let received = self
            .runtime
            .all_to_all(TokenGroup::Context, pieces, &lens)?;

        let shaped = received
            .into_iter()
            .zip(shapes)
            .filter(|(piece, _)| piece.dims() != [0]);
        Ok(shaped.map(|(piece, shape)| piece.reshape(shape)).collect())
    }
}
