//! Which shape a record has, and so what a source holds.

use std::fmt;

use super::pair::as_messages;
use crate::Result;
use crate::config::RecordShape;
use crate::data::files::DataFile;
use crate::data::meter::Meter;
use crate::data::read_options::ReadOptions;
use crate::data::records::{self, Record};
use crate::reading::Reading;

/// Every field that some shape reads.
pub(in crate::data) const KNOWN_FIELDS: [&str; 26] = [
    "assistant_masks",
    "attention_mask",
    "chat_template_kwargs",
    "chosen",
    "completion",
    "completion_mask",
    "conversation",
    "conversations",
    "functions",
    "history",
    "input",
    "input_ids",
    "instruction",
    "kto_tag",
    "label",
    "labels",
    "loss_mask",
    "messages",
    "output",
    "prompt",
    "rejected",
    "response",
    "segments",
    "system",
    "text",
    "tools",
];
/// The fields that say which of `input_ids` are trained, with 1 for those that are.
pub(super) const MASK_FIELDS: [&str; 3] = ["completion_mask", "assistant_masks", "loss_mask"];

/// The shape that a record's fields imply.
pub(super) fn shape_of(record: &Record, reading: Reading) -> Option<RecordShape> {
    let has = |name| record.get(name).is_some();
    let has_key = |name| record.has_key(name);

    if has("messages") {
        return Some(RecordShape::Messages);
    }
    if has("prompt") && has("completion") {
        return Some(RecordShape::Completion);
    }
    if has("text") {
        return Some(RecordShape::Text);
    }
    if reading == Reading::Current {
        if has("chosen") && has("rejected") {
            return Some(RecordShape::Preference);
        }
        if has("conversations") || has("conversation") {
            return Some(RecordShape::Sharegpt);
        }
        if has_key("instruction") && (has_key("output") || has_key("response")) {
            return Some(RecordShape::Alpaca);
        }
        if has("segments") {
            return Some(RecordShape::Segments);
        }
        if has("input_ids") {
            return Some(RecordShape::Tokens);
        }
    }

    // Part of an example counts too, so that the error is about the part that is missing.
    if reading == Reading::Current
        && (has_key("chosen") || has_key("rejected"))
        && !has("response")
        && !has("completion")
    {
        Some(RecordShape::Preference)
    } else if has("prompt") || has("completion") || (has("chosen") && has("rejected")) {
        Some(RecordShape::Completion)
    } else if has_key("text") {
        Some(RecordShape::Text)
    } else if has_key("messages") {
        Some(RecordShape::Messages)
    } else {
        None
    }
}

/// Whether a run with these `options` would know what to do with `record`.
pub(in crate::data) fn is_known_shape(record: &Record, options: &ReadOptions) -> bool {
    match &options.field {
        Some(field) => record.has_key(field),
        None => shape_of(record, options.reading).is_some(),
    }
}

/// What the records of a source are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::data) enum Contents {
    /// Text in this field, all of which is trained.
    Documents(String),
    /// Token ids, all of which are trained.
    Ids,
    /// Examples for fine-tuning, of which only the answers are trained.
    Examples {
        shape: RecordShape,
        is_conversation: bool,
    },
}

impl Contents {
    /// Looks at the first record of `files`.
    pub(in crate::data) fn of(files: &[DataFile], options: &ReadOptions) -> Result<Self> {
        let documents = Self::Documents(options.text_field().to_owned());
        if options.field.is_some() {
            return Ok(documents);
        }

        // Looking into a pipe would use up its first record.
        let can_look = |file: &&DataFile| file.format.has_records() && file.path.is_file();
        let readable = files.iter().take_while(can_look).count();
        let meter = Meter::default();
        let mut records =
            records::open_all(&files[..readable], &KNOWN_FIELDS, options.reading, &meter);
        let first = records.next().transpose()?;

        let implied = first
            .as_ref()
            .and_then(|first| shape_of(first, options.reading));
        let field = |name| first.as_ref().and_then(|first| first.get(name));
        let has_targets =
            field("labels").is_some() || MASK_FIELDS.into_iter().any(|name| field(name).is_some());
        let has_list_as_prompt = field("prompt").is_some_and(|prompt| prompt.as_str().is_none());
        Ok(match options.shape.or(implied) {
            None | Some(RecordShape::Text) => documents,
            Some(RecordShape::Tokens) if !has_targets => Self::Ids,
            Some(shape) => Self::Examples {
                shape,
                is_conversation: match shape {
                    RecordShape::Messages | RecordShape::Sharegpt | RecordShape::Alpaca => true,
                    RecordShape::Completion => has_list_as_prompt,
                    RecordShape::Preference => ["prompt", "chosen"]
                        .into_iter()
                        .any(|name| field(name).is_some_and(|value| as_messages(&value).is_some())),
                    _ => false,
                },
            },
        })
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shape = match self {
            Self::Documents(field) => return write!(f, "documents in `{field}`"),
            Self::Ids => return write!(f, "documents of token ids in `input_ids`"),
            Self::Examples { shape, .. } => shape,
        };
        let examples = match shape {
            RecordShape::Preference => {
                return write!(f, "pairs of `chosen` and `rejected` answers");
            }
            RecordShape::Messages => "conversations in `messages`",
            RecordShape::Sharegpt => "ShareGPT conversations",
            RecordShape::Alpaca => "Alpaca instructions",
            RecordShape::Segments => "labelled `segments`",
            RecordShape::Tokens => "`input_ids` with their targets",
            RecordShape::Text | RecordShape::Completion => "prompts and completions",
        };
        write!(f, "{examples}, of which the answers are trained")
    }
}
