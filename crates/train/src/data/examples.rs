//! Tokenizes an example for supervised fine-tuning, and makes its loss mask.
//!
//! An example is a prompt with its completion, or a conversation. The loss covers only the answers:
//! the completion or the assistant's messages, each with the token that ends it, so that the model
//! also learns when to stop.

use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::records::Record;
use crate::tokenizer::chat::ChatTemplate;
use crate::{Result, Tokenizer};

/// An example is tokenized whole, which takes about a hundred times its size in memory.
const MAX_EXAMPLE_BYTES: usize = 8 << 20;

pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// The loss mask: for each token, whether the model is trained to predict it.
    pub is_answer: Vec<bool>,
}

pub(super) struct ExampleEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// A missing or broken template is an error only once a conversation needs it.
    template: Result<ChatTemplate>,
    start_tokens: Vec<u32>,
    end_of_text: Option<u32>,
}

impl<'a> ExampleEncoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, end_of_text: Option<u32>) -> Result<Self> {
        let (start_tokens, _) = tokenizer.frame()?;
        Ok(Self {
            tokenizer,
            template: tokenizer.chat_template(),
            start_tokens,
            end_of_text,
        })
    }

    pub(super) fn encode(&self, record: &Record) -> Result<Example> {
        if record.bytes > MAX_EXAMPLE_BYTES {
            let limit = MAX_EXAMPLE_BYTES >> 20;
            return Err(record.error(format!(
                "is longer than the limit of {limit} MiB for one example; shorten it"
            )));
        }

        if let Some(messages) = record.get("messages") {
            let messages = parse_messages(record, &messages)?;
            return self.encode_conversation(record, &messages, 0);
        }

        let (Some(prompt), Some(completion)) = (record.get("prompt"), record.get("completion"))
        else {
            return Err(record.error(format!(
                "has the fields {}; give every example `messages`, or `prompt` and `completion`, \
                 or name a text with --field",
                record.field_names()
            )));
        };
        if let (Some(prompt), Some(completion)) = (prompt.as_str(), completion.as_str()) {
            return self.encode_completion(prompt, completion);
        }

        // Both are lists of messages, and the assistant's messages in the prompt are no answers.
        let mut messages = parse_messages(record, &prompt)?;
        let first_answer = messages.len();
        messages.extend(parse_messages(record, &completion)?);
        self.encode_conversation(record, &messages, first_answer)
    }

    fn encode_completion(&self, prompt: &str, completion: &str) -> Result<Example> {
        let prompt_ids = self.tokenizer.encode(prompt)?;
        let joined_ids = self.tokenizer.encode(&[prompt, completion].concat())?;

        // Generation starts from the prompt's own tokens, so it never sees a token that spans the
        // border. If the joined text has such a token, the completion is tokenized alone.
        let mut answer_ids = match joined_ids.strip_prefix(prompt_ids.as_slice()) {
            Some(rest) => rest.to_vec(),
            None => self.tokenizer.encode(completion)?,
        };
        match self.end_of_text {
            Some(end) if answer_ids.last() != Some(&end) => answer_ids.push(end),
            None if !completion.ends_with('\n') => answer_ids.extend(self.tokenizer.encode("\n")?),
            _ => {}
        }

        let tokens = [self.start_tokens.as_slice(), &prompt_ids, &answer_ids].concat();
        let answer_start = self.start_tokens.len() + prompt_ids.len();
        let is_answer = (0..tokens.len()).map(|i| i >= answer_start).collect();
        Ok(Example { tokens, is_answer })
    }

    /// The answers are the assistant's messages from the index `first_answer` on.
    fn encode_conversation(
        &self,
        record: &Record,
        messages: &[Value],
        first_answer: usize,
    ) -> Result<Example> {
        let template = self
            .template
            .as_ref()
            .map_err(|error| record.error(format!("is a conversation, and {error}")))?;
        let conversation = template
            .render_with_answers(messages, record.get("tools"), first_answer)
            .map_err(|problem| record.error(problem))?;

        let (tokens, spans) = self.tokenizer.encode_with_spans(&conversation.text)?;
        let is_blank = |token: usize| {
            let text = conversation.text.get(spans[token].clone());
            text.is_some_and(|text| text.trim().is_empty())
        };

        let mut is_answer = vec![false; tokens.len()];
        for answer_bytes in &conversation.answers {
            let mut answer = tokens_overlapping(&spans, answer_bytes);

            // Include the special token that closes the answer. White space may come before that
            // token, as in Llama 2's template.
            let next_token = (answer.end..tokens.len()).find(|&token| !is_blank(token));
            if let Some(next_token) = next_token
                && self.tokenizer.is_special(tokens[next_token])
            {
                answer.end = next_token + 1;
            }
            is_answer[answer].fill(true);
        }
        Ok(Example { tokens, is_answer })
    }
}

/// The tokens that overlap a range of the text's `bytes`. `spans` has the bytes of each token.
fn tokens_overlapping(spans: &[Range<usize>], bytes: &Range<usize>) -> Range<usize> {
    // A token with an empty span at the range's very start counts as inside.
    let first = spans.partition_point(|span| span.end <= bytes.start && span.start < bytes.start);
    let end = spans.partition_point(|span| span.start < bytes.end);
    first..end.max(first)
}

/// The messages in `list`, which is a field of `record`.
fn parse_messages(record: &Record, list: &Value) -> Result<Vec<Value>> {
    let messages: Vec<Value> = match list.try_iter() {
        Ok(items) if list.kind() == ValueKind::Seq => items.collect(),
        _ => Vec::new(),
    };
    if messages.is_empty() || !messages.iter().all(is_valid_message) {
        return Err(record.error(
            "has no proper conversation; write a list such as \
             [{\"role\": \"user\", \"content\": \"...\"}, ...], or `prompt` and `completion` as \
             two strings",
        ));
    }
    Ok(messages)
}

fn is_valid_message(message: &Value) -> bool {
    let field = |name| message.get_attr(name).unwrap_or_default();
    let has_role = field("role").as_str().is_some();
    let has_content = matches!(field("content").kind(), ValueKind::String | ValueKind::Seq);
    has_role && (has_content || field("tool_calls").is_true())
}
