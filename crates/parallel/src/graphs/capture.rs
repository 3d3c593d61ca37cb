//! Burn's graph capture, made safe and kept from falling back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use burn::tensor::Device;

use super::work::{ChunkWork, Results};
use crate::error::{Error, Result};
use crate::lock::lock;

type Closure = Box<dyn FnMut() -> Results + Send>;

pub(super) struct Graph {
    /// The lock only makes an engine `Sync`.
    graph: Mutex<burn::tensor::Graph<Results, Closure>>,
    /// Each thread has a stream of its own, and a replay is ordered only against work on the stream
    /// of its capture.
    thread: ThreadId,
}

impl Graph {
    pub(super) fn capture(device: &Device, work: ChunkWork) -> Result<Self> {
        // Burn's closure cannot fail, so its first error is put aside until the capture has ended.
        let failure = Arc::new(Mutex::new(None));
        let noted_failure = failure.clone();
        let closure: Closure = Box::new(move || match run_catching_panics(&work) {
            Ok(results) => results,
            Err(error) => {
                lock(&noted_failure).get_or_insert(error);
                Results::default()
            }
        });

        let graph = burn::tensor::capture(device, closure);
        if let Some(error) = lock(&failure).take() {
            return Err(error);
        }
        if !graph.is_hardware() {
            return Err(uncapturable("the device refused"));
        }
        Ok(Self {
            graph: Mutex::new(graph),
            thread: thread::current().id(),
        })
    }

    /// The results are the graph's own buffers, which the next replay overwrites.
    pub(super) fn replay(&mut self) -> Result<Results> {
        if thread::current().id() != self.thread {
            return Err(Error::Misuse(
                "an engine with graphs must stay on the thread that first trained it".into(),
            ));
        }
        let mut graph = lock(&self.graph);
        // SAFETY: the closure owns every tensor that it reads, and the graph those that it writes.
        // None of them leaves this module but as a copy, and this is the thread, and so the stream,
        // of the capture and of every refill.
        #[expect(unsafe_code)]
        Ok(unsafe { graph.replay() }.clone())
    }
}

/// Burn panics when captured code reads a tensor.
fn run_catching_panics(work: &ChunkWork) -> Result<Results> {
    match catch_unwind(AssertUnwindSafe(|| work.run())) {
        Ok(result) => result,
        Err(panic) => Err(uncapturable(&Error::of_panic(&*panic).to_string())),
    }
}

fn uncapturable(cause: &str) -> Error {
    Error::Layout(format!(
        "graphs cannot capture this model ({cause}). Its code must not read tensors, nor on wgpu make them from data, \
         as `from_data` and `arange` do; use the context's tensors, or leave out --graphs"
    ))
}
