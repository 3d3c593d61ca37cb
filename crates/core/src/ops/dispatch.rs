//! Takes each token to the experts that it chose, and brings their results back.
//!
//! A *slot* is one choice of one token, so there are `tokens * k` slots. No slot is ever dropped.
//!
//! ```text
//! tokens ── sort ──▶ slots by expert ── all-to-all ──▶ this rank's experts' rows
//!        ◀─ weighted sum ──           ◀─ all-to-all ──
//! ```
//!
//! Each rank holds consecutive experts, so the slots for one rank are consecutive once they are
//! sorted. Without expert parallelism there is no all-to-all.
//!
//! The experts' rows always end with one row of zeros that belongs to no expert. So no tensor is
//! ever empty, and a rank that gets no token records the same tape, and takes part in the same
//! collectives, as all others.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{DType, Device};

use super::custom::Op;
use crate::host::{self, flatten};
use crate::kernels::{Kernels, RowGroups, RowSources};
use crate::pass::{Runtime, TokenGroup};
use crate::{Context, Result};

/// The source of the row of zeros.
const NO_ROW: i32 = -1;

/// The routes of one call of an expert layer.
pub(crate) struct Routes {
    /// For each sorted row, its token.
    token_of_row: RowSources,
    /// For each sorted row, its slot.
    slot_of_row: RowSources,
    /// For each token, its sorted rows.
    rows_of_token: RowSources,
    /// `None` without expert parallelism.
    exchange: Option<Arc<Exchange>>,
    /// The rows of each of this rank's experts.
    pub groups: RowGroups,
}

impl Routes {
    /// `choices` has the `per_token` experts of each token, all below `experts`. Collective.
    pub(crate) fn new(
        ctx: &Context,
        choices: &[usize],
        per_token: usize,
        experts: usize,
    ) -> Result<Self> {
        let mut counts = vec![0; experts];
        for &expert in choices {
            counts[expert] += 1;
        }

        // A counting sort, which keeps the tokens of one expert in order.
        let sorted = RowGroups::of_sizes(counts.iter().copied());
        let mut next_row: Vec<usize> = sorted.ranges().iter().map(|rows| rows.start).collect();
        let mut slot_of_row = vec![NO_ROW; choices.len()];
        let mut row_of_slot = Vec::with_capacity(choices.len());
        for (slot, &expert) in choices.iter().enumerate() {
            slot_of_row[next_row[expert]] = slot as i32;
            row_of_slot.push(next_row[expert] as i32);
            next_row[expert] += 1;
        }
        let mut token_of_row: Vec<i32> = slot_of_row
            .iter()
            .map(|slot| slot / per_token as i32)
            .collect();

        let mut groups = sorted;
        let mut exchange = None;
        if ctx.runtime().rank_in(TokenGroup::Experts).size > 1 {
            let among_ranks = Exchange::new(ctx, counts)?;
            groups = among_ranks.groups.clone();
            exchange = Some(Arc::new(among_ranks));
        } else {
            slot_of_row.push(NO_ROW);
            token_of_row.push(NO_ROW);
        }

        let device = ctx.device();
        Ok(Self {
            token_of_row: RowSources::new(token_of_row, 1, &device),
            slot_of_row: RowSources::new(slot_of_row, 1, &device),
            rows_of_token: RowSources::new(row_of_slot, per_token, &device),
            exchange,
            groups,
        })
    }

