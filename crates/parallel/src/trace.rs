//! A timeline in Chrome's trace format.
//!
//! The file is one JSON list of events, written as they happen. Each rank has a row, on which phases
//! enclose the compute and communication that they are made of. A background save has a second row.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use serde_json::{Value, json};

use crate::error::HookError;
use crate::hooks::{Communication, Edge, MicroStep, MicroStepHook, Phase};
use crate::layout::MOST_RANKS;
use crate::lock::lock;

/// A hook that streams each rank's phases, compute, communication and waiting to a file for Perfetto
/// or `chrome://tracing`.
pub struct Trace {
    origin: Instant,
    output: Mutex<Output>,
}

struct Output {
    file: BufWriter<File>,
    named_rows: BTreeSet<Row>,
    is_finished: bool,
}

/// A line of the timeline, which the format calls a thread.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Rank(usize),
    SavesOfRank(usize),
}

impl Row {
    fn thread_id(self) -> usize {
        match self {
            Self::Rank(rank) => rank,
            Self::SavesOfRank(rank) => MOST_RANKS + rank,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Rank(rank) => format!("rank {rank}"),
            Self::SavesOfRank(rank) => format!("saves of rank {rank}"),
        }
    }
}

impl Trace {
    /// Creates or replaces the file.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create(path)?);
        let process =
            json!({"name": "process_name", "ph": "M", "pid": 0, "args": {"name": "ashloom"}});
        write!(file, "[\n{process}")?;

        let output = Output {
            file,
            named_rows: BTreeSet::new(),
            is_finished: false,
        };
        Ok(Self {
            origin: Instant::now(),
            output: Mutex::new(output),
        })
    }

    /// Closes the list of events. Viewers also open a file that lacks this, as a killed run's does.
    pub fn finish(&self) -> io::Result<()> {
        let mut output = lock(&self.output);
        if !output.is_finished {
            output.is_finished = true;
            output.file.write_all(b"\n]\n")?;
        }
        output.file.flush()
    }

    fn micros(&self, instant: Instant) -> f64 {
        instant.duration_since(self.origin).as_nanos() as f64 / 1e3
    }

    /// An event that has a duration.
    fn span(&self, name: &str, category: &str, start: Instant, end: Instant) -> Value {
        let start = self.micros(start);
        let duration = self.micros(end) - start;
        json!({"name": name, "cat": category, "ph": "X", "ts": start, "dur": duration})
    }

    fn record(&self, row: Row, mut event: Value) -> Result<(), HookError> {
        event["pid"] = 0.into();
        event["tid"] = row.thread_id().into();

        let mut output = lock(&self.output);
        // A background save may end after the list was closed.
        if output.is_finished {
            return Ok(());
        }
        if output.named_rows.insert(row) {
            let naming = json!({
                "name": "thread_name",
                "ph": "M",
                "pid": 0,
                "tid": row.thread_id(),
                "args": {"name": row.name()},
            });
            write!(output.file, ",\n{naming}")?;
        }
        // One write for the whole event, so that a killed run's file ends between two events.
        output.file.write_all(format!(",\n{event}").as_bytes())?;
        Ok(())
    }
}

impl MicroStepHook for Trace {
    fn name(&self) -> &str {
        "trace"
    }

    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        let edge = json!({
            "name": format!("{} {}", event.work, event.micro_batch),
            "cat": "compute",
            "ph": if event.edge == Edge::Begin { "B" } else { "E" },
            "ts": self.micros(Instant::now()),
            "args": {
                "step": event.step,
                "micro_batch": event.micro_batch,
                "chunk": event.chunk,
                "stage": event.stage,
                "training": event.training,
            },
        });
        self.record(Row::Rank(event.rank), edge)
    }

    fn on_communication(&self, event: &Communication) -> Result<(), HookError> {
        let record = |mut span: Value| {
            span["args"] = json!({"group": event.group, "values": event.values});
            self.record(Row::Rank(event.rank), span)
        };
        if event.start < event.ready {
            let name = format!("wait for {}", event.operation);
            record(self.span(&name, "waiting", event.start, event.ready))?;
        }
        if event.ready < event.end {
            record(self.span(event.operation, "communication", event.ready, event.end))?;
        }
        Ok(())
    }

    fn on_phase(&self, event: &Phase) -> Result<(), HookError> {
        let row = if event.in_background {
            Row::SavesOfRank(event.rank)
        } else {
            Row::Rank(event.rank)
        };
        self.record(row, self.span(event.name, "phase", event.start, event.end))
    }
}
