//! Looking into checkpoints and converting them. All of it streams within a memory budget, and builds no weights.
//!
//! Progress is shown on standard error.

mod destination;
mod export;
mod inspect;
mod reshard;

pub use destination::Destination;
pub use export::{Export, export};
pub use inspect::{Inspection, TensorSummary, inspect, verify};
pub use reshard::{import, reshard};

use crate::run::Progress;

/// Progress through some bytes, shown in MiB.
struct ByteProgress {
    progress: Progress,
    verb: &'static str,
    total: u64,
    done: u64,
}

impl ByteProgress {
    const MIB: u64 = 1 << 20;

    fn new(verb: &'static str, total: u64) -> Self {
        Self { progress: Progress::new("MiB", 0, total.div_ceil(Self::MIB), true).sparse(), verb, total, done: 0 }
    }

    fn add(&mut self, bytes: usize) {
        self.set(self.done + bytes as u64);
    }

    fn set(&mut self, done: u64) {
        let shown = |done: u64| if done >= self.total { self.total.div_ceil(Self::MIB) } else { done / Self::MIB };
        if shown(done) > shown(self.done) {
            self.progress.advance(shown(done), self.verb, false);
        }
        self.done = done;
    }
}
