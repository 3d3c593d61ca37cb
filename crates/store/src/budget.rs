use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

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

/// How much memory one rank's checkpoint I/O may use, page cache included. Written like `64MiB`, the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Budget(u64);

impl Budget {
    /// A budget of at least 2 MiB.
    pub fn new(bytes: u64) -> Result<Self, Error> {
        if bytes < 2 * MIB {
            return Err(Error::Request(format!("a memory budget of {bytes} bytes is too small; give at least 2MiB")));
        }
        Ok(Self(bytes))
    }

    /// Bytes that may pass through the page cache before it is emptied. The rest is for buffers and headers.
    pub(crate) fn window(self) -> u64 {
        self.0 / 2
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self(64 * MIB)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
        let unit = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|&(_, bytes)| bytes);
        match (number.trim().parse::<f64>(), unit) {
            (Ok(number), Some(unit)) if number >= 0.0 => Self::new((number * unit as f64) as u64),
            _ => {
                Err(Error::Request(format!("`{text}` is not a size; write a number and a unit, such as 64MiB or 1GB")))
            }
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, unit) = UNITS.into_iter().find(|&(_, unit)| self.0.is_multiple_of(unit)).unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / unit)
    }
}

impl TryFrom<String> for Budget {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Budget> for String {
    fn from(budget: Budget) -> Self {
        budget.to_string()
    }
}
