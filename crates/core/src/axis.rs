//! Named axes, by which a layout says what tensor parallelism cuts.

use std::fmt;

/// A named dimension, such as `embed`, `heads`, `kv_heads`, `mlp`, `vocab`, or one of your own.
///
/// An axis has `size` *entries* of `width` values each, such as 8 heads of 64 values. A layout chooses by name which axes tensor parallelism cuts. A cut falls between entries, and never within an entry.
///
/// ```
/// # use ashloom_core::Axis;
/// let heads = Axis::new("heads", 8).of_width(64);
/// assert_eq!((heads.size(), heads.values()), (8, 512));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    name: &'static str,
    size: usize,
    width: usize,
}

impl Axis {
    /// An axis of `size` entries, of one value each.
    pub const fn new(name: &'static str, size: usize) -> Self {
        Self {
            name,
            size,
            width: 1,
        }
    }

    /// The same axis with `width` values in each entry.
    #[must_use]
    pub const fn of_width(self, width: usize) -> Self {
        Self { width, ..self }
    }

    /// The name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// The number of entries.
    pub const fn size(self) -> usize {
        self.size
    }

    /// The number of values in each entry.
    pub const fn width(self) -> usize {
        self.width
    }

    /// The length of a tensor's dimension along this axis.
    pub const fn values(self) -> usize {
        self.size.saturating_mul(self.width)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.width {
            1 => write!(f, "`{}` ({})", self.name, self.size),
            width => write!(f, "`{}` ({} x {width})", self.name, self.size),
        }
    }
}
