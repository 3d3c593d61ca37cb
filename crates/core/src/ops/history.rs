//! The few tokens that come before this rank's own: from the cache during generation, and from
//! earlier ranks under context parallelism.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;

use super::custom::Op;
use crate::host::{self, cast, flatten, widen};
use crate::pass::{Runtime, TokenGroup};
use crate::{Context, Result};

/// `x`, `[batch, seq, width]`, with up to `len` earlier tokens before its own.
pub(super) fn with_history(ctx: &Context, x: Tensor<3>, len: usize) -> Result<Tensor<3>> {
    if len == 0 {
        return Ok(x);
    }
    if let Some(cache) = ctx.pass.cache {
        let site = ctx.next_site();
        let mut cache = cache.borrow_mut();
        let mut pieces = Vec::from_iter(cache.take_state(site));
        pieces.push(x);
        let extended = host::join(pieces, 1);
        let first_kept = extended.dims()[1].saturating_sub(len);
        cache.set_state(site, extended.clone().slice_dim(1, first_kept..));
        return Ok(extended);
    }
    if ctx.context_group().size == 1 {
        return Ok(x);
    }

    let halo = Halo {
        runtime: ctx.runtime().clone(),
        rank: ctx.context_group().rank,
        shards: ctx.context_shards(),
        len,
    };
    let (op, [x]) = Op::begin([x]);
    let extended = halo.extend(x)?;
    Ok(op.finish(extended, move |grad| {
        Ok([Some(halo.extend_backward(grad)?)])
    }))
}

/// The exchange of the tokens before each context-parallel shard. A short shard passes on none of
/// another's: every rank gets each token from the rank that has it.
struct Halo {
    runtime: Arc<dyn Runtime>,
    rank: usize,
    shards: Vec<Range<usize>>,
    len: usize,
}

impl Halo {
    /// The positions of `owner` that `reader` needs, which are none unless the owner comes before.
    fn borrowed(&self, owner: usize, reader: usize) -> Range<usize> {
        let reader_start = self.shards[reader].start;
        let owned = &self.shards[owner];
        owned.start.max(reader_start.saturating_sub(self.len))..owned.end.min(reader_start)
    }

    fn extend(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let start = self.shards[self.rank].start;
        let received = self.exchange(
            &x,
            start,
            |peer| self.borrowed(self.rank, peer),
            |peer| self.borrowed(peer, self.rank),
        )?;
        let mut pieces: Vec<_> = received.into_iter().map(|(_, piece)| piece).collect();
        pieces.push(x);
        Ok(host::join(pieces, 1))
    }

    /// Returns the gradients of the borrowed tokens to their owners.
    fn extend_backward(&self, grad: Tensor<3>) -> Result<Tensor<3>> {
        let own = &self.shards[self.rank];
        let history = grad.dims()[1] - own.len();
        let received = self.exchange(
            &grad,
            own.start - history,
            |peer| self.borrowed(peer, self.rank),
            |peer| self.borrowed(self.rank, peer),
        )?;

        let mut grad_x = grad.narrow(1, history, own.len());
        for (positions, piece) in received {
            let rows = positions.start - own.start..positions.end - own.start;
            grad_x = grad_x + host::place(piece, 1, rows, own.len());
        }
        Ok(grad_x)
    }

    /// Sends each rank its `outgoing` positions of `x`, which starts at position `start`. Returns the
    /// `incoming` pieces that are not empty, with their positions.
    fn exchange(
        &self,
        x: &Tensor<3>,
        start: usize,
        outgoing: impl Fn(usize) -> Range<usize>,
        incoming: impl Fn(usize) -> Range<usize>,
    ) -> Result<Vec<(Range<usize>, Tensor<3>)>> {
        let [batch, _, width] = x.dims();
        let peers = 0..self.shards.len();
        let piece = |positions: Range<usize>| match positions.len() {
            0 => host::flat(Vec::new()),
            len => widen(flatten(x.clone().narrow(1, positions.start - start, len))),
        };
        let pieces = peers.clone().map(outgoing).map(piece).collect();
        let lens: Vec<_> = peers
            .clone()
            .map(|peer| batch * incoming(peer).len() * width)
            .collect();
        let received = self
            .runtime
            .all_to_all(TokenGroup::Context, pieces, &lens)?;

        let mut shaped = Vec::new();
        for (positions, piece) in peers.map(&incoming).zip(received) {
            if !positions.is_empty() {
                let piece = cast(piece, x.dtype()).reshape([batch, positions.len(), width]);
                shaped.push((positions, piece));
            }
        }
        Ok(shaped)
    }
}
