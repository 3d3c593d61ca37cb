//! Several tensors as one flat buffer, for a library whose collectives need equal shares.
//!
//! A tensor's shares differ in length by up to one value. On the wire each is padded to the longest, and the buffer is
//! `[ranks, padded shares of all tensors]`. So a reduce-scatter leaves each rank its row, and an all-gather joins the rows.

use ashloom_core::host;
use ashloom_store::balanced;
use burn::Tensor;
use burn::tensor::{DType, Device};

/// Tensors of one type, none of which is empty.
pub(super) struct FlatBucket {
    /// The whole length of each tensor.
    pub lens: Vec<usize>,
    pub ranks: usize,
}

impl FlatBucket {
    fn padded_share(&self, len: usize) -> usize {
        len.div_ceil(self.ranks)
    }

    /// The length of one rank's row.
    pub(super) fn row_len(&self) -> usize {
        self.lens.iter().map(|&len| self.padded_share(len)).sum()
    }

    /// The inverse of joining the tensors end to end, which is all that an all-reduce needs.
    pub(super) fn split(&self, joined: Tensor<1>) -> Vec<Tensor<1>> {
        self.pieces(joined, |len| len, |len| len)
    }

    /// Whole tensors as the input of a reduce-scatter.
    pub(super) fn pack_wholes(&self, wholes: Vec<Tensor<1>>) -> Tensor<1> {
        let by_rank = |whole: Tensor<1>| -> Tensor<2> {
            let len = whole.dims()[0];
            let share = self.padded_share(len);
            // The first shares are full, and the others one value shorter.
            let full_ranks = len % self.ranks;
            if full_ranks == 0 {
                return whole.reshape([self.ranks, share]);
            }
            let short_ranks = self.ranks - full_ranks;
            let full = whole
                .clone()
                .narrow(0, 0, full_ranks * share)
                .reshape([full_ranks, share]);
            let mut rows = host::place(full, 0, 0..full_ranks, self.ranks);
            if share > 1 {
                let short = whole.narrow(0, full_ranks * share, short_ranks * (share - 1));
                rows = rows.slice_assign(
                    [full_ranks..self.ranks, 0..share - 1],
                    short.reshape([short_ranks, share - 1]),
                );
            }
            rows
        };
        host::flatten(host::join(wholes.into_iter().map(by_rank).collect(), 1))
    }

    /// The shares of `rank`, from its row after a reduce-scatter.
    pub(super) fn unpack_shares(&self, row: Tensor<1>, rank: usize) -> Vec<Tensor<1>> {
        self.pieces(
            row,
            |len| self.padded_share(len),
            |len| balanced(len, self.ranks, rank).len(),
        )
    }

    /// One rank's shares as the input of an all-gather. An empty share is on the CPU, so the device is given.
    pub(super) fn pack_shares(
        &self,
        shares: Vec<Tensor<1>>,
        device: &Device,
        dtype: DType,
    ) -> Tensor<1> {
        let padded = |(share, &len): (Tensor<1>, &usize)| match share.dims() {
            [0] => Tensor::zeros([self.padded_share(len)], (device, dtype)),
            [own_len] => host::place(share, 0, 0..own_len, self.padded_share(len)),
        };
        host::join(shares.into_iter().zip(&self.lens).map(padded).collect(), 0)
    }

    /// The whole tensors, from the result of an all-gather.
    pub(super) fn unpack_wholes(&self, gathered: Tensor<1>) -> Vec<Tensor<1>> {
        let all_rows = gathered.reshape([self.ranks, self.row_len()]);
        let mut start = 0;
        let whole = |&len: &usize| {
            let share = self.padded_share(len);
            let rows = if self.lens.len() == 1 {
                all_rows.clone()
            } else {
                all_rows.clone().narrow(1, start, share)
            };
            start += share;
            let full_ranks = len % self.ranks;
            if full_ranks == 0 {
                return host::flatten(rows);
            }
            let mut pieces = vec![host::flatten(rows.clone().narrow(0, 0, full_ranks))];
            if share > 1 {
                pieces.push(host::flatten(
                    rows.slice([full_ranks..self.ranks, 0..share - 1]),
                ));
            }
            host::join(pieces, 0)
        };
        self.lens.iter().map(whole).collect()
    }

    /// For each tensor's length, `flat` has `room` values, of which the first `used` are returned.
    fn pieces(
        &self,
        flat: Tensor<1>,
        room: impl Fn(usize) -> usize,
        used: impl Fn(usize) -> usize,
    ) -> Vec<Tensor<1>> {
        if let [len] = self.lens[..]
            && used(len) == room(len)
        {
            return vec![flat];
        }
        let mut start = 0;
        let piece = |&len: &usize| {
            let piece = host::window(&flat, start..start + used(len));
            start += room(len);
            piece
        };
        self.lens.iter().map(piece).collect()
    }
}

#[test]
fn equal_shares_on_the_wire_carry_the_uneven_shares_of_each_tensor() {
    use ashloom_core::host::Values;

    let contents = |tensors: &[Tensor<1>]| -> Vec<Vec<f32>> {
        tensors
            .iter()
            .map(|tensor| Values::of(tensor.clone()).to_vec())
            .collect()
    };
    for ranks in 2..=5 {
        for lens in [vec![1], vec![60], vec![61], vec![1, 7, 12, 3, 60, 2]] {
            let values = |(tensor, &len): (usize, &usize)| {
                (1..=len).map(|at| (100 * tensor + at) as f32).collect()
            };
            let wholes: Vec<_> = lens
                .iter()
                .enumerate()
                .map(values)
                .map(host::flat)
                .collect();
            let bucket = FlatBucket { lens, ranks };
            assert_eq!(
                contents(&bucket.split(host::join(wholes.clone(), 0))),
                contents(&wholes)
            );

            let packed = bucket.pack_wholes(wholes.clone());
            assert_eq!(packed.dims(), [ranks * bucket.row_len()]);
            let mut rows = Vec::new();
            for rank in 0..ranks {
                let share =
                    |whole: &Tensor<1>| host::window(whole, balanced(whole.dims()[0], ranks, rank));
                let shares: Vec<_> = wholes.iter().map(share).collect();
                let row = packed
                    .clone()
                    .narrow(0, rank * bucket.row_len(), bucket.row_len());
                assert_eq!(
                    contents(&bucket.unpack_shares(row, rank)),
                    contents(&shares)
                );
                rows.push(bucket.pack_shares(shares, &Device::flex(), DType::F32));
            }
            assert_eq!(
                contents(&bucket.unpack_wholes(host::join(rows, 0))),
                contents(&wholes)
            );
        }
    }
}
