//! Python's `json.dumps`, which is the `tojson` of transformers' chat templates.
//!
//! It differs from Jinja's own filter, and from `serde_json`, in its spaces, its escapes and its
//! options. One character more would change the tokens.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use crate::reading::Reading;

const MAX_INDENT: usize = 64;

pub(super) struct JsonStyle {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl JsonStyle {
    pub(super) fn new(options: &Kwargs, reading: Reading) -> Result<Self, Error> {
        let indent = options.get::<Option<usize>>("indent")?;
        let mut style = Self {
            indent: indent.map(|width| width.min(MAX_INDENT)),
            item_separator: if indent.is_some() { "," } else { ", " }.into(),
            key_separator: ": ".into(),
            sort_keys: false,
            ensure_ascii: false,
        };
        if reading == Reading::First {
            return Ok(style);
        }

        style.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
        style.ensure_ascii = options
            .get::<Option<bool>>("ensure_ascii")?
            .unwrap_or(false);
        if let Some(separators) = options.get::<Option<Value>>("separators")? {
            style.item_separator = separators.get_item_by_index(0)?.to_string();
            style.key_separator = separators.get_item_by_index(1)?.to_string();
        }
        Ok(style)
    }
}

pub(super) fn dumps(value: &Value, style: &JsonStyle) -> String {
    let mut json = String::new();
    write_value(&mut json, value, style, 0);
    json
}

fn write_value(json: &mut String, value: &Value, style: &JsonStyle, depth: usize) {
    let (open, close) = match value.kind() {
        ValueKind::Map => ('{', '}'),
        ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
        _ => return write_scalar(json, value, style),
    };
    let is_map = open == '{';
    let start_line = |json: &mut String, depth: usize| {
        if let Some(width) = style.indent {
            json.push('\n');
            json.push_str(&" ".repeat(width * depth));
        }
    };

    // Iterating over a map gives its keys.
    let mut items: Vec<Value> = value.try_iter().into_iter().flatten().collect();
    if is_map && style.sort_keys {
        items.sort();
    }

    json.push(open);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            json.push_str(&style.item_separator);
        }
        start_line(json, depth + 1);
        if is_map {
            write_scalar(json, &item.to_string().into(), style);
            json.push_str(&style.key_separator);
            write_value(
                json,
                &value.get_item(item).unwrap_or_default(),
                style,
                depth + 1,
            );
        } else {
            write_value(json, item, style, depth + 1);
        }
    }
    if !items.is_empty() {
        start_line(json, depth);
    }
    json.push(close);
}

fn write_scalar(json: &mut String, value: &Value, style: &JsonStyle) {
    let text = serde_json::to_string(value).unwrap_or_else(|_| "null".into());
    for character in text.chars() {
        if character.is_ascii() || !style.ensure_ascii {
            json.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(json, "\\u{unit:04x}");
        }
    }
}
