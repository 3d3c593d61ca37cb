//! Makes MiniJinja behave as the Jinja that transformers runs chat templates in.
//!
//! A difference of one space would change the tokens, so white space, Python's string methods and
//! transformers' own filters and functions are all reproduced.

use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::python_json::{self, JsonStyle};
use crate::reading::Reading;

/// The variable that makes a rendering put marks around its `{% generation %}` blocks.
pub(super) const SHOWS_MARKS: &str = "__shows_marks";
/// These are noncharacters, which Unicode reserves for such use.
const BLOCK_START: char = '\u{fdd2}';
const BLOCK_END: char = '\u{fdd3}';
/// The most instructions in one rendering, so that a template cannot run for ever.
const FUEL: u64 = 200_000_000;

pub(super) fn environment(reading: Reading) -> Environment<'static> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()
        .unwrap_or_default();

    let mut environment = Environment::new();
    environment.set_syntax(syntax);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", move |value: &Value, options: Kwargs| {
        Ok(python_json::dumps(
            value,
            &JsonStyle::new(&options, reading)?,
        ))
    });
    environment.add_filter("__generation", mark_generation);
    environment.add_test("iterable", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment
}

/// Turns transformers' `{% generation %}` blocks, into blocks of a filter that can mark their
/// contents. The tags' control of white space stays as it is.
pub(super) fn with_generation_filters(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut rewritten = pieces.next().unwrap_or_default().to_owned();

    // Each further piece starts inside a tag.
    for piece in pieces {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        rewritten += "{%";
        match tag {
            Some("generation") => {
                rewritten += &piece.replacen("generation", "filter __generation", 1)
            }
            Some("endgeneration") => rewritten += &piece.replacen("endgeneration", "endfilter", 1),
            _ => rewritten += piece,
        }
    }
    rewritten
}

fn mark_generation(state: &State, block: String) -> String {
    if state
        .lookup(SHOWS_MARKS)
        .is_some_and(|shows| shows.is_true())
    {
        format!("{BLOCK_START}{block}{BLOCK_END}")
    } else {
        block
    }
}

/// A rendering without its marks, and the bytes of it that each `{% generation %}` block takes.
pub(super) fn without_marks(marked: &str) -> (String, Vec<Range<usize>>) {
    let mut text = String::with_capacity(marked.len());
    let mut blocks = Vec::new();
    let mut start = 0;
    for character in marked.chars() {
        match character {
            BLOCK_START => start = text.len(),
            BLOCK_END => blocks.push(start..text.len()),
            other => text.push(other),
        }
    }
    (text, blocks)
}

/// Python's `None` is not iterable, and MiniJinja's is.
fn is_iterable(value: &Value) -> bool {
    value.kind() != ValueKind::None && value.try_iter().is_ok()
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
