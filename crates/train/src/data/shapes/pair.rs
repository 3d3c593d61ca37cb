//! Reads a record as a prompt with a chosen and a rejected answer.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::conversation::{conversation, message, messages_in, structured};
use crate::Result;
use crate::data::records::Record;
use crate::reading::Reading;
use crate::tokenizer::chat::{Conversation, Message};

const REMEDY: &str = "give every record `prompt`, `chosen` and `rejected`";

pub(in crate::data) enum RawPair {
    Plain {
        prompt: String,
        chosen: String,
        rejected: String,
    },
    /// Each of the last two starts with the first.
    Conversations {
        prompt: Conversation,
        chosen: Conversation,
        rejected: Conversation,
    },
}

/// A field that is text, or messages.
enum Turns {
    Text(String),
    Messages(Vec<Message>),
}

/// The messages in `value` as a list, if it holds any. A table holds them as JSON text.
pub(super) fn as_messages(value: &Value) -> Option<Value> {
    let parsed = structured(value.clone());
    let list = if parsed.kind() == ValueKind::Map {
        Value::from(vec![parsed])
    } else {
        parsed
    };
    let first = list.get_item_by_index(0).unwrap_or_default();
    let has_speaker = |key| {
        first
            .get_attr(key)
            .is_ok_and(|speaker| speaker.as_str().is_some())
    };
    // Text that only looks like JSON stays text.
    (value.as_str().is_none() || has_speaker("role") || has_speaker("from")).then_some(list)
}

impl Turns {
    fn of(record: &Record, name: &str, value: Value) -> Result<Self> {
        if !matches!(
            value.kind(),
            ValueKind::String | ValueKind::Seq | ValueKind::Map
        ) {
            return Err(record.error(format!(
                "has a {} as `{name}`; make it a string or a list of messages",
                value.kind()
            )));
        }
        match as_messages(&value) {
            Some(list) => Ok(Self::Messages(messages_in(record, list, Reading::Current)?)),
            None => Ok(Self::Text(value.to_string())),
        }
    }

    /// Text becomes one message of `role`.
    fn into_messages(self, role: &str) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![message(role, &text)],
            Self::Messages(messages) => messages,
        }
    }
}

impl RawPair {
    pub(in crate::data) fn of(record: &Record) -> Result<Self> {
        let answer = |name| Turns::of(record, name, record.require(name, REMEDY)?);
        let chosen = answer("chosen")?;
        let rejected = answer("rejected")?;
        let stated = ["prompt", "conversations"]
            .into_iter()
            .find_map(|name| Some((name, record.get(name)?)));
        let prompt = stated
            .map(|(name, value)| Turns::of(record, name, value))
            .transpose()?;

        match (prompt, chosen, rejected) {
            (Some(Turns::Text(prompt)), Turns::Text(chosen), Turns::Text(rejected)) => {
                Ok(Self::Plain {
                    prompt,
                    chosen,
                    rejected,
                })
            }
            (None, Turns::Text(chosen), Turns::Text(rejected)) => {
                from_transcripts(record, &chosen, &rejected)
            }
            (prompt, chosen, rejected) => {
                let prompt = prompt
                    .map(|prompt| prompt.into_messages("user"))
                    .unwrap_or_default();
                from_messages(
                    record,
                    prompt,
                    chosen.into_messages("assistant"),
                    rejected.into_messages("assistant"),
                )
            }
        }
    }
}

fn no_prompt(record: &Record) -> crate::Error {
    record.error(format!(
        "has no `prompt`, and its two answers do not start alike; {REMEDY}"
    ))
}

/// Two whole texts, whose common start is the prompt.
fn from_transcripts(record: &Record, chosen: &str, rejected: &str) -> Result<RawPair> {
    let same = chosen
        .chars()
        .zip(rejected.chars())
        .take_while(|(a, b)| a == b);
    let shared = &chosen[..same.map(|(a, _)| a.len_utf8()).sum()];
    // A space belongs to the word after it.
    let prompt = shared.strip_suffix(' ').unwrap_or(shared);
    if prompt.is_empty() {
        return Err(no_prompt(record));
    }
    Ok(RawPair::Plain {
        prompt: prompt.to_owned(),
        chosen: chosen[prompt.len()..].to_owned(),
        rejected: rejected[prompt.len()..].to_owned(),
    })
}

fn from_messages(
    record: &Record,
    mut prompt: Vec<Message>,
    mut chosen: Vec<Message>,
    mut rejected: Vec<Message>,
) -> Result<RawPair> {
    // Answers that do not start with the assistant are whole conversations, and hold the prompt themselves.
    let role = chosen[0].fields.get_attr("role").unwrap_or_default();
    if prompt.is_empty() || role.as_str() != Some("assistant") {
        let shared = chosen
            .iter()
            .zip(&rejected)
            .take_while(|(a, b)| a.fields == b.fields)
            .count();
        let shared = shared.min(chosen.len() - 1).min(rejected.len() - 1);
        if shared == 0 {
            return Err(no_prompt(record));
        }
        prompt = chosen.drain(..shared).collect();
        rejected.drain(..shared);
    }

    let with = |answer: Vec<Message>| {
        conversation(record, [prompt.clone(), answer].concat(), Reading::Current)
    };
    Ok(RawPair::Conversations {
        prompt: with(Vec::new())?,
        chosen: with(chosen)?,
        rejected: with(rejected)?,
    })
}
