//! Results go to standard output, and everything else to standard error.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;

use ashloom_train::escape_controls;
use serde::Serialize;

use crate::parallel::Job;
use crate::train::{Error, Result};

/// Whether standard output is still being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Listening,
    /// It has closed the pipe, as `head` does, which is no failure.
    Gone,
}

/// A line on standard error.
pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// `value` as one line of JSON.
pub(super) fn json_line(value: &impl Serialize) -> String {
    format!("{}\n", serde_json::json!(value))
}

pub(super) fn print(text: &str) -> Result<()> {
    print_piece(text)?;
    Ok(())
}

/// [`print`], on the first of a job's processes alone.
pub(super) fn print_once(text: &str) -> Result<()> {
    if Job::current()?.index() == 0 {
        print(text)?;
    }
    Ok(())
}

/// Prints a model's text as it comes, until nothing reads it or writing fails.
#[derive(Default)]
pub(super) struct Printer {
    pub has_stopped: bool,
    failure: Option<Error>,
}

impl Printer {
    /// On a terminal, control characters are shown as escapes.
    pub(super) fn print(&mut self, piece: &str) -> ControlFlow<()> {
        if !self.has_stopped {
            let printed = match io::stdout().is_terminal() {
                true => print_piece(&escape_controls(piece)),
                false => print_piece(piece),
            };
            self.has_stopped = !matches!(printed, Ok(Reader::Listening));
            self.failure = printed.err();
        }
        match self.has_stopped {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    pub(super) fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

fn print_piece(text: &str) -> Result<Reader> {
    let mut output = io::stdout().lock();
    match output
        .write_all(text.as_bytes())
        .and_then(|()| output.flush())
    {
        Ok(()) => Ok(Reader::Listening),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Reader::Gone),
        Err(error) => {
            Err(crate::store::Error::io("write to", "standard output".as_ref())(error).into())
        }
    }
}
