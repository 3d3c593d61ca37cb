//! Reads the next steps' samples on a thread while this step computes.
//!
//! The thread runs ahead of the trainer, so each batch travels with the position after it. A
//! checkpoint saves the position of the last batch that was trained on, never the thread's own.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use ashloom_core::Sample;

use super::mixture::{Mixture, Position};
use crate::{Error, Result};

pub(crate) struct Prefetcher {
    batches: Receiver<Result<(Vec<Sample>, Position)>>,
    thread: Option<JoinHandle<()>>,
}

impl Prefetcher {
    /// Starts to read this rank's `rows` of each of the `steps` global batches after `position`.
    pub(crate) fn start(
        mixture: Mixture,
        seed: u64,
        mut position: Position,
        (global_batch, rows): (usize, Range<usize>),
        steps: u64,
    ) -> Result<Self> {
        // The thread is at most two batches ahead: one in the channel, and one waiting to be sent.
        let (sender, batches) = sync_channel(1);
        let read_batches = move || {
            for _ in 0..steps {
                let samples = mixture.draw(seed, &mut position, global_batch, rows.clone());
                let batch = samples.map(|samples| (samples, position.clone()));
                // Sending fails once the run has ended and dropped the prefetcher.
                if sender.send(batch).is_err() {
                    break;
                }
            }
        };

        let thread = thread::Builder::new()
            .name("prefetch".into())
            .spawn(read_batches)
            .map_err(|error| {
                Error::Input(format!("cannot start a thread ({error}); use fewer ranks"))
            })?;
        Ok(Self {
            batches,
            thread: Some(thread),
        })
    }

    /// The next step's samples, and the position after them.
    ///
    /// If a data source panicked on the thread, the panic continues here.
    pub(crate) fn next(&mut self) -> Result<(Vec<Sample>, Position)> {
        if let Ok(batch) = self.batches.recv() {
            return batch;
        }

        if let Some(thread) = self.thread.take()
            && let Err(panic) = thread.join()
        {
            std::panic::resume_unwind(panic);
        }
        Err(Error::Input(
            "the run asked for data after its last step".into(),
        ))
    }
}
