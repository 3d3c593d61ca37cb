//! A model's chat template, run as transformers' `apply_chat_template` runs it.
//!
//! Fine-tuning must also know where the assistant's answers lie in the rendered text. A template
//! may render a message differently once others follow it, so rendering ever longer prefixes of the
//! conversation cannot show that. Instead the conversation is rendered twice, the second time with
//! a marker in place of each answer, and the two texts are laid side by side:
//!
//! ```text
//! text       <user>2+2?<end><assistant>It is 4.<end><user>3+3?<end><assistant>6<end>
//! skeleton   <user>2+2?<end><assistant>MARKER<end><user>3+3?<end><assistant>MARKER<end>
//! ```
//!
//! What lies between the markers is in both texts, and what is left over in the first is the
//! answers. If the texts do not line up, the conversation is refused rather than given a wrong
//! loss mask.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::{Environment, Value, context};

use super::jinja;
use crate::{Error, Result};

const TEMPLATE_NAME: &str = "chat template";
/// Stands for an answer. These are noncharacters, which Unicode reserves for such use.
const ANSWER_MARKER: &str = "\u{fdd0}\u{fdd1}";
/// How many bytes at the end of the skeleton's text before an answer may be missing from the real
/// text. An answer's own opening, such as an empty block of reasoning, may differ in this way.
const MAX_OPENING_BYTES: usize = 32;
/// How much of the text after an answer is searched for to find the answer's end.
const CLOSING_BYTES: usize = 24;

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
}

pub(crate) struct RenderedConversation {
    pub text: String,
    /// The bytes of `text` that each answer takes.
    pub answers: Vec<Range<usize>>,
}

impl ChatTemplate {
    /// Compiles a template. `named_tokens`, such as `bos_token`, become its global variables.
    pub(super) fn new(source: &str, named_tokens: BTreeMap<String, String>) -> Result<Self> {
        let mut environment = jinja::environment();
        for (name, token) in named_tokens {
            environment.add_global(name, token);
        }
        environment
            .add_template_owned(TEMPLATE_NAME, jinja::without_generation_tags(source))
            .map_err(|error| {
                Error::Input(format!(
                    "the chat template cannot be read ({error}); correct it in the tokenizer's \
                     files"
                ))
            })?;
        Ok(Self { environment })
    }

    /// The text of one message from the user, up to where the answer starts.
    pub(crate) fn prompt(&self, message: &str) -> Result<String> {
        let messages = [context! { role => "user", content => message }];
        self.render(&messages, None, true)
            .map_err(|problem| Error::Input(format!("the prompt {problem}")))
    }

    /// Renders a conversation and finds its answers, which are the assistant's messages from the
    /// index `first_answer` on.
    ///
    /// An error is the rest of a sentence whose subject is the conversation.
    pub(crate) fn render_with_answers(
        &self,
        messages: &[Value],
        tools: Option<Value>,
        first_answer: usize,
    ) -> Result<RenderedConversation, String> {
        let mut marked_messages = messages.to_vec();
        let mut contents = Vec::new();
        let mut last_answer = None;
        for (index, message) in messages.iter().enumerate().skip(first_answer) {
            let role = message.get_attr("role").unwrap_or_default();
            if role.as_str() == Some("assistant") {
                marked_messages[index] = context! { role => "assistant", content => ANSWER_MARKER };
                contents.push(message.get_attr("content").unwrap_or_default());
                last_answer = Some(index);
            }
        }

        let text = self.render(messages, tools.clone(), false)?;
        let skeleton = self.render(&marked_messages, tools.clone(), false)?;
        let Some(mut answers) = locate_answers(&text, &skeleton, &contents) else {
            return Err(String::from(
                "has answers whose place the chat template hides; write it as `prompt` and \
                 `completion`",
            ));
        };

        // Whatever the template puts between the generation prompt and the last answer, the model
        // must write too, so the last answer starts where that prompt ends.
        if let Some(last_index) = last_answer
            && let Some(last_span) = answers.last_mut()
            && let Some(prompt_len) =
                self.generation_prompt_len(&messages[..last_index], tools, &text)
        {
            last_span.start = last_span.start.min(prompt_len);
        }
        Ok(RenderedConversation { text, answers })
    }

    /// The length of the prompt that generation would continue after `history`. It is `None` if the
    /// template adds no generation prompt, or if the prompt is not how `text` starts.
    fn generation_prompt_len(
        &self,
        history: &[Value],
        tools: Option<Value>,
        text: &str,
    ) -> Option<usize> {
        if history.is_empty() {
            return None;
        }
        let prompt = self.render(history, tools, true).ok()?;
        let history_text = self.render(history, None, false).unwrap_or_default();
        let is_usable = text.starts_with(&prompt) && prompt.len() > history_text.len();
        is_usable.then_some(prompt.len())
    }

    fn render(
        &self,
        messages: &[Value],
        tools: Option<Value>,
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        let variables = context! {
            messages => messages.to_vec(),
            tools,
            documents => (),
            add_generation_prompt,
        };
        self.environment
            .get_template(TEMPLATE_NAME)
            .and_then(|template| template.render(variables))
            .map_err(|error| {
                format!("is refused by the chat template ({error}); change it to suit")
            })
    }
}

/// The bytes of `text` that stand where `skeleton` has its markers, or `None` if the two do not
/// line up. `contents` has the `content` field of each answer.
fn locate_answers(text: &str, skeleton: &str, contents: &[Value]) -> Option<Vec<Range<usize>>> {
    // Answer `i` lies between `surroundings[i]` and `surroundings[i + 1]`.
    let surroundings: Vec<&str> = skeleton.split(ANSWER_MARKER).collect();
    if surroundings.len() != contents.len() + 1 {
        return None;
    }

    let mut answers = Vec::new();
    let mut previous_end = 0;
    for (i, content) in contents.iter().enumerate() {
        let before = surroundings[i];
        let after = surroundings[i + 1];

        // The answer starts where the two texts stop agreeing.
        let shared = common_prefix_len(&text[previous_end..], before);
        if before.len() - shared > MAX_OPENING_BYTES {
            return None;
        }
        let start = text.floor_char_boundary(previous_end + shared);

        let is_last = i + 1 == contents.len();
        let end = if is_last {
            text.strip_suffix(after)?.len()
        } else {
            // The search starts after the content, in case the answer quotes the template's tags.
            let rest = skip_content(&text[start..], content.as_str().unwrap_or_default());
            let rest_start = text.len() - rest.len();
            let closing = &after[..after.floor_char_boundary(CLOSING_BYTES)];
            rest_start + rest.find(closing)?
        };
        if end < start {
            return None;
        }

        answers.push(start..end);
        previous_end = end;
    }
    Some(answers)
}

fn common_prefix_len(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}

/// `text` after the `content` that it starts with, which the template may have trimmed. A `text`
/// that starts with anything else is returned whole.
fn skip_content<'a>(text: &'a str, content: &str) -> &'a str {
    text.strip_prefix(content)
        .or_else(|| text.trim_start().strip_prefix(content.trim()))
        .unwrap_or(text)
}
