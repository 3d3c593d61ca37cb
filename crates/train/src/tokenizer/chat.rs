//! A model's chat template, run as transformers runs it.

use std::io;
use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::Tokenizer;
use super::special::SETTINGS_FILE;
use crate::{Error, Result, text};

const NAME: &str = "chat template";
/// Instructions for one rendering, so that a template cannot run for ever.
const FUEL: u64 = 200_000_000;
/// Stands for an answer. These are noncharacters, which Unicode reserves for such use.
const ANSWER: &str = "\u{fdd0}\u{fdd1}";

pub(crate) struct ChatTemplate(Environment<'static>);

impl Tokenizer {
    pub(crate) fn chat_template(&self) -> Result<ChatTemplate> {
        let of_settings = |file| -> Result<Option<String>> {
            let stated = &self.settings(file)?["chat_template"];
            let default = stated
                .as_array()
                .and_then(|all| all.iter().find(|one| one["name"] == "default"));
            Ok(default
                .map_or(stated, |one| &one["template"])
                .as_str()
                .map(str::to_owned))
        };
        let source = match self.files().get("chat_template.jinja") {
            Some(bytes) => Some(text::decode(bytes.to_vec(), "chat_template.jinja")?),
            None => of_settings(SETTINGS_FILE)?.or(of_settings("chat_template.json")?),
        };
        let source = source.ok_or_else(|| {
            Error::Input(
                "the tokenizer has no chat template; name one that has with --tokenizer, such as that of the model's \
                 instruction-tuned version"
                    .into(),
            )
        })?;
        let mut environment = environment();
        self.named_tokens()?
            .into_iter()
            .for_each(|(name, token)| environment.add_global(name, token));
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(|error| {
            Error::Input(format!("the chat template cannot be read ({error}); correct it in the tokenizer's files"))
        })?;
        Ok(ChatTemplate(environment))
    }
}

impl ChatTemplate {
    /// A user's one message, up to where the answer starts.
    pub(crate) fn prompt(&self, message: &str) -> Result<String> {
        let rendered = self.render(
            &[context! { role => "user", content => message }],
            None,
            true,
        );
        rendered.map_err(|problem| Error::Input(format!("the prompt {problem}")))
    }

    fn render(
        &self,
        messages: &[Value],
        tools: Option<Value>,
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        let variables = context! { messages => messages.to_vec(), tools, documents => (), add_generation_prompt };
        let rendered = self
            .0
            .get_template(NAME)
            .and_then(|template| template.render(variables));
        rendered.map_err(|error| {
            format!("is refused by the chat template ({error}); change it to suit")
        })
    }

    /// A conversation's text, and where the assistant's messages from `first_answer` on lie in it.
    ///
    /// Templates may render a message differently once others follow, so prefixes cannot show where one ends. Instead
    /// the text is laid beside that of the same conversation with a marker for each answer.
    pub(crate) fn with_answers(
        &self,
        messages: &[Value],
        tools: Option<Value>,
        first_answer: usize,
    ) -> Result<(String, Vec<Range<usize>>), String> {
        let field = |at: usize, name| messages[at].get_attr(name).unwrap_or_default();
        let answers: Vec<_> = (first_answer..messages.len())
            .filter(|&at| field(at, "role").as_str() == Some("assistant"))
            .collect();
        let mut marked = messages.to_vec();
        answers
            .iter()
            .for_each(|&at| marked[at] = context! { role => "assistant", content => ANSWER });
        let (text, skeleton) = (
            self.render(messages, tools.clone(), false)?,
            self.render(&marked, tools.clone(), false)?,
        );
        let between: Vec<_> = skeleton.split(ANSWER).collect();
        let unclear = || {
            "has answers whose place the chat template hides; write it as `prompt` and `completion`"
                .to_owned()
        };
        if between.len() != answers.len() + 1 {
            return Err(unclear());
        }

        let (mut spans, mut at) = (Vec::new(), 0);
        for (number, (&answer, &[before, after])) in
            answers.iter().zip(between.array_windows()).enumerate()
        {
            let shared = text[at..]
                .bytes()
                .zip(before.bytes())
                .take_while(|(a, b)| a == b)
                .count();
            // Only an answer's own opening, such as an empty block of reasoning, may differ from the marker's.
            if before.len() - shared > 32 {
                return Err(unclear());
            }
            let (start, content) = (
                text.floor_char_boundary(at + shared),
                field(answer, "content"),
            );
            // Skipping the content keeps an answer that quotes the template from ending early.
            let (rest, content) = (&text[start..], content.as_str().unwrap_or_default());
            let rest = rest
                .strip_prefix(content)
                .or_else(|| rest.trim_start().strip_prefix(content.trim()))
                .unwrap_or(rest);
            let end = match number + 1 == answers.len() {
                true => text.strip_suffix(after).map(str::len),
                false => rest
                    .find(&after[..after.floor_char_boundary(24)])
                    .map(|found| text.len() - rest.len() + found),
            };
            at = end.filter(|&end| end >= start).ok_or_else(unclear)?;
            spans.push(start..at);
        }
        // Whatever the template adds to the last answer after the prompt for generation, the model must write too.
        if let (Some(&last), [.., span]) =
            (answers.last().filter(|&&last| last > 0), &mut spans[..])
        {
            let prompt = self
                .render(&messages[..last], tools, true)
                .ok()
                .filter(|prompt| text.starts_with(prompt));
            let unprompted = self
                .render(&messages[..last], None, false)
                .map_or(0, |text| text.len());
            span.start = prompt
                .map(|prompt| prompt.len())
                .filter(|&len| len > unprompted)
                .map_or(span.start, |len| len.min(span.start));
        }
        Ok((text, spans))
    }
}

/// transformers' `{% generation %}` blocks only mark their contents.
fn without_generation_tags(source: &str) -> String {
    let replace = |(index, piece): (usize, &str)| {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag.filter(|_| index > 0) {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("generation", "if", 1),
            _ => piece.to_owned(),
        }
    };
    source
        .split("{%")
        .enumerate()
        .map(replace)
        .collect::<Vec<_>>()
        .join("{%")
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()
            .unwrap_or_default(),
    );
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    // A real clock would give a resumed run other data. This is the date that Llama's templates fall back on.
    environment.add_function("strftime_now", |format: String| {
        let date = [
            ("%d", "26"),
            ("%m", "07"),
            ("%b", "Jul"),
            ("%B", "July"),
            ("%Y", "2024"),
        ];
        date.iter()
            .fold(format, |text, (code, value)| text.replace(code, value))
    });
    environment
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes no HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = vec![b' '; indent.min(64)];
            value.serialize(&mut Serializer::with_formatter(
                &mut json,
                PrettyFormatter::with_indent(&indent),
            ))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
