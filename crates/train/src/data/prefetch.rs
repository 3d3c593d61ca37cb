//! Reads the next steps' samples while this step computes.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use ashloom_core::Sample;

use super::{Mixture, Position};
use crate::{Error, Result};

pub(crate) struct Prefetcher {
    batches: Receiver<Result<(Vec<Sample>, Position)>>,
    thread: Option<JoinHandle<()>>,
}

impl Prefetcher {
    /// Reads `rows` of each of the `steps` global batches after `position`, at most two ahead.
    pub(crate) fn start(
        mixture: Mixture,
        seed: u64,
        mut position: Position,
        (batch, rows): (usize, Range<usize>),
        steps: u64,
    ) -> Result<Self> {
        let (sender, batches) = sync_channel(1);
        let read = move || {
            let _ = (0..steps).try_for_each(|_| {
                let samples = mixture.draw(seed, &mut position, batch, rows.clone());
                sender
                    .send(samples.map(|samples| (samples, position.clone())))
                    .map_err(drop)
            });
        };
        let thread = thread::Builder::new().name("prefetch".into()).spawn(read);
        let thread = thread.map_err(|error| {
            Error::Input(format!("cannot start a thread ({error}); use fewer ranks"))
        })?;
        Ok(Self {
            batches,
            thread: Some(thread),
        })
    }

    /// The next step's samples, and the position after them. A panic of a data source goes on here.
    pub(crate) fn next(&mut self) -> Result<(Vec<Sample>, Position)> {
        self.batches
            .recv()
            .unwrap_or_else(|_| match self.thread.take().map(JoinHandle::join) {
                Some(Err(panic)) => std::panic::resume_unwind(panic),
                _ => Err(Error::Input(
                    "the run asked for data after its last step".into(),
                )),
            })
    }
}
