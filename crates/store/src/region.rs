//! Parts of a tensor, and how one part lies within another.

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
    pub source: usize,
    pub target: usize,
    pub len: usize,
}

impl Region {
    /// The box with these ranges, one per dimension.
    pub fn new(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let ranges: Vec<_> = ranges.into_iter().collect();
        let len = ranges
            .iter()
            .fold(1usize, |len, range| len.saturating_mul(range.len()));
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
        (0..self.len())
            .step_by(len)
            .map(move |start| whole.narrow(start..whole.len().min(start.saturating_add(len))))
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
        // Dimensions that the box spans whole count as part of the one before, which saves divisions.
        let (mut dims, mut inner) = (Vec::<(Range<usize>, usize)>::new(), 1);
        for (dim, (range, &len)) in self.ranges.iter().zip(shape).enumerate().rev() {
            if range.len() < len || dim == 0 {
                dims.push((range.start * inner..range.end * inner, len * inner));
                inner = 1;
            } else {
                inner *= len;
            }
        }
        let (start, outermost) = (
            self.window.start,
            dims.pop().map_or(0, |(range, _)| range.start),
        );
        move |at| {
            let (mut rest, mut index, mut stride) = (start + at, 0, 1);
            for (range, len) in &dims {
                index += (range.start + rest % range.len()) * stride;
                (rest, stride) = (rest / range.len(), stride * len);
            }
            index + (outermost + rest) * stride
        }
    }

    /// Checks that it lies within the tensor `name` of `shape`, and has `buffer_len` values.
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
        let common: Vec<_> = self
            .ranges
            .iter()
            .zip(source)
            .map(|(a, b)| a.start.max(b.start)..a.end.min(b.end))
            .collect();
        // A run spans every trailing dimension on which the boxes agree, and one more.
        let outer = (0..common.len())
            .rposition(|dim| self.ranges[dim] != source[dim])
            .unwrap_or(0);
        let len: usize = common[outer..].iter().map(Range::len).product();
        let count = if len == 0 {
            0
        } else {
            common[..outer].iter().map(Range::len).product()
        };
        let offset_in = move |ranges: &[Range<usize>], mut run: usize| {
            let (mut offset, mut stride) = (0, 1);
            for dim in (0..ranges.len()).rev() {
                let steps = if dim < outer { common[dim].len() } else { 1 };
                offset += (common[dim].start + run % steps - ranges[dim].start) * stride;
                (run, stride) = (run / steps, stride * ranges[dim].len());
            }
            offset
        };
        // Offsets grow with the run's number, so a search finds the first run in the window.
        let (mut first, mut past) = (0, count);
        while first < past {
            let middle = first.midpoint(past);
            if offset_in(&self.ranges, middle) + len <= self.window.start {
                first = middle + 1
            } else {
                past = middle
            }
        }
        (first..count).map_while(move |run| {
            let at = offset_in(&self.ranges, run);
            let (start, end) = (at.max(self.window.start), (at + len).min(self.window.end));
            (start < end).then(|| Run {
                source: offset_in(source, run) + start - at,
                target: start - self.window.start,
                len: end - start,
            })
        })
    }
}
