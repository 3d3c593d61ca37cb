//! A model's chat template, run as transformers' `apply_chat_template` runs it.
//!
//! Fine-tuning must also know where the assistant's answers lie in the rendered text. A template
//! with `{% generation %}` blocks says so itself, and the blocks are the answers, as in transformers'
//! `assistant_masks`. For any other template, `answers` works them out.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::value::ValueKind;
use minijinja::{Environment, Value, context};

use super::answers::{self, ANSWER_MARKER};
use super::jinja;
use crate::reading::Reading;
use crate::{Error, Result};

const DEFAULT_TEMPLATE: &str = "chat template";
const TOOL_TEMPLATE: &str = "chat template for tools";

#[derive(Clone)]
pub(crate) struct Message {
    /// What the template sees: `role`, `content` and whatever else the message has.
    pub fields: Value,
    /// Whether the model is trained to write this message.
    pub is_answer: bool,
}

pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Vec<(String, Value)>,
}

pub(crate) struct RenderedConversation {
    pub text: String,
    /// The bytes of `text` that each answer takes.
    pub answers: Vec<Range<usize>>,
    /// Whether the answers already include the token that ends each, if that is to be trained.
    pub includes_ends: bool,
}

/// The Jinja text of a tokenizer's templates.
pub(super) struct TemplateSources {
    pub default: String,
    /// The template named `tool_use`, for conversations with tools.
    pub for_tools: Option<String>,
}

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    has_tool_template: bool,
    /// Whether a message's content must be a list of parts, as for models that also see images.
    needs_parts: bool,
    reading: Reading,
}

/// The keys and values of a map, in order; none for any other value.
pub(crate) fn entries_of(map: &Value) -> Vec<(String, Value)> {
    let keys = map.try_iter().ok().filter(|_| map.kind() == ValueKind::Map);
    let entry = |key: Value| (key.to_string(), map.get_item(&key).unwrap_or_default());
    keys.into_iter().flatten().map(entry).collect()
}

fn is_of_assistant(message: &Value) -> bool {
    message
        .get_attr("role")
        .is_ok_and(|role| role.as_str() == Some("assistant"))
}

/// The message with its content as a list of one part.
fn with_parts(message: &Value) -> Value {
    let convert = |(key, value): (String, Value)| match value.as_str() {
        Some(text) if key == "content" => {
            (key, Value::from(vec![context! { type => "text", text }]))
        }
        _ => (key, value),
    };
    Value::from_pairs(entries_of(message).into_iter().map(convert))
}

impl Conversation {
    fn without_tools(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: None,
            variables: Vec::new(),
        }
    }

    /// A question, and [`ANSWER_MARKER`] as its answer.
    pub(super) fn probe() -> Self {
        let turn = |role: &str, content: &str| Message {
            fields: context! { role, content },
            is_answer: role == "assistant",
        };
        Self::without_tools(vec![
            turn("user", "Hello"),
            turn("assistant", ANSWER_MARKER),
        ])
    }

    fn message_fields(&self) -> Vec<Value> {
        self.messages
            .iter()
            .map(|message| message.fields.clone())
            .collect()
    }
}

impl ChatTemplate {
    /// Compiles the templates. `named_tokens`, such as `bos_token`, become their global variables.
    pub(super) fn new(
        sources: TemplateSources,
        named_tokens: BTreeMap<String, String>,
        reading: Reading,
    ) -> Result<Self> {
        let mut environment = jinja::environment(reading);
        for (name, token) in named_tokens {
            environment.add_global(name, token);
        }

        let for_tools = sources.for_tools.filter(|_| reading == Reading::Current);
        let has_tool_template = for_tools.is_some();
        for (name, source) in [
            (DEFAULT_TEMPLATE, Some(sources.default)),
            (TOOL_TEMPLATE, for_tools),
        ] {
            let Some(source) = source else { continue };
            let added =
                environment.add_template_owned(name, jinja::with_generation_filters(&source));
            added.map_err(|error| {
                Error::Input(format!(
                    "the {name} cannot be read ({error}); correct it in the tokenizer's files"
                ))
            })?;
        }

        let mut template = Self {
            environment,
            has_tool_template,
            needs_parts: false,
            reading,
        };
        if reading == Reading::Current && !template.shows_content() {
            template.needs_parts = true;
            template.needs_parts = template.shows_content();
        }
        Ok(template)
    }

    /// Whether an answer's content reaches the text. A template that expects parts drops a string.
    fn shows_content(&self) -> bool {
        let probe = Conversation::probe();
        let text = self.render(&probe, &probe.message_fields(), Mode::Whole);
        text.is_ok_and(|text| text.contains(ANSWER_MARKER))
    }

