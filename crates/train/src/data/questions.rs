//! Multiple-choice records, tokenized as lm-evaluation-harness does it.
//!
//! A record has a `context`, a list of `choices` and the `label` of the right one. Each choice follows the context after
//! a space, and the model's score for it is the log-probability of the tokens that it adds.

use super::files::DataFile;
use super::listing::Listing;
use super::meter::Meter;
use super::opener::check_all_have_records;
use super::read_options::ReadOptions;
use super::records::{self, Record};
use super::sets::configured_sources;
use super::shapes::{KNOWN_FIELDS, is_known_shape};
use crate::reading::Reading;
use crate::{Error, ModelSource, Result, RunConfig, Tokenizer};

const FIELDS: [&str; 3] = ["context", "choices", "label"];
const REMEDY: &str = "a multiple-choice record needs `context`, `choices` and `label`";
/// The context is tokenized again with each choice, so this limits the product of the two.
const MAX_QUESTION_BYTES: usize = 64 << 20;

/// The questions of one source.
pub(crate) struct QuestionSet {
    pub name: Option<String>,
    pub questions: Vec<Question>,
}

#[derive(Hash)]
pub(crate) struct Question {
    pub choices: Vec<Continuation>,
    /// The index of the right choice.
    pub label: usize,
}

/// A context with one choice after it.
#[derive(Hash)]
pub(crate) struct Continuation {
    pub tokens: Vec<u32>,
    /// How many of the tokens are the context's: at least one, and not all.
    pub context_len: usize,
    /// The length of the choice's text in characters.
    pub characters: usize,
    /// Whether the start of the context was cut off.
    pub is_truncated: bool,
}

impl Continuation {
    pub(crate) fn targets(&self) -> &[u32] {
        &self.tokens[self.context_len..]
    }
}

/// Reads the data of `config` if it is multiple-choice questions, and returns `None` for any other data.
pub(crate) fn read_questions(
    config: &RunConfig,
    model: &ModelSource,
) -> Result<Option<Vec<QuestionSet>>> {
    let options = ReadOptions::new(&config.data, Reading::Current);
    let mut of_questions = Vec::new();
    let mut has_other_data = false;
    for source in configured_sources(config, &options) {
        let files = Listing::new(source.paths, &source.options)?.files;
        match starts_with_question(&files, &source.options)? {
            true => of_questions.push((source.name, files)),
            false => has_other_data = true,
        }
    }
    if of_questions.is_empty() {
        return Ok(None);
    }
    if has_other_data {
        return Err(Error::Input(
            "some of the data is multiple-choice questions and some is not; evaluate each kind on its own".into(),
        ));
    }

    let encoder = QuestionEncoder::new(config, model)?;
    let mut sets = Vec::new();
    for (name, files) in of_questions {
        check_all_have_records(&files, "multiple-choice questions")?;
        let meter = Meter::default();
        let records = records::open_all(&files, &FIELDS, Reading::Current, &meter);
        let questions = records.map(|record| encoder.encode(&record?));
        sets.push(QuestionSet {
            name: name.map(str::to_owned),
            questions: questions.collect::<Result<_>>()?,
        });
    }
    Ok(Some(sets))
}

/// A record that could be trained on, or whose meaning the user has stated, is no question.
fn starts_with_question(files: &[DataFile], options: &ReadOptions) -> Result<bool> {
    // Looking into a pipe would use up its first record.
    let readable = files
        .iter()
        .position(|file| file.format.has_records() && file.path.is_file());
    let Some(readable) = readable.filter(|_| options.field.is_none() && options.shape.is_none())
    else {
        return Ok(false);
    };
    let fields = [&KNOWN_FIELDS[..], &FIELDS].concat();
    let mut records = records::open(
        &files[readable],
        &fields,
        options.reading,
        &Meter::default(),
    )?;
    let first = records.next().transpose()?;
    Ok(first.is_some_and(|first| first.has_key("choices") && !is_known_shape(&first, options)))
}

struct QuestionEncoder {
    tokenizer: Tokenizer,
    /// What the tokenizer puts before a text and after it.
    frame: (Vec<u32>, Vec<u32>),
    /// What stands in for an empty context: the BOS token, or else the end token.
    start_token: Option<u32>,
    seq_len: usize,
}

