//! A timeline in Chrome's trace format.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use serde_json::{Value, json};

use crate::{Communication, Edge, HookError, MicroStep, MicroStepHook};

/// A hook that streams each rank's compute, communication and waiting to a file for Perfetto or `chrome://tracing`.
pub struct Trace {
    origin: Instant,
    output: Mutex<Output>,
}

struct Output {
    file: BufWriter<File>,
    named_ranks: BTreeSet<usize>,
}

impl Trace {
    /// Creates or replaces the file.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create(path)?);
        write!(
            file,
            "[\n{}",
            json!({"name": "process_name", "ph": "M", "pid": 0, "args": {"name": "ashloom"}})
        )?;
        Ok(Self {
            origin: Instant::now(),
            output: Mutex::new(Output {
                file,
                named_ranks: BTreeSet::new(),
            }),
        })
    }

    /// Closes the list of events; call it once. Viewers also open a file that lacks this, as a killed run's does.
    pub fn finish(&self) -> io::Result<()> {
        let file = &mut self
            .output
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .file;
        file.write_all(b"\n]\n").and_then(|()| file.flush())
    }

    fn micros(&self, instant: Instant) -> f64 {
        instant.duration_since(self.origin).as_nanos() as f64 / 1e3
    }

    fn record(&self, rank: usize, mut event: Value) -> Result<(), HookError> {
        (event["pid"], event["tid"]) = (0.into(), rank.into());
        let mut output = self.output.lock().unwrap_or_else(PoisonError::into_inner);
        if output.named_ranks.insert(rank) {
            let name = json!({"name": "thread_name", "ph": "M", "pid": 0, "tid": rank, "args": {"name": format!("rank {rank}")}});
            write!(output.file, ",\n{name}")?;
        }
        Ok(output.file.write_all(format!(",\n{event}").as_bytes())?)
    }
}

impl MicroStepHook for Trace {
    fn name(&self) -> &str {
        "trace"
    }

    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        let MicroStep {
            step,
            work,
            micro_batch,
            chunk,
            stage,
            training,
            ..
        } = *event;
        self.record(event.rank, json!({
            "name": format!("{work} {micro_batch}"),
            "cat": "compute",
            "ph": if event.edge == Edge::Begin { "B" } else { "E" },
            "ts": self.micros(Instant::now()),
            "args": {"step": step, "micro_batch": micro_batch, "chunk": chunk, "stage": stage, "training": training},
        }))
    }

    fn on_communication(&self, event: &Communication) -> Result<(), HookError> {
        let Communication {
            group,
            operation,
            values,
            start,
            ready,
            end,
            ..
        } = *event;
        let spans = [
            ("waiting", "wait for ", start, ready),
            ("communication", "", ready, end),
        ];
        spans.into_iter().filter(|(.., from, to)| from < to).try_for_each(|(category, prefix, from, to)| {
            let (from, to) = (self.micros(from), self.micros(to));
            self.record(
                event.rank,
                json!({
                    "name": format!("{prefix}{operation}"), "cat": category, "ph": "X", "ts": from, "dur": to - from,
                    "args": {"group": group, "values": values},
                }),
            )
        })
    }
}
