//! An example for fine-tuning as tokens, with those of its answers marked.

use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::records::Record;
use crate::tokenizer::ChatTemplate;
use crate::{Error, Result, Tokenizer};

/// An example is tokenized whole, which takes about a hundred times its size.
const LARGEST_EXAMPLE: usize = 8 << 20;

pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// Whether the loss covers each.
    pub is_answer: Vec<bool>,
}

pub(super) struct ExampleEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// An error matters only once a conversation is met.
    template: Result<ChatTemplate>,
    start: Vec<u32>,
    end_of_text: Option<u32>,
}

impl<'a> ExampleEncoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, end_of_text: Option<u32>) -> Result<Self> {
        Ok(Self {
            tokenizer,
            template: tokenizer.chat_template(),
            start: tokenizer.frame()?.0,
            end_of_text,
        })
    }

    pub(super) fn encode(&self, record: &Record) -> Result<Example> {
        if record.bytes > LARGEST_EXAMPLE {
            let limit = LARGEST_EXAMPLE >> 20;
            return Err(record.refuse(format!(
                "is longer than the limit of {limit} MiB for one example; shorten it"
            )));
        }
        match ["messages", "prompt", "completion"].map(|name| record.get(name)) {
            [Some(messages), ..] => self.conversation(record, &messages_of(record, &messages)?, 0),
            [None, Some(prompt), Some(completion)] => match (prompt.as_str(), completion.as_str()) {
                (Some(prompt), Some(completion)) => self.completion(prompt, completion),
                _ => {
                    let [prompt, completion] = [messages_of(record, &prompt)?, messages_of(record, &completion)?];
                    self.conversation(record, &[&prompt[..], &completion].concat(), prompt.len())
                }
            },
            _ => Err(record.refuse(format!(
                "has the fields {}; give every example `messages`, or `prompt` and `completion`, or name a text with --field",
                record.field_names()
            ))),
        }
    }

    fn completion(&self, prompt: &str, completion: &str) -> Result<Example> {
        let prompt_ids = self.tokenizer.encode(prompt)?;
        let mut ids = self.tokenizer.encode(&[prompt, completion].concat())?;
        // A token across the border would be one that generation, which starts from the prompt's own, never sees.
        if !ids.starts_with(&prompt_ids) {
            ids = [prompt_ids.clone(), self.tokenizer.encode(completion)?].concat();
        }
        match self.end_of_text {
            Some(end) if ids[prompt_ids.len()..].last() != Some(&end) => ids.push(end),
            None if !completion.ends_with('\n') => ids.extend(self.tokenizer.encode("\n")?),
            _ => {}
        }
        let (tokens, answer_start) = (
            [&self.start[..], &ids].concat(),
            self.start.len() + prompt_ids.len(),
        );
        Ok(Example {
            is_answer: (0..tokens.len()).map(|at| at >= answer_start).collect(),
            tokens,
        })
    }

    /// The assistant's messages from `first_answer` on are the answers.
    fn conversation(
        &self,
        record: &Record,
        messages: &[Value],
        first_answer: usize,
    ) -> Result<Example> {
        let template = self
            .template
            .as_ref()
            .map_err(|error| record.refuse(format!("is a conversation, and {error}")))?;
        let (text, answers) = template
            .with_answers(messages, record.get("tools"), first_answer)
            .map_err(|problem| record.refuse(problem))?;
        let (tokens, spans) = self.tokenizer.encode_with_spans(&text)?;
        let mut is_answer = vec![false; tokens.len()];
        for Range { start, end } in answers {
            let first = spans.partition_point(|span| span.end <= start && span.start < start);
            let after = spans.partition_point(|span| span.start < end).max(first);
            // The end token may follow white space, as Llama 2's does.
            let is_blank = |at: &usize| {
                text.get(spans[*at].clone())
                    .is_some_and(|text| text.trim().is_empty())
            };
            let closing = (after..tokens.len()).find(|at| !is_blank(at));
            let end_token = closing.filter(|&at| self.tokenizer.is_special(tokens[at]));
            is_answer[first..end_token.map_or(after, |at| at + 1)].fill(true);
        }
        Ok(Example { tokens, is_answer })
    }
}

fn messages_of(record: &Record, list: &Value) -> Result<Vec<Value>, Error> {
    let messages: Vec<_> = list
        .try_iter()
        .into_iter()
        .flatten()
        .filter(|_| list.kind() == ValueKind::Seq)
        .collect();
    let is_whole = |message: &Value| {
        let field = |name| message.get_attr(name).unwrap_or_default();
        field("role").as_str().is_some()
            && (matches!(field("content").kind(), ValueKind::String | ValueKind::Seq)
                || field("tool_calls").is_true())
    };
    if messages.is_empty() || !messages.iter().all(is_whole) {
        return Err(record.refuse(
            r#"has no proper conversation; write a list such as [{"role": "user", "content": "..."}, ...], or `prompt` and `completion` as two strings"#,
        ));
    }
    Ok(messages)
}
