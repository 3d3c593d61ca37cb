//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use ashloom_parallel::FastPath;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

/// Besides a line for every twentieth of the work, there is one at least this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// A line on standard error. Its being closed is no reason to stop.
pub(crate) fn say(text: &str) {
    let _ = writeln!(stderr(), "{text}");
}

/// The names of the fast GPU paths in use, for a line of output.
pub(crate) fn describe_fast_paths(paths: &[FastPath]) -> String {
    if paths.is_empty() {
        return "none".into();
    }
    let names: Vec<_> = paths.iter().map(|path| path.name()).collect();
    names.join(" ")
}

/// A bar for the terminal, if there is one that can show it.
fn bar(unit: &'static str, total: u64) -> Option<ProgressBar> {
    let bar = ProgressBar::new(total).with_prefix(unit);
    if !stderr().is_terminal() || bar.is_hidden() {
        return None;
    }
    let style = ProgressStyle::with_template("{wide_bar} {prefix} {pos}/{len}  {msg}").ok()?;
    Some(bar.with_style(style))
}

pub(crate) struct Progress {
    /// `None` when there is no terminal, or nothing is to be shown.
    bar: Option<ProgressBar>,
    is_shown: bool,
    unit: &'static str,
    first: u64,
    done: u64,
    total: u64,
    /// Where the work will stop, which may be before `total`.
    last: u64,
    started: Instant,
    last_line: Instant,
    least_pause: Duration,
}

impl Progress {
    /// Progress from `done` to `total` of some `unit`.
    pub(crate) fn new(unit: &'static str, done: u64, total: u64, is_shown: bool) -> Self {
        Self {
            bar: if is_shown { bar(unit, total) } else { None },
            is_shown,
            unit,
            first: done,
            done,
            total,
            last: total,
            started: Instant::now(),
            last_line: Instant::now(),
            least_pause: Duration::ZERO,
        }
    }

    /// For work that stops early, at `last`. The time left is then the time until that.
    pub(crate) fn stopping_at(mut self, last: u64) -> Self {
        self.last = last;
        self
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
        let left = HumanDuration(self.time_left(done));
        if let Some(bar) = &self.bar {
            bar.set_message(format!("{status}  {left:#} left"));
            bar.set_position(done);
        }

        let twentieth = self.last.div_ceil(20);
        let is_first = self.done == self.first;
        let is_regular = is_first || done == self.last || done / twentieth > self.done / twentieth;
        self.done = done;

        let silence = self.last_line.elapsed();
        let is_due = is_notable || is_regular || silence > LONGEST_SILENCE;
        if !is_due || silence < self.least_pause {
            return None;
        }
        self.last_line = Instant::now();

        let line = format!(
            "{} {done}/{}  {status}  {left:#} left",
            self.unit, self.total
        );
        // A bar shows by itself that the work goes on.
        if self.bar.is_none() || is_notable || is_regular {
            self.say(&line);
        }
        Some(line)
    }

    /// At the mean speed so far.
    fn time_left(&self, done: u64) -> Duration {
        let seconds_each = self.started.elapsed().as_secs_f64() / (done - self.first) as f64;
        Duration::try_from_secs_f64(seconds_each * (self.last - done) as f64).unwrap_or_default()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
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
