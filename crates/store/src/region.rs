//! Regions of a tensor, and how one region lies within another.
//!
//! A *box* is a range in each dimension, like `tensor[2:4, 0:8]`. A region is a box, or a window of
//! its flattened values, like `tensor[2:4, 0:8].flatten()[3:11]`. That is exactly what a rank
//! holds: tensor parallelism cuts a box, and ZeRO a window of that box.

use std::ops::Range;

use crate::{Error, Result};

/// A box within a tensor, optionally narrowed to a window of the box's values in row-major order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    ranges: Vec<Range<usize>>,
    window: Range<usize>,
}

/// Values that are adjacent both in a source box and in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// Where the run starts among the source box's values.
    pub source: usize,
    /// Where the run starts among the region's values.
    pub target: usize,
    pub len: usize,
}

impl Region {
    /// The box with these ranges, one per dimension.
    pub fn new(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let ranges: Vec<_> = ranges.into_iter().collect();
        let len = ranges.iter().map(Range::len).fold(1, usize::saturating_mul);
        Self {
            ranges,
            window: 0..len,
        }
    }

    /// All of a tensor.
    pub fn whole(shape: &[usize]) -> Self {
        Self::new(shape.iter().map(|&len| 0..len))
    }

    /// The values `window` of this region.
    ///
    /// # Panics
    /// If `window` reaches past [`Region::len`].
    #[must_use]
    pub fn narrow(&self, window: Range<usize>) -> Self {
        assert!(
            window.start <= window.end && window.end <= self.len(),
            "the window leaves the region"
        );
        Self {
            ranges: self.ranges.clone(),
            window: self.window.start + window.start..self.window.start + window.end,
        }
    }

    /// The region in consecutive windows of `len` values, the last perhaps shorter.
    ///
    /// # Panics
    /// If `len` is 0.
    pub fn windows(&self, len: usize) -> impl Iterator<Item = Self> + use<> {
        let whole = self.clone();
        (0..self.len()).step_by(len).map(move |start| {
            let end = whole.len().min(start.saturating_add(len));
            whole.narrow(start..end)
        })
    }

    /// The same region, moved by `offset` along dimension `dim`.
    #[must_use]
    #[doc(hidden)]
    pub fn shifted(&self, dim: usize, offset: usize) -> Self {
        let mut shifted = self.clone();
        shifted.ranges[dim] = self.ranges[dim].start + offset..self.ranges[dim].end + offset;
        shifted
    }

    /// The box's range in each dimension.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Which of the box's values, in row-major order, the region holds.
    pub fn window(&self) -> Range<usize> {
        self.window.clone()
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.window.len()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// The row-major index within a tensor of `shape`, for each position in the region.
    pub fn indices_in(&self, shape: &[usize]) -> impl Fn(usize) -> usize + Sync + use<> {
        struct Dim {
            /// The box's range in this dimension.
            range: Range<usize>,
            /// The tensor's length in this dimension.
            len: usize,
        }

        // Innermost first. A dimension that the box spans whole is merged into the one before it,
        // which saves a division for each position.
        let mut dims = Vec::new();
        let mut merged_len = 1;
        for (dim, (range, &len)) in self.ranges.iter().zip(shape).enumerate().rev() {
            if range.len() < len || dim == 0 {
                dims.push(Dim {
                    range: range.start * merged_len..range.end * merged_len,
                    len: len * merged_len,
                });
                merged_len = 1;
            } else {
                merged_len *= len;
            }
        }
        // The outermost dimension takes whatever is left of a position, with no division.
        let outermost_start = dims.pop().map_or(0, |dim| dim.range.start);
        let window_start = self.window.start;

        move |position| {
            let mut rest = window_start + position;
            let mut index = 0;
            let mut stride = 1;
            for dim in &dims {
                index += (dim.range.start + rest % dim.range.len()) * stride;
                rest /= dim.range.len();
                stride *= dim.len;
            }
            index + (outermost_start + rest) * stride
        }
    }

    /// Checks that the region lies within the tensor `name` of `shape`, and has `buffer_len` values.
    #[doc(hidden)]
    pub fn check(&self, name: &str, shape: &[usize], buffer_len: usize) -> Result<()> {
        let fits =
            |(range, &len): (&Range<usize>, &usize)| range.start <= range.end && range.end <= len;
        if self.ranges.len() != shape.len() || !self.ranges.iter().zip(shape).all(fits) {
            return Err(Error::Request(format!(
                "{:?} is not within `{name}`, of shape {shape:?}",
                self.ranges
            )));
        }
        if buffer_len != self.len() {
            return Err(Error::Request(format!(
                "a buffer of {buffer_len} values cannot take {} of `{name}`",
                self.len()
            )));
        }
        Ok(())
    }

    /// The region's values that lie in the box `source`, as the longest possible runs, in order.
    pub(crate) fn runs_in<'a>(
        &'a self,
        source: &'a [Range<usize>],
    ) -> impl Iterator<Item = Run> + 'a {
        let overlap = Overlap::new(&self.ranges, source);
        let window = &self.window;

        // Offsets grow with a run's number, so a binary search finds the first run in the window.
        let mut first = 0;
        let mut past = overlap.run_count;
        while first < past {
            let middle = first.midpoint(past);
            let middle_end = overlap.offset_in(&self.ranges, middle) + overlap.run_len;
            if middle_end <= window.start {
                first = middle + 1;
            } else {
                past = middle;
            }
        }

        (first..overlap.run_count).map_while(move |run| {
            // The window may cut the first run and the last.
            let run_start = overlap.offset_in(&self.ranges, run);
            let start = run_start.max(window.start);
            let end = (run_start + overlap.run_len).min(window.end);
            (start < end).then(|| Run {
                source: overlap.offset_in(source, run) + (start - run_start),
                target: start - window.start,
                len: end - start,
            })
        })
    }
}

/// The intersection of two boxes, as equally long runs of values that are adjacent in both.
struct Overlap {
    ranges: Vec<Range<usize>>,
    /// The dimensions before this one number the runs. This one and the later ones lie within a run.
    run_dim: usize,
    run_len: usize,
    run_count: usize,
}

impl Overlap {
    fn new(a: &[Range<usize>], b: &[Range<usize>]) -> Self {
        let ranges: Vec<_> = a
            .iter()
            .zip(b)
            .map(|(a, b)| a.start.max(b.start)..a.end.min(b.end))
            .collect();

        // A run spans every trailing dimension on which the boxes agree, and one more.
        let last_different = (0..ranges.len()).rposition(|dim| a[dim] != b[dim]);
        let run_dim = last_different.unwrap_or(0);
        let run_len: usize = ranges[run_dim..].iter().map(Range::len).product();
        let run_count = if run_len == 0 {
            0
        } else {
            ranges[..run_dim].iter().map(Range::len).product()
        };
        Self {
            ranges,
            run_dim,
            run_len,
            run_count,
        }
    }

    /// Where run number `run` starts among the row-major values of `outer`, one of the two boxes.
    fn offset_in(&self, outer: &[Range<usize>], run: usize) -> usize {
        let mut rest = run;
        let mut offset = 0;
        let mut stride = 1;
        for dim in (0..outer.len()).rev() {
            let range = &self.ranges[dim];
            let mut coordinate = range.start;
            if dim < self.run_dim {
                coordinate += rest % range.len();
                rest /= range.len();
            }
            offset += (coordinate - outer[dim].start) * stride;
            stride *= outer[dim].len();
        }
        offset
    }
}
