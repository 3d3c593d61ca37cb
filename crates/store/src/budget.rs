//! The memory budget, and how it is divided.
//!
//! Reading takes five chunks, and writing five chunks or, for an object store, a chunk and parts of up to 5/8 of the
//! budget; a chunk is at most 1/16 of it. That leaves 1/4 for the copies that a background save may need.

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
    let (number, unit) = text.trim().split_at(
        text.trim()
            .find(char::is_alphabetic)
            .unwrap_or(text.trim().len()),
    );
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

    /// Its size.
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// The bytes that are free, while writing, for copies of tensors that are about to change.
    #[doc(hidden)]
    pub fn for_copies(self) -> u64 {
        self.0 / 4
    }

    /// Checks that it is enough for writing to `location`: an object store needs room for two parts of an upload.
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
        match location.storage().kind() {
            Kind::ObjectStore(store) => Self(
                Self::LEAST
                    .0
                    .max((2 * store.least_part() as u64 * 8 / 5).next_multiple_of(MIB)),
            ),
            Kind::FileSystem(_) => Self::LEAST,
        }
    }

    /// The bytes of one transfer, and of one window of a tensor: a power of two. More than 4 MiB gains nothing.
    pub(crate) fn chunk(self) -> usize {
        1 << (self.0 / 16).min(4 * MIB).ilog2()
    }

    /// The length of a file's parts, and how many may be in memory.
    pub(crate) fn parts(self, location: &Location) -> Result<(usize, usize)> {
        self.check_for(location)?;
        let Kind::ObjectStore(store) = location.storage().kind() else {
            return Ok((self.chunk(), 4));
        };
        let len = (self.0 / 8).min(16 * MIB).max(store.least_part() as u64);
        Ok((len as usize, (self.0 / 2 / len).clamp(2, 4) as usize))
    }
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
