//! Reads a run's `metrics.jsonl` in one pass and in bounded memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::events::{Event, Kind, MAX_EVENTS};
use super::series::{Drawn, Point, Series};
use crate::text::shortened;
use crate::{Error, Result};

/// The metrics that every run has, or may have.
const USUAL_METRICS: [&str; 5] = ["loss", "val_loss", "grad_norm", "lr", "tokens_per_second"];
/// Of the metrics of a model or a hook, the first this many are shown.
const MAX_OTHER_METRICS: usize = 12;
const MAX_LINE_BYTES: u64 = 64 << 20;
/// The most validations whose samples are shown.
const MAX_SAMPLED_STEPS: usize = 64;
const MAX_SAMPLES_PER_STEP: usize = 8;
const MAX_SAMPLE_CHARACTERS: usize = 1000;

#[derive(Default, Serialize)]
pub(super) struct History {
    /// The last step, and the tokens up to it.
    step: u64,
    tokens: u64,
    series: BTreeMap<String, Drawn>,
    samples: Vec<SampledStep>,
    /// The first steps that were skipped or had a loss that is not finite.
    #[serde(skip)]
    pub troubles: Vec<Event>,
}

#[derive(Serialize)]
struct SampledStep {
    step: u64,
    samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
struct Sample {
    prompt: String,
    completion: String,
}

/// The usual metrics have fields, since a map for each of a million lines would take seconds.
#[derive(Deserialize)]
struct Line {
    step: u64,
    #[serde(default)]
    tokens: u64,
    loss: Option<f64>,
    val_loss: Option<f64>,
    grad_norm: Option<f64>,
    lr: Option<f64>,
    tokens_per_second: Option<f64>,
    /// It is the speed again, in another unit.
    #[serde(rename = "model_flops_per_second")]
    _flops: Option<f64>,
    skipped: Option<String>,
    #[serde(default)]
    samples: Vec<Sample>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

struct Reader {
    history: History,
    usual: [Series; 5],
    others: BTreeMap<String, Series>,
    /// The validations with samples so far.
    sampled: usize,
    /// Of those, every this many are kept, and the latest.
    sample_stride: usize,
    latest_samples: Option<SampledStep>,
}

impl History {
    /// The result takes about `most_bytes` as JSON, at most. A run that has not begun its file has no steps.
    pub(super) fn read(path: &Path, most_bytes: usize) -> Result<Self> {
        if !path.is_file() {
            return Ok(Self::default());
        }
        let file = File::open(path).map_err(Error::unreadable(path))?;
        let mut file = BufReader::with_capacity(1 << 16, file);
        let mut reader = Reader::new();

        let mut bytes = Vec::new();
        let mut damaged_lines = 0;
        loop {
            bytes.clear();
            let read = file
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut bytes);
            if read.map_err(Error::unreadable(path))? == 0 {
                break;
            }
            match serde_json::from_slice(
                bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes),
            ) {
                Ok(line) => reader.add(line),
                // A line without its end is still being written.
                Err(_) if !bytes.ends_with(b"\n") || bytes.trim_ascii().is_empty() => {}
                Err(_) => damaged_lines += 1,
            }
        }

        if damaged_lines > 0 && reader.history.step == 0 {
            return Err(Error::Input(format!(
                "{} has no line of JSON with a `step`; name the folder of a run of Ashloom's",
                path.display()
            )));
        }
        let mut history = reader.finish(most_bytes);
        if damaged_lines > 0 {
            let text = format!("{damaged_lines} line(s) of the metrics could not be read");
            history
                .troubles
                .insert(0, Event::new(history.step, Kind::Trouble, &text));
        }
        Ok(history)
    }
}

impl Reader {
    fn new() -> Self {
        Self {
            history: History::default(),
            usual: USUAL_METRICS.map(|_| Series::new()),
            others: BTreeMap::new(),
            sampled: 0,
            sample_stride: 1,
            latest_samples: None,
        }
    }

    fn add(&mut self, line: Line) {
        let Line { step, tokens, .. } = line;
        // A chart needs its steps in order, as a run writes them.
        if step <= self.history.step {
            return;
        }
        self.history.step = step;
        self.history.tokens = tokens;
        let point = |value| Point {
            step,
            tokens,
            value,
        };

        let usual = [
            line.loss,
            line.val_loss,
            line.grad_norm,
            line.lr,
            line.tokens_per_second,
        ];
        for (series, value) in self.usual.iter_mut().zip(usual) {
            if let Some(value) = value {
                series.add(point(value));
            }
        }
        for (name, value) in line.others {
            let has_room = self.others.len() < MAX_OTHER_METRICS || self.others.contains_key(&name);
            if let Some(value) = value.as_f64().filter(|_| has_room) {
                self.others
                    .entry(name)
                    .or_insert_with(Series::new)
                    .add(point(value));
            }
        }

        let trouble = match (line.skipped, line.loss) {
            (Some(reason), _) => Some(format!("skipped the update: {reason}")),
            (None, None) => Some("the loss is not finite".to_owned()),
            (None, Some(_)) => None,
        };
        if let Some(text) = trouble.filter(|_| self.history.troubles.len() < MAX_EVENTS / 2) {
            self.history
                .troubles
                .push(Event::new(step, Kind::Trouble, &text));
        }
        if !line.samples.is_empty() {
            self.add_samples(step, line.samples);
        }
    }

    fn add_samples(&mut self, step: u64, mut samples: Vec<Sample>) {
        samples.truncate(MAX_SAMPLES_PER_STEP);
        for sample in &mut samples {
            sample.prompt = shortened(&sample.prompt, MAX_SAMPLE_CHARACTERS);
            sample.completion = shortened(&sample.completion, MAX_SAMPLE_CHARACTERS);
        }
        let Some(previous) = self.latest_samples.replace(SampledStep { step, samples }) else {
            return;
        };

        if self.sampled.is_multiple_of(self.sample_stride) {
            self.history.samples.push(previous);
        }
        self.sampled += 1;
        if self.history.samples.len() == MAX_SAMPLED_STEPS {
            keep_every_second(&mut self.history.samples);
            self.sample_stride *= 2;
        }
    }

    /// The samples get up to a third of `most_bytes`, and the curves the rest.
    fn finish(self, most_bytes: usize) -> History {
        let mut history = self.history;
        let bytes_of = |steps: &[SampledStep]| serde_json::json!(steps).to_string().len();
        let latest = Vec::from_iter(self.latest_samples);
        while !history.samples.is_empty()
            && bytes_of(&history.samples) + bytes_of(&latest) > most_bytes / 3
        {
            history.samples.pop();
            keep_every_second(&mut history.samples);
        }
        history.samples.extend(latest);

        let series_count = USUAL_METRICS.len() + self.others.len();
        let bytes_left = most_bytes.saturating_sub(bytes_of(&history.samples));
        let most_buckets = bytes_left / series_count / Series::BUCKET_BYTES;
        let usual = USUAL_METRICS.map(str::to_owned).into_iter().zip(self.usual);
        for (name, series) in usual.chain(self.others) {
            history.series.insert(name, series.drawn(most_buckets));
        }
        history
    }
}

fn keep_every_second(steps: &mut Vec<SampledStep>) {
    *steps = std::mem::take(steps).into_iter().step_by(2).collect();
}
