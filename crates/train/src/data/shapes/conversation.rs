//! Brings a conversation into the form that chat templates expect: `role`, and `content` as a string.

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use crate::Result;
use crate::data::records::Record;
use crate::reading::Reading;
use crate::tokenizer::chat::{Conversation, Message, entries_of};

/// The keys of a message that say whether it is trained. OpenAI has the first, and axolotl the others.
const TRAINING_KEYS: [&str; 3] = ["weight", "train", "training"];
/// The keys under which templates look for a message's reasoning.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

const NO_CONVERSATION: &str = "has no proper conversation; write a list such as \
    [{\"role\": \"user\", \"content\": \"...\"}, ...], or `prompt` and `completion` as two strings";

/// A list or an object, which a CSV file or a string column can only hold as JSON text.
pub(super) fn structured(value: Value) -> Value {
    match value.as_str() {
        Some(text) if text.trim_start().starts_with(['[', '{']) => {
            serde_json::from_str(text).unwrap_or(value)
        }
        _ => value,
    }
}

/// The items of a list, or `None` for any other value.
pub(super) fn items_of(value: &Value) -> Option<Vec<Value>> {
    if value.kind() != ValueKind::Seq {
        return None;
    }
    Some(value.try_iter().ok()?.collect())
}

fn field(value: &Value, name: &str) -> Option<Value> {
    value
        .get_attr(name)
        .ok()
        .filter(|found| !found.is_undefined() && !found.is_none())
}

pub(super) fn message(role: &str, content: &str) -> Message {
    Message {
        fields: context! { role, content },
        is_answer: role == "assistant",
    }
}

/// `messages`, with the tools and the template's variables that `record` has.
pub(super) fn conversation(
    record: &Record,
    messages: Vec<Message>,
    reading: Reading,
) -> Result<Conversation> {
    if reading == Reading::First {
        return Ok(Conversation {
            messages,
            tools: record.get("tools"),
            variables: Vec::new(),
        });
    }
    let variables = record
        .get("chat_template_kwargs")
        .map(structured)
        .unwrap_or_default();
    Ok(Conversation {
        messages,
        tools: tools_of(record)?,
        variables: entries_of(&variables),
    })
}

/// `None` for an empty list too, since some templates would announce it.
fn tools_of(record: &Record) -> Result<Option<Value>> {
    let Some(stored) = record.get("tools").or_else(|| record.get("functions")) else {
        return Ok(None);
    };
    if stored.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Ok(None);
    }
    let Some(tools) = items_of(&structured(stored)) else {
        return Err(record.error("has `tools` that are no list; write a list of JSON schemas"));
    };

    // ShareGPT's records have bare functions, and templates expect each inside a tool.
    let has_bare_functions = record.get("messages").is_none() && record.get("prompt").is_none();
    let as_tool = |tool: Value| {
        let tool = structured(tool);
        if has_bare_functions && field(&tool, "function").is_none() {
            context! { type => "function", function => tool }
        } else {
            tool
        }
    };
    Ok((!tools.is_empty()).then(|| tools.into_iter().map(as_tool).collect()))
}

/// The messages in `list`, which is a field of `record`.
pub(super) fn messages_in(record: &Record, list: Value, reading: Reading) -> Result<Vec<Message>> {
    let items = items_of(&structured(list)).unwrap_or_default();
    if items.is_empty() {
        return Err(record.error(NO_CONVERSATION));
    }

    let mut messages = Vec::new();
    for item in items {
        let message = match reading {
            Reading::First => Message {
                is_answer: field(&item, "role") == Some("assistant".into()),
                fields: item,
            },
            Reading::Current => {
                normalized(&structured(item)).map_err(|problem| record.error(problem))?
            }
        };
        messages.push(message);
    }
    Ok(messages)
}

