//! Lays a call's tensors out in flat buckets, each of which takes one MPI collective.
//!
//! A bucket has a *row* for each rank, which holds that rank's share of each of its tensors:
//!
//! ```text
//! | a₀ b₀ c₀ | a₁ b₁ c₁ | a₂ b₂ c₂ |      tensors a, b and c among three ranks
//! ```
//!
//! So a reduce-scatter leaves each rank the sum of its row, and an all-gather joins the rows. A bucket
//! of one tensor is that tensor as it lies, which is why a large one gets a bucket to itself.

use std::ops::Range;

use ashloom_store::balanced;

use super::contents::{Contents, Element};
use crate::comm::transport::Call;

/// A tensor with this many values for each rank fills its messages, so packing it would gain nothing.
const SHARE_WORTH_A_BUCKET: usize = 64 << 10;

pub(super) struct Bucket {
    pub element: Element,
    /// Which of the call's tensors are in it.
    pub tensors: Vec<usize>,
    /// Their whole lengths.
    lens: Vec<usize>,
    /// Where each rank's row is.
    pub rows: Vec<Range<usize>>,
}

impl Bucket {
    /// One bucket for each large tensor, and one for the other tensors of each type.
    pub(super) fn all_for(call: &Call) -> Vec<Self> {
        let is_large =
            |tensor: usize| call.lens[tensor] >= call.group.size() * SHARE_WORTH_A_BUCKET;
        let mut buckets = Vec::new();
        for element in [Element::F32, Element::Bf16] {
            let of_type =
                (0..call.lens.len()).filter(|&tensor| Element::of(call.dtypes[tensor]) == element);
            let (large, small): (Vec<_>, Vec<_>) = of_type.partition(|&tensor| is_large(tensor));
            buckets.extend(
                large
                    .into_iter()
                    .map(|tensor| Self::new(call, element, vec![tensor])),
            );
            if !small.is_empty() {
                buckets.push(Self::new(call, element, small));
            }
        }
        buckets
    }

    fn new(call: &Call, element: Element, tensors: Vec<usize>) -> Self {
        let ranks = call.group.size();
        let lens: Vec<_> = tensors.iter().map(|&tensor| call.lens[tensor]).collect();
        let mut rows = Vec::with_capacity(ranks);
        let mut start = 0;
        for rank in 0..ranks {
            let row_len: usize = lens
                .iter()
                .map(|&len| balanced(len, ranks, rank).len())
                .sum();
            rows.push(start..start + row_len);
            start += row_len;
        }
        Self {
            element,
            tensors,
            lens,
            rows,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// All rows, from whole tensors.
    pub(super) fn pack_wholes(&self, mut wholes: Vec<Contents>) -> Contents {
        if wholes.len() == 1 {
            return wholes.swap_remove(0);
        }
        let mut pieces = Vec::new();
        for rank in 0..self.rows.len() {
            for (whole, share) in wholes.iter().zip(self.shares(rank)) {
                pieces.push(whole.bytes_of(share));
            }
        }
        Contents::concatenate(self.element, &pieces)
    }

    /// Whole tensors, from all rows.
    pub(super) fn unpack_wholes(&self, rows: Contents) -> Vec<Contents> {
        if self.lens.len() == 1 {
            return vec![rows];
        }
        let mut pieces_by_tensor = vec![Vec::new(); self.lens.len()];
        let mut start = 0;
        for rank in 0..self.rows.len() {
            for (pieces, share) in pieces_by_tensor.iter_mut().zip(self.shares(rank)) {
                pieces.push(rows.bytes_of(start..start + share.len()));
                start += share.len();
            }
        }
        pieces_by_tensor
            .iter()
            .map(|pieces| Contents::concatenate(self.element, pieces))
            .collect()
    }

    /// One rank's row, from its shares.
    pub(super) fn pack_shares(&self, mut shares: Vec<Contents>) -> Contents {
        if shares.len() == 1 {
            return shares.swap_remove(0);
        }
        let pieces: Vec<_> = shares.iter().map(Contents::bytes).collect();
        Contents::concatenate(self.element, &pieces)
    }

    /// The shares of `rank`, from its row.
    pub(super) fn unpack_shares(&self, row: Contents, rank: usize) -> Vec<Contents> {
        if self.lens.len() == 1 {
            return vec![row];
        }
        let mut shares = Vec::new();
        let mut start = 0;
        for share in self.shares(rank) {
            let piece = row.bytes_of(start..start + share.len());
            shares.push(Contents::concatenate(self.element, &[piece]));
            start += share.len();
        }
        shares
    }

    /// The share of `rank` in each tensor.
    fn shares(&self, rank: usize) -> impl Iterator<Item = Range<usize>> {
        self.lens
            .iter()
            .map(move |&len| balanced(len, self.rows.len(), rank))
    }
}
