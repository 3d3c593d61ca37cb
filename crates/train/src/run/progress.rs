//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

/// Besides a line for every twentieth of the work, there is one at least this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// A line on standard error. Its being closed is no reason to stop.
pub(crate) fn say(text: &str) {
    let _ = writeln!(stderr(), "{text}");
}

pub(crate) struct Progress {
    /// `None` when there is no terminal, or nothing is to be shown.
    bar: Option<ProgressBar>,
    is_shown: bool,
    unit: &'static str,
    first: u64,
    done: u64,
    total: u64,
    started: Instant,
    last_line: Instant,
    least_pause: Duration,
}

impl Progress {
    /// Progress from `done` to `total` of some `unit`.
    pub(crate) fn new(unit: &'static str, done: u64, total: u64, is_shown: bool) -> Self {
        let bar = (is_shown && stderr().is_terminal())
            .then(ProgressBar::no_length)
            .filter(|bar| !bar.is_hidden());
        if let (Some(bar), Ok(style)) = (
            &bar,
            ProgressStyle::with_template("{wide_bar} {prefix} {pos}/{len}  {msg}"),
        ) {
            bar.set_style(style);
            bar.set_prefix(unit);
            bar.set_length(total);
        }
        Self {
            bar,
            is_shown,
            unit,
            first: done,
            done,
            total,
            started: Instant::now(),
            last_line: Instant::now(),
            least_pause: Duration::ZERO,
        }
    }

    /// For work whose lines tell nothing but how far it is: they are left out where a bar shows that, and otherwise
    /// come at most every few seconds.
    pub(crate) fn sparse(mut self) -> Self {
        self.least_pause = if self.bar.is_some() {
            Duration::MAX
        } else {
            Duration::from_secs(3)
        };
        self
    }

    /// A line that stays.
    pub(crate) fn say(&self, text: &str) {
        match &self.bar {
            Some(bar) => bar.println(text),
            None if self.is_shown => say(text),
            None => {}
        }
    }

    /// Shows that `done` units are finished. Returns the line for a log if one is due, as it is when `is_notable`.
    pub(crate) fn advance(&mut self, done: u64, status: &str, is_notable: bool) -> Option<String> {
        let left = self.started.elapsed().as_secs_f64() * (self.total - done) as f64
            / (done - self.first) as f64;
        let left = HumanDuration(Duration::try_from_secs_f64(left).unwrap_or_default());
        if let Some(bar) = &self.bar {
            bar.set_message(format!("{status}  {left:#} left"));
            bar.set_position(done);
        }
        let (before, twentieth) = (
            std::mem::replace(&mut self.done, done),
            self.total.div_ceil(20),
        );
        let is_regular =
            before == self.first || done == self.total || done / twentieth > before / twentieth;
        let is_overdue = self.last_line.elapsed() > LONGEST_SILENCE;
        if !(is_notable || is_regular || is_overdue) || self.last_line.elapsed() < self.least_pause
        {
            return None;
        }
        self.last_line = Instant::now();
        let line = format!(
            "{} {done}/{}  {status}  {left:#} left",
            self.unit, self.total
        );
        if self.bar.is_none() || is_notable || is_regular {
            self.say(&line);
        }
        Some(line)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

/// Progress through some bytes, shown in MiB.
pub(crate) struct ByteProgress {
    progress: Progress,
    verb: String,
    total: u64,
    done: u64,
}

impl ByteProgress {
    const MIB: u64 = 1 << 20;

    pub(crate) fn new(verb: &str, total: u64) -> Self {
        Self {
            progress: Progress::new("MiB", 0, total.div_ceil(Self::MIB), total > Self::MIB)
                .sparse(),
            verb: verb.into(),
            total,
            done: 0,
        }
    }

    pub(crate) fn add(&mut self, bytes: usize) {
        self.set(self.done + bytes as u64);
    }

    pub(crate) fn set(&mut self, done: u64) {
        let shown = |done: u64| {
            if done >= self.total {
                self.total.div_ceil(Self::MIB)
            } else {
                done / Self::MIB
            }
        };
        if shown(done) > shown(self.done) {
            self.progress.advance(shown(done), &self.verb, false);
        }
        self.done = done;
    }
}
