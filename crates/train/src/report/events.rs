//! What happened to a run besides its steps: resumes, accepted changes and skipped updates.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use ashloom_store::Series;
use serde::Serialize;

use crate::outputs::run_folder::{LOG_PREFIX, LOGS};
use crate::run::{ACCEPTED_CHANGE, RESUMING_FROM};
use crate::text::shortened;
use crate::{Error, Result};

/// The most events of a run that are shown.
pub(super) const MAX_EVENTS: usize = 100;
const MAX_EVENT_CHARACTERS: usize = 200;

#[derive(Serialize)]
pub(super) struct Event {
    pub step: u64,
    pub kind: Kind,
    pub text: String,
}

/// From the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Change,
    Trouble,
    Resume,
}

impl Event {
    pub(super) fn new(step: u64, kind: Kind, text: &str) -> Self {
        Self {
            step,
            kind,
            text: shortened(text, MAX_EVENT_CHARACTERS),
        }
    }
}

/// The resumes and changes in the log of the run's first rank, if it has one.
pub(super) fn from_log(folder: &Path) -> Result<Vec<Event>> {
    let path = folder.join(LOGS).join(format!("{LOG_PREFIX}0"));
    if !path.is_file() {
        return Ok(Vec::new());
    }
    let log = File::open(&path).map_err(Error::unreadable(&path))?;

    let mut events = Vec::new();
    let mut resumed_at = 0;
    for line in BufReader::new(log).split(b'\n') {
        let line = line.map_err(Error::unreadable(&path))?;
        let line = String::from_utf8_lossy(&line);
        let (_time, message) = line.split_once(' ').unwrap_or_default();

        if let Some(checkpoint) = message.strip_prefix(RESUMING_FROM)
            && let Some(step) = Series::step_of(Path::new(checkpoint))
        {
            resumed_at = step;
            events.push(Event::new(
                step,
                Kind::Resume,
                &format!("resumed from {checkpoint}"),
            ));
        } else if let Some(change) = message.strip_prefix(ACCEPTED_CHANGE) {
            events.push(Event::new(resumed_at, Kind::Change, change));
        }
    }
    Ok(events)
}

/// The most telling `events`, by step.
pub(super) fn in_order(mut events: Vec<Event>) -> Vec<Event> {
    events.sort_by_key(|event| event.kind);
    events.truncate(MAX_EVENTS);
    events.sort_by_key(|event| event.step);
    events
}
