//! `ashloom data show`: the samples of a run as the model will see them, and what they add up to.

use std::fmt::Write;

use ashloom_core::Sample;

use super::data_source::DataSource;
use super::meter::Watch;
use super::mixture::Position;
use super::sets::Data;
use crate::reading::Reading;
use crate::text::escape_controls;
use crate::tokenizer::text_stream::TextStream;
use crate::{ModelSource, Result, RunConfig, Tokenizer};

/// A larger source is counted on this many tokens' worth of its samples, so that any corpus is shown at once.
const MAX_COUNTED_TOKENS: u64 = 1 << 24;
const OPEN: char = '⟦';
const CLOSE: char = '⟧';

/// Describes the data of a run with `config`: how it is read, each source's counts, and the first `samples` samples in
/// the order of training.
pub fn preview(source: &ModelSource, config: &RunConfig, samples: usize) -> Result<String> {
    let source = source.configured(config)?;
    config.check_shape(source.model())?;
    config.check_training()?;
    let data = Data::open(config, &source, None, Reading::Current, &Watch::shown(true))?;

    let mut text = escape_controls(&data.notes.join("\n")) + "\n\n";
    text += &table(&data)?;

    let tokenizer = source.tokenizer();
    let mut position = Position::default();
    let samples = samples.min(data.train.epoch_len() as usize);
    for number in 1..=samples {
        let sample = data
            .train
            .draw(config.run.seed, &mut position, 1, 0..1)?
            .swap_remove(0);
        let Counts {
            targets, padding, ..
        } = Counts::of(&sample);
        let _ = writeln!(
            text,
            "\nsample {number}: {targets} targets, marked {OPEN}so{CLOSE}, and {padding} of padding"
        );
        text += &render(&sample, tokenizer.as_ref())?;
    }
    Ok(text)
}

/// Positions of one or more samples.
#[derive(Clone, Copy, Default)]
struct Counts {
    /// Those up to a sample's last target.
    tokens: u64,
    targets: u64,
    /// Those after a sample's last target.
    padding: u64,
}

impl Counts {
    fn of(sample: &Sample) -> Self {
        let tokens = sample.len_without_padding();
        Self {
            tokens: tokens as u64,
            targets: sample.targets.iter().flatten().count() as u64,
            padding: (sample.inputs.len() - tokens) as u64,
        }
    }

    /// The counts of all of `data`, and whether they are estimated from evenly spread samples.
    fn of_source(data: &dyn DataSource) -> Result<(Self, bool)> {
        let sample_len = data.sample(0)?.inputs.len() as u64;
        let counted = data.count().min(MAX_COUNTED_TOKENS.div_ceil(sample_len));
        let scale = |number: u64| {
            (u128::from(number) * u128::from(data.count()) / u128::from(counted)) as u64
        };

        let mut sum = Self::default();
        for number in 0..counted {
            let counts = Self::of(&data.sample(scale(number))?);
            sum.tokens += counts.tokens;
            sum.targets += counts.targets;
            sum.padding += counts.padding;
        }
        let total = Self {
            tokens: scale(sum.tokens),
            targets: scale(sum.targets),
            padding: scale(sum.padding),
        };
        Ok((total, counted < data.count()))
    }
}

/// A row for each source and each validation set.
fn table(data: &Data) -> Result<String> {
    let mut rows: Vec<(String, &dyn DataSource)> = Vec::new();
    for ((label, share), source) in data.train.shares().zip(data.train.sources()) {
        match share < 1.0 {
            true => rows.push((
                format!("{label}, {:.1}% of the draws", 100.0 * share),
                source,
            )),
            false => rows.push((label.to_owned(), source)),
        }
    }
    for set in &data.validation {
        match &set.name {
            Some(name) => rows.push((format!("validation on `{name}`"), &*set.data)),
            None => rows.push(("validation".to_owned(), &*set.data)),
        }
    }

    let mut text = format!(
        "{:>12} {:>14} {:>14} {:>14}\n",
        "samples", "tokens", "targets", "padding"
    );
    for (label, source) in rows {
        let (
            Counts {
                tokens,
                targets,
                padding,
            },
            is_estimate,
        ) = Counts::of_source(source)?;
        let samples = source.count();
        let label = escape_controls(&label);
        let remark = if is_estimate { " (estimated)" } else { "" };
        let _ = writeln!(
            text,
            "{samples:>12} {tokens:>14} {targets:>14} {padding:>14}  {label}{remark}"
        );
    }
    Ok(text)
}

/// A token of a sample, and whether the model is trained to write it.
type MarkedToken = (u32, bool);

/// The documents of a sample, without its padding.
fn documents(sample: &Sample) -> Vec<Vec<MarkedToken>> {
    let document_at = |position: usize| sample.documents.as_ref().map(|ids| ids[position]);

    let mut documents = Vec::new();
    let mut current = Vec::new();
    for position in 0..sample.len_without_padding() {
        let starts_document = position == 0 || document_at(position) != document_at(position - 1);
        if starts_document && position > 0 {
            documents.push(std::mem::take(&mut current));
        }
        // Within a document, an input is already listed if it was the target before.
        if starts_document || sample.targets[position - 1] != Some(sample.inputs[position]) {
            current.push((sample.inputs[position], false));
        }
        current.extend(sample.targets[position].map(|target| (target, true)));
    }
    documents.push(current);
    documents
}

/// The text of a sample, with brackets around its targets. Without a tokenizer it is the ids.
fn render(sample: &Sample, tokenizer: Option<&Tokenizer>) -> Result<String> {
    let mut rendered = Vec::new();
    for document in documents(sample) {
        let mut stream = tokenizer.map(|tokenizer| TextStream::after(tokenizer, &[]));
        let mut text = String::new();
        for run in document.chunk_by(|a, b| a.1 == b.1) {
            let mut pieces = String::new();
            for &(token, _) in run {
                match &mut stream {
                    Some(stream) => pieces += &stream.push(token)?,
                    None => pieces += &format!(" {token}"),
                }
            }

            // The data's own brackets must not pass for marks.
            let mut shown = escape_controls(&pieces);
            for mark in [OPEN, CLOSE] {
                shown = shown.replace(mark, &mark.escape_default().to_string());
            }
            let (_, is_target) = run[0];
            match is_target {
                true => text += &format!("{OPEN}{shown}{CLOSE}"),
                false => text += &shown,
            }
        }
        rendered.push(text + "\n");
    }
    Ok(rendered.join("-- next document --\n"))
}