/// An error is the rest of a sentence about the record.
fn normalized(stored: &Value) -> Result<Message, String> {
    let speaker = field(stored, "role").or_else(|| field(stored, "from"));
    let Some(speaker) = speaker.as_ref().and_then(Value::as_str) else {
        return Err(NO_CONVERSATION.into());
    };
    let role = match speaker.to_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
        "observation" => "tool",
        "system" => "system",
        _ => speaker,
    };

    let mut fields = vec![("role".to_owned(), Value::from(role))];
    match field(stored, "content").or_else(|| field(stored, "value")) {
        Some(content) if speaker == "function_call" => {
            fields.push(("content".into(), "".into()));
            fields.push(("tool_calls".into(), tool_calls_in(content)?));
        }
        Some(content) => fields.push(("content".into(), text_of(content)?)),
        None if field(stored, "tool_calls").is_some_and(|calls| calls.is_true()) => {}
        None => {
            return Err(format!(
                "has a message of `{speaker}` without `content`; fill it in, or leave the record out"
            ));
        }
    }

    // As in transformers, nulls are dropped, and reasoning is found under either of its usual names.
    let reasoning = REASONING_KEYS
        .into_iter()
        .find_map(|key| field(stored, key));
    if let Some(reasoning) = reasoning {
        fields.push((
            "thinking".into(),
            field(stored, "thinking").unwrap_or(reasoning.clone()),
        ));
        fields.push(("reasoning_content".into(), reasoning));
    }
    for (key, value) in entries_of(stored) {
        let is_taken = fields.iter().any(|(taken, _)| *taken == key);
        let is_ours =
            matches!(key.as_str(), "from" | "value") || TRAINING_KEYS.contains(&key.as_str());
        if !is_taken && !is_ours && !value.is_none() {
            let value = if key == "tool_calls" {
                structured(value)
            } else {
                value
            };
            fields.push((key, value));
        }
    }

    Ok(Message {
        fields: Value::from_pairs(fields),
        is_answer: is_trained(stored)? && role == "assistant",
    })
}

fn is_trained(message: &Value) -> Result<bool, String> {
    let Some((key, flag)) = TRAINING_KEYS
        .into_iter()
        .find_map(|key| Some((key, field(message, key)?)))
    else {
        return Ok(true);
    };
    flag_of(&flag).ok_or_else(|| {
        format!(
            "has a message whose `{key}` is {flag}; write 1 to train on it, or 0 for context only"
        )
    })
}

/// What a boolean, 0 or 1 says, also when it is written as text.
pub(super) fn flag_of(value: &Value) -> Option<bool> {
    match value.to_string().to_lowercase().as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

/// A message's content as a string. A list of parts is joined.
fn text_of(content: Value) -> Result<Value, String> {
    if content.as_str().is_some() {
        return Ok(content);
    }
    let Some(parts) = items_of(&content) else {
        return Err(format!(
            "has a {} as a message's `content`; make it a string",
            content.kind()
        ));
    };

    let mut text = String::new();
    for part in parts {
        let kind = field(&part, "type").unwrap_or_else(|| "text".into());
        let part_text = field(&part, "text")
            .or_else(|| field(&part, "value"))
            .unwrap_or(part);
        match part_text.as_str() {
            Some(part_text) if kind.to_string().ends_with("text") => text += part_text,
            _ => {
                return Err(format!(
                    "has a part of the type `{kind}` without text, and only text can be trained; leave the record out"
                ));
            }
        }
    }
    Ok(text.into())
}

/// The calls in the content of a ShareGPT `function_call`, which is one call or a list, as JSON.
fn tool_calls_in(content: Value) -> Result<Value, String> {
    let parsed = structured(content);
    let calls = items_of(&parsed).unwrap_or_else(|| vec![parsed]);
    if calls.iter().any(|call| field(call, "name").is_none()) {
        return Err(r#"has a `function_call` that names no function; write {"name": ..., "arguments": ...}"#.into());
    }
    Ok(calls
        .into_iter()
        .map(|function| context! { type => "function", function })
        .collect())
}