    /// `[batch, seq, width]` to the rows of this rank's experts, `[1, rows, width]` in the compute type.
    pub(crate) fn dispatch(&self, ctx: &Context, x: Tensor<3>) -> Result<Tensor<3>> {
        let kernels = ctx.kernels().clone();
        let shape = x.dims();
        let input_dtype = x.dtype();
        let dtype = kernels.compute_dtype();

        let (op, [x]) = Op::begin([x]);
        let mut rows = kernels.gather_rows(x.flatten(0, 1), &self.token_of_row, None, dtype)?;
        if let Some(exchange) = &self.exchange {
            rows = exchange.to_experts(rows)?;
        }

        let exchange = self.exchange.clone();
        let rows_of_token = self.rows_of_token.clone();
        Ok(op.finish(rows.unsqueeze(), move |grad_rows| {
            let mut grad_rows = grad_rows.flatten(0, 1);
            if let Some(exchange) = exchange {
                grad_rows = exchange.to_tokens(grad_rows)?;
            }
            // A token's gradient is the sum over its experts.
            let grad_x = kernels.gather_rows(grad_rows, &rows_of_token, None, input_dtype)?;
            Ok([Some(grad_x.reshape(shape))])
        }))
    }

    /// The sum of each token's `rows`, `[1, rows, width]`, times its `weights`, `[batch, seq, k]`.
    /// The result is `[batch, seq, width]` in `f32`.
    pub(crate) fn combine(
        &self,
        ctx: &Context,
        rows: Tensor<3>,
        weights: Tensor<3>,
    ) -> Result<Tensor<3>> {
        let kernels = ctx.kernels().clone();
        let [batch, seq, per_token] = weights.dims();
        let width = rows.dims()[2];
        let dtype = rows.dtype();

        let (op, [rows, weights]) = Op::begin([rows, weights]);
        let weights = flatten(weights);
        let mut rows = rows.flatten(0, 1);
        if let Some(exchange) = &self.exchange {
            rows = exchange.to_tokens(rows)?;
        }
        let output = kernels.gather_rows(
            rows.clone(),
            &self.rows_of_token,
            Some(weights.clone()),
            DType::F32,
        )?;

        let saved_rows = op.tracks(1).then(|| op.save(ctx, rows.unsqueeze()));
        let exchange = self.exchange.clone();
        let token_of_row = self.token_of_row.clone();
        let slot_of_row = self.slot_of_row.clone();
        let rows_of_token = self.rows_of_token.clone();
        Ok(
            op.finish(output.reshape([batch, seq, width]), move |grad_output| {
                let grad_output = grad_output.flatten(0, 1); // [tokens, width]

                // dWeight = dOutput · row, for each slot.
                let mut grad_weights = None;
                if let Some(rows) = saved_rows {
                    let dots = kernels.dot_rows(
                        grad_output.clone(),
                        rows.restore().flatten(0, 1),
                        &rows_of_token,
                    )?;
                    grad_weights = Some(dots.reshape([batch, seq, per_token]));
                }

                // dRow = weight · dOutput.
                let weight_of_row = kernels.gather_rows(
                    weights.unsqueeze_dim(1),
                    &slot_of_row,
                    None,
                    DType::F32,
                )?;
                let mut grad_rows = kernels.gather_rows(
                    grad_output,
                    &token_of_row,
                    Some(flatten(weight_of_row)),
                    dtype,
                )?;
                if let Some(exchange) = exchange {
                    grad_rows = exchange.to_experts(grad_rows)?;
                }
                Ok([Some(grad_rows.unsqueeze()), grad_weights])
            }),
        )
    }
}

/// The all-to-alls of expert parallelism. Each direction is the backward pass of the other.
///
/// Rows arrive by sender, and within a sender by expert. The products need them by expert.
struct Exchange {
    runtime: Arc<dyn Runtime>,
    kernels: Arc<dyn Kernels>,
    device: Device,
    /// The sorted rows for each rank.
    sent: RowGroups,
    /// The rows from each rank, as they arrive.
    received: RowGroups,
    /// The rows of each of this rank's experts.
    groups: RowGroups,
    /// For each of the experts' rows, where it arrives.
    arrival_of_row: RowSources,
    /// The inverse; `None` if no row arrives.
    row_of_arrival: Option<RowSources>,
}

