//! Reads a record as an example for fine-tuning.

use minijinja::Value;

use super::conversation::{conversation, flag_of, items_of, message, messages_in, structured};
use super::detect::{MASK_FIELDS, shape_of};
use crate::Result;
use crate::config::RecordShape;
use crate::data::read_options::ReadOptions;
use crate::data::records::Record;
use crate::reading::Reading;
use crate::tokenizer::chat::Conversation;

/// The label of a token that is not trained, as in PyTorch.
const IGNORE_INDEX: i64 = -100;
const REMEDY: &str =
    "give every example `messages`, or `prompt` and `completion`, or name a text with --field";

/// An example as token ids.
pub(in crate::data) struct Example {
    pub tokens: Vec<u32>,
    /// The loss mask: for each token, whether the model is trained to predict it.
    pub is_answer: Vec<bool>,
}

/// An example as its record has it.
pub(in crate::data) enum RawExample {
    Completion {
        prompt: String,
        completion: String,
    },
    Conversation(Conversation),
    /// Pieces of text, each with whether it is trained.
    Segments(Vec<(String, bool)>),
    Tokenized(Example),
}

impl RawExample {
    /// `has_template` says whether the tokenizer can render conversations.
    pub(in crate::data) fn of(
        record: &Record,
        options: &ReadOptions,
        has_template: bool,
        vocab_size: usize,
    ) -> Result<Self> {
        let reading = options.reading;
        if options.shape.is_none() && reading == Reading::Current {
            check_is_wanted_answer(record)?;
        }
        match options.shape.or_else(|| shape_of(record, reading)) {
            Some(RecordShape::Messages) => {
                let messages = messages_in(record, record.require("messages", REMEDY)?, reading)?;
                Ok(Self::Conversation(conversation(record, messages, reading)?))
            }
            Some(RecordShape::Sharegpt) => sharegpt(record),
            Some(RecordShape::Alpaca) => alpaca(record, has_template),
            Some(RecordShape::Segments) => segments(record),
            Some(RecordShape::Tokens) => Ok(Self::Tokenized(read_ids(record, vocab_size)?)),
            None | Some(RecordShape::Text | RecordShape::Completion | RecordShape::Preference) => {
                completion(record, reading)
            }
        }
    }
}

/// Refuses preference data, whose bad answers would be learned like its good ones.
fn check_is_wanted_answer(record: &Record) -> Result<()> {
    let has = |name| record.get(name).is_some();
    if has("chosen") && has("rejected") && !has("messages") && !has("completion") {
        return Err(record.error(
            "is a pair of `chosen` and `rejected` answers, and the first record is not; give pairs a run of \
             their own, or rename `chosen` to `completion` to train on it alone",
        ));
    }
    for key in ["label", "kto_tag"] {
        let is_marked_bad = record
            .get(key)
            .is_some_and(|flag| flag.to_string().eq_ignore_ascii_case("false"));
        if is_marked_bad {
            return Err(record.error(format!(
                "has false as `{key}`, which marks a bad answer in preference data; leave such \
                 records out, or state --shape to train on all"
            )));
        }
    }
    Ok(())
}

/// `preferred`, unless the record has only `other`.
fn either<'a>(record: &Record, preferred: &'a str, other: &'a str) -> &'a str {
    if record.get(preferred).is_none() && record.has_key(other) {
        other
    } else {
        preferred
    }
}

fn completion(record: &Record, reading: Reading) -> Result<RawExample> {
    let prompt = record.require("prompt", REMEDY)?;
    let completion = record.require(either(record, "completion", "response"), REMEDY)?;

    // A table holds lists of messages as JSON text.
    let holds_messages = |value: &Value| {
        let first = structured(value.clone())
            .get_item_by_index(0)
            .unwrap_or_default();
        first
            .get_attr("role")
            .is_ok_and(|role| role.as_str().is_some())
    };
    let are_messages =
        reading == Reading::Current && holds_messages(&prompt) && holds_messages(&completion);
    if !are_messages
        && let (Some(prompt), Some(completion)) = (prompt.as_str(), completion.as_str())
    {
        return Ok(RawExample::Completion {
            prompt: prompt.to_owned(),
            completion: completion.to_owned(),
        });
    }

    // The assistant's messages in the prompt are no answers.
    let mut messages = messages_in(record, prompt, reading)?;
    for message in &mut messages {
        message.is_answer = false;
    }
    messages.extend(messages_in(record, completion, reading)?);
    Ok(RawExample::Conversation(conversation(
        record, messages, reading,
    )?))
}

/// The text of a field that may be absent, null or empty.
fn optional_text(record: &Record, name: &str) -> Result<Option<String>> {
    if record.get(name).is_none() {
        return Ok(None);
    }
    Ok(Some(record.text(name)?).filter(|text| !text.is_empty()))
}

fn required_text(record: &Record, name: &str) -> Result<String> {
    record.require(name, REMEDY)?;
    record.text(name)
}

fn sharegpt(record: &Record) -> Result<RawExample> {
    let list = record.require(either(record, "conversations", "conversation"), REMEDY)?;
    let mut messages = messages_in(record, list, Reading::Current)?;
    let has_system = messages[0]
        .fields
        .get_attr("role")
        .is_ok_and(|role| role == "system".into());
    if !has_system && let Some(system) = optional_text(record, "system")? {
        messages.insert(0, message("system", &system));
    }
    Ok(RawExample::Conversation(conversation(
        record,
        messages,
        Reading::Current,
    )?))
}