impl QuestionEncoder {
    fn new(config: &RunConfig, model: &ModelSource) -> Result<Self> {
        let Some(tokenizer) = model.tokenizer() else {
            return Err(Error::Input(
                "the questions are text, and the model has no tokenizer of its own; add --tokenizer".into(),
            ));
        };
        tokenizer.check_fits(model.model())?;
        let end_of_text = tokenizer.end_of_text(config.data.end_of_text.as_deref())?;
        Ok(Self {
            frame: tokenizer.frame()?,
            start_token: tokenizer.named_token("bos_token")?.or(end_of_text),
            seq_len: config.run.seq_len.unwrap_or(model.context_len),
            tokenizer,
        })
    }

    fn encode(&self, record: &Record) -> Result<Question> {
        let context = record.require("context", REMEDY)?;
        let Some(context) = context.as_str() else {
            return Err(record.error(format!(
                "has a {} as `context`; make it a string",
                context.kind()
            )));
        };
        let texts = choices_of(record)?;
        let label = label_of(record, texts.len())?;
        if record.bytes.saturating_mul(texts.len()) > MAX_QUESTION_BYTES {
            return Err(record.error(format!(
                "is over the limit of {} MiB for its size times its {} choices; shorten it",
                MAX_QUESTION_BYTES >> 20,
                texts.len()
            )));
        }

        // White space at the context's end goes with the choice, as it does when the two are tokenized together.
        let context_tokens = self.encode_framed(context.trim_end())?;
        let mut choices = Vec::new();
        for text in &texts {
            let joined = format!("{context} {text}");
            let (before, targets) = if context.is_empty() || context_tokens.is_empty() {
                (
                    vec![self.start_token(record)?],
                    self.tokenizer.encode(&joined)?,
                )
            } else {
                let whole = self.encode_framed(&joined)?;
                let added = whole.get(context_tokens.len()..).unwrap_or_default();
                (context_tokens.clone(), added.to_vec())
            };
            choices.push(self.continuation(record, &before, &targets, text)?);
        }
        Ok(Question { choices, label })
    }

    fn continuation(
        &self,
        record: &Record,
        context: &[u32],
        targets: &[u32],
        text: &str,
    ) -> Result<Continuation> {
        if targets.is_empty() {
            return Err(record.error(format!(
                "has the choice {text:?}, which adds no token to its context; change it"
            )));
        }
        if targets.len() > self.seq_len {
            return Err(record.error(format!(
                "has a choice of {} tokens, and a sequence has {}; raise --seq-len, or shorten the choice",
                targets.len(),
                self.seq_len
            )));
        }

        // The last token is only a target, so it takes no position.
        let context_len = context.len().min(self.seq_len + 1 - targets.len());
        Ok(Continuation {
            tokens: [&context[context.len() - context_len..], targets].concat(),
            context_len,
            characters: text.chars().count(),
            is_truncated: context_len < context.len(),
        })
    }

    /// With the tokenizer's special tokens, unless the text brings its own BOS token.
    fn encode_framed(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(text)?;
        if tokens
            .first()
            .is_some_and(|&first| Some(first) == self.start_token)
        {
            return Ok(tokens);
        }
        let (before, after) = &self.frame;
        Ok([before.as_slice(), &tokens, after].concat())
    }

    fn start_token(&self, record: &Record) -> Result<u32> {
        self.start_token.ok_or_else(|| {
            record.error("has an empty `context`, and the tokenizer has no token to start a text with; name one with --end-of-text")
        })
    }
}

fn choices_of(record: &Record) -> Result<Vec<String>> {
    let choices = record.require("choices", REMEDY)?;
    let is_list = choices.kind() == minijinja::value::ValueKind::Seq;
    let items = choices.try_iter().into_iter().flatten();
    let texts: Option<Vec<String>> = items.map(|item| item.as_str().map(str::to_owned)).collect();
    match texts {
        Some(texts) if is_list && !texts.is_empty() => Ok(texts),
        _ => {
            Err(record
                .error("has `choices` that are not a list of one or more strings; make them one"))
        }
    }
}

/// HellaSwag and others write the index as a string, and pandas may write it as a float.
fn label_of(record: &Record, choices: usize) -> Result<usize> {
    let label = record.require("label", REMEDY)?;
    let text = label.to_string();
    match text.strip_suffix(".0").unwrap_or(&text).parse() {
        Ok(index) if index < choices => Ok(index),
        _ => Err(record.error(format!(
            "has {label:?} as `label`; give the index of the right choice, from 0 to {}",
            choices - 1
        ))),
    }
}
