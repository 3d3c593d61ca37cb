//! The rule that cuts a tensor into pieces and names each piece's writer.
//!
//! A large run has millions of pieces, so the manifest stores a rule of constant size for each
//! tensor instead of a list. Both directions are arithmetic: from a writer to its pieces, and from
//! a value to its writer. A rule can express neither an overlap nor a gap.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Region;

/// The limit on each count and stride in a rule, which keeps arithmetic on them from overflowing.
const LARGEST_COUNT: usize = 1 << 20;

/// Range `index` of `count` nearly equal ranges that tile `0..len`; the first `len % count` are one longer.
pub fn balanced(len: usize, count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / count) + index.min(len % count);
    start(index)..start(index + 1)
}

/// The index of the [`balanced`] range that holds `at`.
pub(crate) fn balanced_index(len: usize, count: usize, at: usize) -> usize {
    let short_len = len / count;
    let long_count = len % count;
    let long_ranges_end = long_count * (short_len + 1);
    if at < long_ranges_end {
        at / (short_len + 1)
    } else {
        long_count + (at - long_ranges_end) / short_len
    }
}

/// The values of a part that one writer writes.
pub(crate) struct Share {
    pub writer: usize,
    /// Which of the part's values, in row-major order.
    pub range: Range<usize>,
}

/// A share as a region of the whole tensor.
pub(crate) struct Piece {
    pub part: usize,
    pub region: Region,
}

/// How a tensor is cut for writing.
///
/// Dimension `dim` is cut into `parts` [`balanced`] ranges of whole `unit`s. Each part's values, in row-major order,
/// are cut into `shares` balanced ranges. Share `s` of part `p` is written by
/// `first_writer + p * part_stride + s * share_stride`.
///
/// A rule may also cut the first dimension into *slabs*, each of which is then cut as above, for
/// writers of its own.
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
    /// Since version 2 of the format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slabs: Option<Slabs>,
}

/// A cut of the first dimension into `count` balanced ranges, for writers `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Slabs {
    count: usize,
    stride: usize,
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
            slabs: None,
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

    /// Also cuts the first dimension into `count` slabs, for writers `stride` apart. Call it after
    /// [`SplitRule::in_parts`], which must then name another dimension.
    #[doc(hidden)]
    #[must_use]
    pub fn in_slabs(self, count: usize, stride: usize) -> Self {
        if count == 1 {
            self
        } else if self.parts == 1 {
            // One cut is all that version 1 of the format can say, and here it is enough.
            self.in_parts(0, 1, count, stride)
        } else {
            Self {
                slabs: Some(Slabs { count, stride }),
                ..self
            }
        }
    }

    /// The first version of the format that can express the rule.
    pub(crate) fn format_version(&self) -> u64 {
        if self.slabs.is_some() { 2 } else { 1 }
    }

    /// The slabs, of which there is one if the first dimension is not cut.
    fn slabs(&self) -> Slabs {
        self.slabs.unwrap_or(Slabs {
            count: 1,
            stride: 0,
        })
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
        let slabs = self.slabs();
        let counts = [
            self.parts,
            self.shares,
            self.first_writer,
            self.part_stride,
            self.share_stride,
            slabs.count,
            slabs.stride,
        ];
        if counts.iter().any(|&count| count > LARGEST_COUNT)
            || slabs.count * self.parts * self.shares > LARGEST_COUNT
        {
            return false;
        }
        if self.unit == 0 || self.parts == 0 || self.shares == 0 {
            return false;
        }
        if self.slabs.is_some() {
            let rows = shape.first().copied().unwrap_or(0);
            if self.dim == 0 || self.parts == 1 || !(2..=rows).contains(&slabs.count) {
                return false;
            }
        }
        if self.parts == 1 {
            return true;
        }
        let Some(&len) = shape.get(self.dim) else {
            return false;
        };
        len.is_multiple_of(self.unit) && self.parts <= len / self.unit
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.parts * self.shares == 1
    }

    /// The box of part number `part` within a tensor of `shape`. Parts are numbered through all slabs.
    pub(crate) fn part(&self, shape: &[usize], part: usize) -> Region {
        Region::new(shape.iter().enumerate().map(|(dim, &len)| {
            if dim == self.dim && self.parts > 1 {
                let units = balanced(len / self.unit, self.parts, part % self.parts);
                units.start * self.unit..units.end * self.unit
            } else if dim == 0 {
                balanced(len, self.slabs().count, part / self.parts)
            } else {
                0..len
            }
        }))
    }

    /// The parts that a region, which is not empty, reaches into.
    pub(crate) fn parts_of(
        &self,
        shape: &[usize],
        region: &Region,
    ) -> impl Iterator<Item = usize> + use<> {
        // Which of `count` ranges of whole units along `dim` the region overlaps.
        let overlapped = |dim: usize, unit: usize, count: usize| {
            if count == 1 {
                return 0..1;
            }
            let index_at = |at| balanced_index(shape[dim] / unit, count, at / unit);
            let range = &region.ranges()[dim];
            index_at(range.start)..index_at(range.end - 1) + 1
        };
        let slabs = overlapped(0, 1, self.slabs().count);
        let within_slab = overlapped(self.dim, self.unit, self.parts);

        let parts = self.parts;
        slabs.flat_map(move |slab| within_slab.clone().map(move |part| slab * parts + part))
    }

    /// The share that holds value `at` of a part with `part_len` values.
    pub(crate) fn share_at(&self, part: usize, part_len: usize, at: usize) -> Share {
        let share = balanced_index(part_len, self.shares, at);
        Share {
            writer: self.first_writer_of(part) + share * self.share_stride,
            range: balanced(part_len, self.shares, share),
        }
    }

    /// The pieces that `writer` writes.
    pub(crate) fn pieces_of(self, shape: &[usize], writer: usize) -> impl Iterator<Item = Piece> {
        (0..self.slabs().count * self.parts).flat_map(move |part| {
            self.shares_of(part, writer).map(move |share| {
                let whole_part = self.part(shape, part);
                let range = balanced(whole_part.len(), self.shares, share);
                Piece {
                    part,
                    region: whole_part.narrow(range),
                }
            })
        })
    }

    /// The shares of `part` that `writer` writes: none, one, or all if they have no stride.
    fn shares_of(&self, part: usize, writer: usize) -> Range<usize> {
        let Some(distance) = writer.checked_sub(self.first_writer_of(part)) else {
            return 0..0;
        };
        if self.share_stride == 0 {
            return if distance == 0 { 0..self.shares } else { 0..0 };
        }
        let share = distance / self.share_stride;
        if distance.is_multiple_of(self.share_stride) && share < self.shares {
            share..share + 1
        } else {
            0..0
        }
    }

    fn first_writer_of(&self, part: usize) -> usize {
        let slab = part / self.parts;
        self.first_writer + slab * self.slabs().stride + part % self.parts * self.part_stride
    }
}
