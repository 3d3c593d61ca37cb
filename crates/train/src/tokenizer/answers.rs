//! Finds the assistant's answers in a conversation's text, for a template that does not mark them.
//!
//! A template may render a message differently once others follow it, so rendering ever longer
//! prefixes of the conversation often cannot show that. Instead the conversation is rendered twice,
//! the second time with a marker in place of each answer, and the two texts are laid side by side:
//!
//! ```text
//! text       <user>2+2?<end><assistant>It is 4.<end><user>3+3?<end><assistant>6<end>
//! skeleton   <user>2+2?<end><assistant>MARKER<end><user>3+3?<end><assistant>MARKER<end>
//! ```
//!
//! What lies between the markers is in both texts, and what is left over in the first is the
//! answers. Some templates refuse the skeleton, or render a tool's result from the call that the
//! marker has replaced, or within the answer. Only for those, each answer is taken to be what its message adds to the text.
//!
//! If neither way lines up, the conversation is refused rather than given a wrong loss mask.

use std::ops::Range;

use minijinja::{Value, context};

/// Stands for an answer. These are noncharacters, which Unicode reserves for such use.
pub(super) const ANSWER_MARKER: &str = "\u{fdd0}\u{fdd1}";
/// Stands for a tool's result.
const RESULT_MARKER: &str = "\u{fdd4}";
/// How many bytes at the end of the skeleton's text before an answer may be missing from the real
/// text. An answer's own opening, such as an empty block of reasoning, may differ in this way.
const MAX_OPENING_BYTES: usize = 32;
/// How much of the text after an answer is searched for to find the answer's end.
const CLOSING_BYTES: usize = 24;

/// Renders some messages, and then a generation prompt if the flag is set.
pub(super) trait Render: Fn(&[Value], bool) -> Result<String, String> {}

impl<F: Fn(&[Value], bool) -> Result<String, String>> Render for F {}

/// The bytes of `text` that each answer takes, without the token that ends it.
pub(super) fn by_skeleton(
    text: &str,
    messages: &[Value],
    is_answer: &[bool],
    render: impl Render,
) -> Option<Vec<Range<usize>>> {
    let mut marked_messages = messages.to_vec();
    let mut contents = Vec::new();
    for index in (0..messages.len()).filter(|&index| is_answer[index]) {
        marked_messages[index] = context! { role => "assistant", content => ANSWER_MARKER };
        contents.push(messages[index].get_attr("content").unwrap_or_default());
    }
    let skeleton = render(&marked_messages, false).ok()?;
    let mut answers = locate_answers(text, &skeleton, &contents)?;

    // Whatever the template puts between the generation prompt and the last answer, the model must
    // write too, so the last answer starts where that prompt ends.
    if let Some(last_index) = is_answer.iter().rposition(|&is_answer| is_answer)
        && let Some(last_span) = answers.last_mut()
        && let Some(prompt_len) = generation_prompt_len(&messages[..last_index], text, render)
    {
        last_span.start = last_span.start.min(prompt_len);
    }
    Some(answers)
}

/// Whether the template puts a tool's result inside what [`by_skeleton`] takes for an answer.
pub(super) fn has_results_within(
    messages: &[Value],
    is_answer: &[bool],
    render: impl Render,
) -> bool {
    let is_result = |message: &Value| {
        message
            .get_attr("role")
            .is_ok_and(|role| role.as_str() == Some("tool"))
    };
    if !messages.iter().any(is_result) {
        return false;
    }

    let mark = |message: &Value| {
        if is_result(message) {
            context! { content => RESULT_MARKER, ..message.clone() }
        } else {
            message.clone()
        }
    };
    let marked: Vec<Value> = messages.iter().map(mark).collect();
    let Ok(text) = render(&marked, false) else {
        return false;
    };
    let answers = by_skeleton(&text, &marked, is_answer, render).unwrap_or_default();
    answers
        .into_iter()
        .any(|answer| text[answer].contains(RESULT_MARKER))
}

/// The length of the prompt that generation would continue after `history`. It is `None` if the
/// template adds no generation prompt, or if the prompt is not how `text` starts.
fn generation_prompt_len(history: &[Value], text: &str, render: impl Render) -> Option<usize> {
    if history.is_empty() {
        return None;
    }
    let prompt = render(history, true).ok()?;
    let history_text = render(history, false).unwrap_or_default();
    let is_usable = text.starts_with(&prompt) && prompt.len() > history_text.len();
    is_usable.then_some(prompt.len())
}

/// The bytes of `text` that each answer takes, with the token that ends it.
pub(super) fn by_growth(
    text: &str,
    messages: &[Value],
    is_answer: &[bool],
    render: impl Render,
) -> Option<Vec<Range<usize>>> {
    let mut answers = Vec::new();
    let mut previous_end = 0;
    for index in (0..messages.len()).filter(|&index| is_answer[index]) {
        let prompt = render(&messages[..index], true).ok()?;
        let answered = render(&messages[..=index], false).ok()?;
        let start = answered.floor_char_boundary(common_prefix_len(&prompt, &answered));
        if prompt.len() - start > MAX_OPENING_BYTES {
            return None;
        }

        // Tools may be listed before the last question, so the answer is searched for, along with
        // the text just before it.
        let answer = answered[start..].trim_end();
        let lead_start = answered.floor_char_boundary(start.saturating_sub(CLOSING_BYTES));
        let lead = &answered[lead_start..start];
        // A last answer may end with another token than it does once more messages follow.
        let body =
            &answer[..answer.floor_char_boundary(answer.len().saturating_sub(CLOSING_BYTES / 2))];

        let search_start =
            text.floor_char_boundary(usize::saturating_sub(previous_end, lead.len()));
        let found =
            search_start + text[search_start..].find(&format!("{lead}{body}"))? + lead.len();
        previous_end = text.floor_char_boundary(found + common_prefix_len(&text[found..], answer));
        answers.push(found..previous_end);
    }
    Some(answers)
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