    /// The text of some `turns`, each a role and what it said, up to where the next answer starts.
    pub(crate) fn prompt(&self, turns: &[(&str, &str)]) -> Result<String> {
        let message = |&(role, content): &(&str, &str)| context! { role, content };
        let messages: Vec<_> = turns.iter().map(message).collect();
        self.render(
            &Conversation::without_tools(Vec::new()),
            &messages,
            Mode::Prompt,
        )
        .map_err(|problem| Error::Input(format!("the prompt {problem}")))
    }

    /// The text of a conversation. An error is the rest of a sentence whose subject is the conversation.
    pub(crate) fn render_whole(&self, conversation: &Conversation) -> Result<String, String> {
        self.render(conversation, &conversation.message_fields(), Mode::Whole)
    }

    /// [`ChatTemplate::render_whole`], up to where a further answer starts.
    pub(crate) fn render_as_prompt(&self, conversation: &Conversation) -> Result<String, String> {
        self.render(conversation, &conversation.message_fields(), Mode::Prompt)
    }

    /// Renders a conversation and finds its answers.
    ///
    /// An error is the rest of a sentence whose subject is the conversation.
    pub(crate) fn render_with_answers(
        &self,
        conversation: &Conversation,
    ) -> Result<RenderedConversation, String> {
        let messages = conversation.message_fields();
        let text = self.render(conversation, &messages, Mode::Whole)?;
        if self.reading == Reading::Current
            && let Some(answers) = self.marked_answers(conversation, &text)
        {
            return Ok(RenderedConversation {
                text,
                answers,
                includes_ends: true,
            });
        }

        let is_answer: Vec<bool> = conversation
            .messages
            .iter()
            .map(|message| message.is_answer)
            .collect();
        let render = |messages: &[Value], is_prompt: bool| {
            let mode = if is_prompt { Mode::Prompt } else { Mode::Whole };
            // The first rules measured a generation prompt against a history without the tools.
            if self.reading == Reading::First && !is_prompt && messages.len() < is_answer.len() {
                return self.render(&Conversation::without_tools(Vec::new()), messages, mode);
            }
            self.render(conversation, messages, mode)
        };
        if let Some(answers) = answers::by_skeleton(&text, &messages, &is_answer, render)
            && (self.reading == Reading::First
                || !answers::has_results_within(&messages, &is_answer, render))
        {
            return Ok(RenderedConversation {
                text,
                answers,
                includes_ends: false,
            });
        }
        match answers::by_growth(&text, &messages, &is_answer, render) {
            Some(answers) => Ok(RenderedConversation { text, answers, includes_ends: true }),
            None => Err("has answers whose place the chat template hides; write it as `prompt` and `completion`".into()),
        }
    }

    /// The template's `{% generation %}` blocks that are answers. It is `None` if there are no blocks,
    /// or if only some of the assistant's messages are answers and the blocks are not one to a message.
    fn marked_answers(&self, conversation: &Conversation, text: &str) -> Option<Vec<Range<usize>>> {
        let marked = self
            .render(conversation, &conversation.message_fields(), Mode::Marked)
            .ok()?;
        let (unmarked, blocks) = jinja::without_marks(&marked);
        if blocks.is_empty() || unmarked != text {
            return None;
        }

        let of_assistant = conversation
            .messages
            .iter()
            .filter(|message| is_of_assistant(&message.fields));
        let is_answer: Vec<bool> = of_assistant.map(|message| message.is_answer).collect();
        if !is_answer.contains(&false) {
            return Some(blocks);
        }
        if blocks.len() != is_answer.len() {
            return None;
        }
        let kept = blocks
            .into_iter()
            .zip(is_answer)
            .filter(|(_, is_answer)| *is_answer);
        Some(kept.map(|(block, _)| block).collect())
    }

    /// Renders `messages` with the tools and variables of `conversation`.
    fn render(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        mode: Mode,
    ) -> Result<String, String> {
        let messages: Value = if self.needs_parts {
            messages.iter().map(with_parts).collect()
        } else {
            messages.iter().cloned().collect()
        };
        let mut variables = BTreeMap::from([("documents", Value::from(()))]);
        variables.extend(
            conversation
                .variables
                .iter()
                .map(|(name, value)| (name.as_str(), value.clone())),
        );
        variables.extend([
            ("messages", messages),
            ("tools", conversation.tools.clone().into()),
            ("add_generation_prompt", (mode == Mode::Prompt).into()),
            (jinja::SHOWS_MARKS, (mode == Mode::Marked).into()),
        ]);

        let has_tools = conversation.tools.is_some();
        let name = if has_tools && self.has_tool_template {
            TOOL_TEMPLATE
        } else {
            DEFAULT_TEMPLATE
        };
        self.environment
            .get_template(name)
            .and_then(|template| template.render(Value::from_pairs(variables)))
            .map_err(|error| {
                format!("is refused by the chat template ({error}); change it to suit")
            })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Whole,
    /// With the opening of a further answer, from which generation goes on.
    Prompt,
    /// With marks around the `{% generation %}` blocks.
    Marked,
}
