//! The train/validation split. Validation data is held out from the end of a corpus.

use std::ops::Range;

/// One side of the cut through a corpus. Both sides carry the fraction that is held out.
#[derive(Clone, Copy)]
pub(super) enum Split {
    Train { held_out: f64 },
    Validation { held_out: f64 },
}

impl Split {
    /// The whole corpus, with nothing held out.
    pub(super) const ALL: Self = Self::Train { held_out: 0.0 };

    /// Which of a corpus's `count` tokens or samples are in this split.
    pub(super) fn range(self, count: u64) -> Range<u64> {
        let cut = |held_out: f64| {
            let held_out_count = (count as f64 * held_out.clamp(0.0, 1.0)).round() as u64;
            count - held_out_count
        };
        match self {
            Self::Train { held_out } => 0..cut(held_out),
            Self::Validation { held_out } => cut(held_out)..count,
        }
    }

    /// What a message calls this split of the corpus that it calls `name`, such as "the data".
    pub(super) fn describe(self, name: &str) -> String {
        match self {
            Self::Train { held_out: 0.0 } => name.into(),
            Self::Train { .. } => format!("{name} left for training"),
            Self::Validation { .. } => name.replacen("the", "the held-out", 1),
        }
    }

    /// The start of the advice for a split that is too small. The caller adds a last option.
    pub(super) fn remedy(self) -> &'static str {
        match self {
            Self::Train { held_out: 0.0 } => "give more data or",
            Self::Train { .. } => "give more data, lower data.validation or",
            Self::Validation { .. } => "raise data.validation, set it to 0, or",
        }
    }
}
