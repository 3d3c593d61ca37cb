//! The memory budget, and how it is divided.
//!
//! A *chunk* is the unit of I/O, and at most 1/16 of the budget.
//!
//! | Use | Memory |
//! |---|---|
//! | Reading | Four chunks of read-ahead, and 1/16 of the budget for parsed headers |
//! | Writing to a file system | A chunk of values, and four chunks on their way to the disk |
//! | Writing to an object store | A chunk of values, and parts of up to 5/8 of the budget |
//! | Copies of tensors, for a background save | 1/4 of the budget |
//!
//! Resharding reads and writes at once, and gives half of the budget to each.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::storage::Kind;
use crate::{Error, Location, Result};

const MIB: u64 = 1 << 20;
const UNITS: [(&str, u64); 7] = [
    ("GiB", 1 << 30),
    ("MiB", MIB),
    ("KiB", 1 << 10),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1000),
    ("B", 1),
];

/// The bytes in a size such as `64MiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64> {
    let trimmed = text.trim();
    let unit_start = trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(unit_start);
    let unit = UNITS
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(unit))
        .map(|&(_, bytes)| bytes);
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some(unit)) if number >= 0.0 => Ok((number * unit as f64) as u64),
        _ => Err(Error::Request(format!(
            "`{text}` is not a size; write a number and a unit, such as 64MiB or 1GB"
        ))),
    }
}

/// How much memory one rank's checkpoint I/O may use, page cache included. Written like `64MiB`, the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Budget(u64);

impl Budget {
    pub(crate) const LEAST: Self = Self(4 * MIB);

    /// A budget of at least 4 MiB.
    pub fn new(bytes: u64) -> Result<Self> {
        if bytes < Self::LEAST.0 {
            return Err(Error::Request(format!(
                "a memory budget of {} is too small; give at least {}",
                Self(bytes),
                Self::LEAST
            )));
        }
        Ok(Self(bytes))
    }

    /// The size of the budget.
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// The bytes that are free, while writing, for copies of tensors that are about to change.
    #[doc(hidden)]
    pub fn for_copies(self) -> u64 {
        self.0 / 4
    }

    /// The budget of each side of a copy to `destination`, which reads and writes at once: half, as far as that is enough.
    #[doc(hidden)]
    pub fn for_each_side(self, destination: &Location) -> Self {
        let least = Self::least_for(destination).0.min(self.0);
        Self((self.0 / 2).max(least))
    }

    /// The bytes that a reader may fill with the parsed headers of a checkpoint's files.
    pub(crate) fn for_headers(self) -> usize {
        usize::try_from(self.0 / 16).unwrap_or(usize::MAX)
    }

    /// Checks that the budget is enough for writing to `location`: an object store needs room for two parts of an upload.
    #[doc(hidden)]
    pub fn check_for(self, location: &Location) -> Result<()> {
        let least = Self::least_for(location);
        if self.0 < least.0 {
            let problem = format!(
                "a memory budget of {self} cannot hold two parts of an upload to {location}"
            );
            return Err(Error::Request(format!(
                "{problem}; give --memory-budget {least} or more"
            )));
        }
        Ok(())
    }

    pub(crate) fn least_for(location: &Location) -> Self {
        let Kind::ObjectStore(store) = location.storage().kind() else {
            return Self::LEAST;
        };
        // Two parts must fit into 5/8 of the budget.
        let two_parts = 2 * store.least_part() as u64;
        let needed = (two_parts * 8 / 5).next_multiple_of(MIB);
        Self(needed.max(Self::LEAST.0))
    }

    /// The bytes of one transfer: a power of two. More than 4 MiB gains nothing.
    pub(crate) fn chunk(self) -> usize {
        let most = (self.0 / 16).min(4 * MIB);
        1 << most.ilog2()
    }

    /// How many of a tensor's values are handled at a time: a chunk of `f32`s.
    pub(crate) fn window_len(self) -> usize {
        self.chunk() / size_of::<f32>()
    }

    /// How a file at `location` is cut into parts for writing.
    pub(crate) fn write_parts(self, location: &Location) -> Result<WriteParts> {
        self.check_for(location)?;
        let Kind::ObjectStore(store) = location.storage().kind() else {
            return Ok(WriteParts {
                len: self.chunk(),
                most_in_memory: 4,
            });
        };
        let len = (self.0 / 8).min(16 * MIB).max(store.least_part() as u64);
        Ok(WriteParts {
            len: len as usize,
            most_in_memory: (self.0 / 2 / len).clamp(2, 4) as usize,
        })
    }
}

pub(crate) struct WriteParts {
    /// The bytes of each part but the last.
    pub len: usize,
    pub most_in_memory: usize,
}

/// The first `len` values of a buffer that grows by powers of two, and so seldom.
pub(crate) fn sized(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len {
        // The old buffer is freed first, so that the two never count against the budget together.
        *buffer = Vec::new();
        *buffer = vec![0.0; len.next_power_of_two()];
    }
    &mut buffer[..len]
}

impl Default for Budget {
    fn default() -> Self {
        Self(64 * MIB)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(parse_size(text)?)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, unit) = UNITS
            .into_iter()
            .find(|&(_, unit)| self.0.is_multiple_of(unit))
            .unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / unit)
    }
}

impl TryFrom<String> for Budget {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Budget> for String {
    fn from(budget: Budget) -> Self {
        budget.to_string()
    }
}
