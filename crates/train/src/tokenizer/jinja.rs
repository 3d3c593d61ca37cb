//! Makes MiniJinja behave as the Jinja that transformers runs chat templates in.
//!
//! A difference of one space would change the tokens, so white space, Python's string methods and
//! transformers' own filters and functions are all reproduced.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// The most instructions in one rendering, so that a template cannot run for ever.
const FUEL: u64 = 200_000_000;
const MAX_JSON_INDENT: usize = 64;

pub(super) fn environment() -> Environment<'static> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()
        .unwrap_or_default();

    let mut environment = Environment::new();
    environment.set_syntax(syntax);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment
}

/// Turns transformers' `{% generation %}` blocks, which only mark their contents, into
/// `{% if true %}` blocks. The tags' control of white space stays as it is.
pub(super) fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut rewritten = pieces.next().unwrap_or_default().to_owned();

    // Each further piece starts inside a tag.
    for piece in pieces {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        rewritten += "{%";
        match tag {
            Some("generation") => rewritten += &piece.replacen("generation", "if true", 1),
            Some("endgeneration") => rewritten += &piece.replacen("endgeneration", "endif", 1),
            _ => rewritten += piece,
        }
    }
    rewritten
}

fn raise_exception(message: String) -> Result<(), Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

/// Formats a fixed date, because a real clock would give a resumed run other data. The date is the
/// one that Llama's templates fall back on.
fn strftime_now(format: String) -> String {
    format
        .replace("%d", "26")
        .replace("%m", "07")
        .replace("%b", "Jul")
        .replace("%B", "July")
        .replace("%Y", "2024")
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes no HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    match options.get::<Option<usize>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.min(MAX_JSON_INDENT)];
            serialize(value, PrettyFormatter::with_indent(&indent))
        }
        None => serialize(value, PythonFormatter),
    }
}

fn serialize(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut json = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut json, formatter))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// Writes JSON on one line, with a space after each comma and colon.
struct PythonFormatter;

impl Formatter for PythonFormatter {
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