/// As LLaMA-Factory reads it: the user says the instruction and the input, on two lines. Without a
/// chat template, the turns get Alpaca's two headings.
fn alpaca(record: &Record, has_template: bool) -> Result<RawExample> {
    let mut request = required_text(record, "instruction")?;
    if let Some(input) = optional_text(record, "input")? {
        let separator = if request.is_empty() { "" } else { "\n" };
        request = format!("{request}{separator}{input}");
    }
    let output = required_text(record, either(record, "output", "response"))?;
    let system = optional_text(record, "system")?;
    let history = history_of(record)?;

    if !has_template {
        let heading = |request: &str| format!("### Instruction:\n{request}\n\n### Response:\n");
        let mut prompt = system.map(|system| system + "\n\n").unwrap_or_default();
        for [earlier_request, answer] in &history {
            prompt += &format!("{}{answer}\n\n", heading(earlier_request));
        }
        prompt += &heading(&request);
        return Ok(RawExample::Completion {
            prompt,
            completion: output,
        });
    }

    let mut messages = Vec::from_iter(system.map(|system| message("system", &system)));
    for [request, answer] in history.into_iter().chain([[request, output]]) {
        messages.push(message("user", &request));
        messages.push(message("assistant", &answer));
    }
    Ok(RawExample::Conversation(conversation(
        record,
        messages,
        Reading::Current,
    )?))
}

/// The earlier requests of an Alpaca record, each with its answer.
fn history_of(record: &Record) -> Result<Vec<[String; 2]>> {
    let Some(stored) = record.get("history").filter(Value::is_true) else {
        return Ok(Vec::new());
    };
    let turn = |pair: &Value| match &items_of(pair)?[..] {
        [request, answer] => Some([request.as_str()?.to_owned(), answer.as_str()?.to_owned()]),
        _ => None,
    };
    let turns = items_of(&structured(stored)).and_then(|pairs| pairs.iter().map(turn).collect());
    turns.ok_or_else(|| {
        record
            .error(r#"has no proper `history`; write a list such as [["request", "answer"], ...]"#)
    })
}

fn segments(record: &Record) -> Result<RawExample> {
    let list = structured(record.require("segments", REMEDY)?);
    let segment = |item: &Value| {
        let text = item.get_attr("text").ok()?.as_str()?.to_owned();
        Some((text, flag_of(&item.get_attr("label").ok()?)?))
    };
    match items_of(&list).and_then(|items| items.iter().map(segment).collect()) {
        Some(segments) => Ok(RawExample::Segments(segments)),
        None => Err(record.error(r#"has no proper `segments`; write a list such as [{"label": true, "text": "..."}, ...]"#)),
    }
}

/// The list of whole numbers in a field, if the record has that field. Booleans count as 0 and 1.
fn integers(record: &Record, name: &str) -> Result<Option<Vec<i64>>> {
    let Some(stored) = record.get(name) else {
        return Ok(None);
    };
    let numbers = items_of(&structured(stored)).and_then(|items| {
        items
            .into_iter()
            .map(|item| i64::try_from(item).ok())
            .collect()
    });
    match numbers {
        Some(numbers) => Ok(Some(numbers)),
        None => Err(record.error(format!(
            "has no list of whole numbers as `{name}`; make it one, or remove the field"
        ))),
    }
}

/// The `input_ids` of a record that says nothing of targets.
pub(in crate::data) fn token_ids(record: &Record, vocab_size: usize) -> Result<Vec<u32>> {
    let example = read_ids(record, vocab_size)?;
    if example.is_answer.contains(&false) {
        return Err(record.error(
            "masks some tokens, and the first record does not; give every record the same fields",
        ));
    }
    Ok(example.tokens)
}

/// `input_ids` without their padding. A token is trained unless its label or any mask says otherwise.
fn read_ids(record: &Record, vocab_size: usize) -> Result<Example> {
    record.require("input_ids", "give every record the same fields")?;
    let ids = integers(record, "input_ids")?.unwrap_or_default();
    let per_token = |name| match integers(record, name)? {
        Some(values) if values.len() != ids.len() => Err(record.error(format!(
            "has {} `{name}` for {} `input_ids`; give one for each",
            values.len(),
            ids.len()
        ))),
        values => Ok(values),
    };
    let attention_mask = per_token("attention_mask")?;
    let labels = per_token("labels")?;
    let mut masks = Vec::new();
    for name in MASK_FIELDS {
        masks.extend(per_token(name)?);
    }

    let mut example = Example {
        tokens: Vec::new(),
        is_answer: Vec::new(),
    };
    for (index, &id) in ids.iter().enumerate() {
        if attention_mask.as_ref().is_some_and(|mask| mask[index] == 0) {
            continue;
        }
        if !(0..vocab_size as i64).contains(&id) {
            return Err(record.error(format!(
                "holds token id {id}, outside the vocabulary of {vocab_size}; use data made with this model's tokenizer"
            )));
        }
        let label = labels.as_ref().map_or(id, |labels| labels[index]);
        if label != id && label != IGNORE_INDEX {
            return Err(record.error(format!(
                "has the label {label} for the id {id} at position {index}; write each label as its \
                 id or {IGNORE_INDEX}, not shifted"
            )));
        }
        example.tokens.push(id as u32);
        example
            .is_answer
            .push(label == id && masks.iter().all(|mask| mask[index] != 0));
    }
    Ok(example)
}
