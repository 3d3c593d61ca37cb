//! The rule that cuts a tensor into pieces and names each piece's writer, in constant space.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Region;

/// Range `index` of `count` nearly equal ranges that tile `0..len`; the first `len % count` are one longer.
pub fn balanced(len: usize, count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / count) + index.min(len % count);
    start(index)..start(index + 1)
}

/// The index of the [`balanced`] range that holds `at`.
pub(crate) fn balanced_index(len: usize, count: usize, at: usize) -> usize {
    let (short, in_long_ranges) = (len / count, (len % count) * (len / count + 1));
    if at < in_long_ranges {
        at / (short + 1)
    } else {
        len % count + (at - in_long_ranges) / short
    }
}

/// How a tensor is cut for writing.
///
/// Dimension `dim` is cut into `parts` [`balanced`] ranges of whole `unit`s. Each part's values, in row-major order,
/// are cut into `shares` balanced ranges. Share `s` of part `p` is written by
/// `first_writer + p * part_stride + s * share_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SplitRule {
    dim: usize,
    unit: usize,
    parts: usize,
    shares: usize,
    first_writer: usize,
    part_stride: usize,
    share_stride: usize,
}

impl SplitRule {
    /// One piece, written by `writer`.
    pub fn whole(writer: usize) -> Self {
        Self {
            dim: 0,
            unit: 1,
            parts: 1,
            shares: 1,
            first_writer: writer,
            part_stride: 0,
            share_stride: 0,
        }
    }

    /// Cuts dimension `dim` into `parts`, at multiples of `unit`, for writers `stride` apart.
    #[must_use]
    pub fn in_parts(self, dim: usize, unit: usize, parts: usize, stride: usize) -> Self {
        Self {
            dim,
            unit,
            parts,
            part_stride: stride,
            ..self
        }
    }

    /// Cuts each part's values into `shares`, for writers `stride` apart.
    #[must_use]
    pub fn in_shares(self, shares: usize, stride: usize) -> Self {
        Self {
            shares,
            share_stride: stride,
            ..self
        }
    }

    /// Whether the rule can cut `shape`, with no count so large that arithmetic on it could overflow.
    pub(crate) fn fits(&self, shape: &[usize]) -> bool {
        let counts = [
            self.parts,
            self.shares,
            self.first_writer,
            self.part_stride,
            self.share_stride,
        ];
        let cuts = |len: &usize| len.is_multiple_of(self.unit) && self.parts <= len / self.unit;
        counts.iter().all(|&count| count <= 1 << 20)
            && self.parts * self.shares <= 1 << 20
            && self.unit.min(self.parts).min(self.shares) > 0
            && (self.parts == 1 || shape.get(self.dim).is_some_and(cuts))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.parts * self.shares == 1
    }

    pub(crate) fn part(&self, shape: &[usize], part: usize) -> Region {
        Region::new(shape.iter().enumerate().map(|(dim, &len)| {
            if dim != self.dim || self.parts == 1 {
                return 0..len;
            }
            let units = balanced(len / self.unit, self.parts, part);
            units.start * self.unit..units.end * self.unit
        }))
    }

    /// The parts that a region, which is not empty, reaches into.
    pub(crate) fn parts_of(&self, shape: &[usize], region: &Region) -> Range<usize> {
        if self.parts == 1 {
            return 0..1;
        }
        let part_at = |at| balanced_index(shape[self.dim] / self.unit, self.parts, at / self.unit);
        let range = &region.ranges()[self.dim];
        part_at(range.start)..part_at(range.end - 1) + 1
    }

    /// The writer and the range of the share that holds value `at` of a part with `len` values.
    pub(crate) fn share_at(&self, part: usize, len: usize, at: usize) -> (usize, Range<usize>) {
        let share = balanced_index(len, self.shares, at);
        (
            self.first_writer + part * self.part_stride + share * self.share_stride,
            balanced(len, self.shares, share),
        )
    }

    /// The pieces that `writer` writes, each with the number of its part.
    pub(crate) fn pieces_of(
        self,
        shape: &[usize],
        writer: usize,
    ) -> impl Iterator<Item = (usize, Region)> {
        (0..self.parts).flat_map(move |part| {
            let shares = match writer.checked_sub(self.first_writer + part * self.part_stride) {
                Some(0) if self.share_stride == 0 => 0..self.shares,
                Some(rest) if self.share_stride > 0 && rest.is_multiple_of(self.share_stride) => {
                    rest / self.share_stride
                        ..self
                            .shares
                            .min((rest / self.share_stride).saturating_add(1))
                }
                _ => 0..0,
            };
            shares.map(move |share| {
                let whole = self.part(shape, part);
                (
                    part,
                    whole.narrow(balanced(whole.len(), self.shares, share)),
                )
            })
        })
    }
}