impl Exchange {
    /// `counts` is the number of this rank's slots for each expert of the layer.
    fn new(ctx: &Context, counts: Vec<usize>) -> Result<Self> {
        let runtime = ctx.runtime().clone();
        let group = runtime.rank_in(TokenGroup::Experts);
        let shares = group.shares(counts.len());
        let total = |counts: &[usize], experts: &Range<usize>| counts[experts.clone()].iter().sum();
        let sent = RowGroups::of_sizes(shares.iter().map(|experts| total(&counts, experts)));

        let own_experts = &shares[group.rank];
        let counts_by_rank = runtime.all_gather_counts(TokenGroup::Experts, counts)?;
        let received = RowGroups::of_sizes(
            counts_by_rank
                .iter()
                .map(|counts| total(counts, own_experts)),
        );
        let rows_for = |expert: usize| counts_by_rank.iter().map(|counts| counts[expert]).sum();
        let groups = RowGroups::of_sizes(own_experts.clone().map(rows_for));

        let mut next_row: Vec<usize> = groups.ranges().iter().map(|rows| rows.start).collect();
        let mut arrival_of_row = vec![NO_ROW; groups.end() + 1];
        let mut row_of_arrival = Vec::with_capacity(groups.end());
        for counts in &counts_by_rank {
            for (next_row, &count) in next_row.iter_mut().zip(&counts[own_experts.clone()]) {
                for _ in 0..count {
                    arrival_of_row[*next_row] = row_of_arrival.len() as i32;
                    row_of_arrival.push(*next_row as i32);
                    *next_row += 1;
                }
            }
        }

        let device = ctx.device();
        Ok(Self {
            runtime,
            kernels: ctx.kernels().clone(),
            sent,
            received,
            groups,
            arrival_of_row: RowSources::new(arrival_of_row, 1, &device),
            row_of_arrival: (!row_of_arrival.is_empty())
                .then(|| RowSources::new(row_of_arrival, 1, &device)),
            device,
        })
    }

    /// This rank's sorted slots to its experts' rows.
    fn to_experts(&self, sorted: Tensor<2>) -> Result<Tensor<2>> {
        let width = sorted.dims()[1];
        let dtype = sorted.dtype();
        let values = host::widen(flatten(sorted));
        let arrived = self.all_to_all(values, width, &self.sent, &self.received)?;
        self.kernels
            .gather_rows(arrived, &self.arrival_of_row, None, dtype)
    }

    /// This rank's experts' rows to its sorted slots.
    fn to_tokens(&self, rows: Tensor<2>) -> Result<Tensor<2>> {
        let width = rows.dims()[1];
        let dtype = rows.dtype();
        let values = match &self.row_of_arrival {
            Some(sources) => flatten(self.kernels.gather_rows(rows, sources, None, DType::F32)?),
            None => host::flat(Vec::new()),
        };
        let sorted = self.all_to_all(values, width, &self.received, &self.sent)?;
        Ok(host::cast(sorted, dtype))
    }

    /// Sends each rank its `outgoing` rows of `values`, and joins the `incoming` ones. If none
    /// come, the result is a row of zeros.
    fn all_to_all(
        &self,
        values: Tensor<1>,
        width: usize,
        outgoing: &RowGroups,
        incoming: &RowGroups,
    ) -> Result<Tensor<2>> {
        let piece =
            |rows: &Range<usize>| host::window(&values, rows.start * width..rows.end * width);
        let pieces = outgoing.ranges().iter().map(piece).collect();
        let lens: Vec<usize> = incoming
            .ranges()
            .iter()
            .map(|rows| rows.len() * width)
            .collect();

        let mut received = self
            .runtime
            .all_to_all(TokenGroup::Experts, pieces, &lens)?;
        received.retain(|piece| piece.dims() != [0]);
        if received.is_empty() {
            return Ok(host::zeros(width, &self.device).unsqueeze());
        }
        Ok(host::join(received, 0).reshape([incoming.end(), width]))
    }
}
