//! Tokenizes an example for supervised fine-tuning, and makes its loss mask.
//!
//! The loss covers only the answers: a completion or the assistant's messages, each with the token
//! that ends it, so that the model also learns when to stop. Where a chat template or the record
//! itself marks the answers, exactly the marked tokens are trained.

use std::ops::Range;

use super::files::DataFile;
use super::meter::{Meter, Watch};
use super::parallel_map::map_in_order;
use super::read_options::ReadOptions;
use super::records::{self, Record};
use super::shapes::{Example, KNOWN_FIELDS, RawExample};
use crate::tokenizer::chat::{ChatTemplate, Conversation};
use crate::{Result, Tokenizer};

/// An example is tokenized whole, which takes about a hundred times its size in memory.
const MAX_EXAMPLE_BYTES: usize = 8 << 20;

pub(super) struct ExampleEncoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub options: &'a ReadOptions,
    vocab_size: usize,
    has_template: bool,
    /// A missing or broken template is an error only once a conversation needs it.
    template: Result<ChatTemplate>,
    pub start_tokens: Vec<u32>,
    pub end_of_text: Option<u32>,
}

impl<'a> ExampleEncoder<'a> {
    pub(super) fn new(
        tokenizer: &'a Tokenizer,
        options: &'a ReadOptions,
        vocab_size: usize,
        end_of_text: Option<u32>,
    ) -> Result<Self> {
        let (start_tokens, _) = tokenizer.frame()?;
        Ok(Self {
            tokenizer,
            options,
            vocab_size,
            has_template: tokenizer.has_chat_template()?,
            template: tokenizer.chat_template(),
            start_tokens,
            end_of_text,
        })
    }

    /// Runs `encode` on the records in `files`, on all threads, and gives the results to `consume` in order.
    pub(super) fn encode_all<T: Send>(
        &self,
        files: &[DataFile],
        watch: &Watch,
        encode: fn(&Self, &Record) -> Result<T>,
        consume: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let meter = Meter::default();
        let mut update_progress = meter.progress_updater(files, watch);
        let mut all_records = records::open_all(files, &KNOWN_FIELDS, self.options.reading, &meter);
        let next_record = || {
            update_progress()?;
            all_records.next().transpose()
        };
        map_in_order(
            next_record,
            |record| record.bytes,
            |record| encode(self, &record),
            consume,
        )
    }

    pub(super) fn check_size(record: &Record) -> Result<()> {
        if record.bytes > MAX_EXAMPLE_BYTES {
            let limit = MAX_EXAMPLE_BYTES >> 20;
            return Err(record.error(format!(
                "is longer than the limit of {limit} MiB for one example; shorten it"
            )));
        }
        Ok(())
    }

    /// The chat template, which `record` needs.
    pub(super) fn template_for(&self, record: &Record) -> Result<&ChatTemplate> {
        let template = self.template.as_ref();
        template.map_err(|error| record.error(format!("is a conversation, and {error}")))
    }

    pub(super) fn encode(&self, record: &Record) -> Result<Example> {
        Self::check_size(record)?;
        match RawExample::of(record, self.options, self.has_template, self.vocab_size)? {
            RawExample::Completion { prompt, completion } => {
                self.encode_completion(&prompt, &completion)
            }
            RawExample::Conversation(conversation) => {
                self.encode_conversation(record, &conversation)
            }
            RawExample::Segments(segments) => self.encode_segments(&segments),
            RawExample::Tokenized(example) => Ok(example),
        }
    }

    /// As in axolotl, each segment is tokenized alone, and no token is added.
    fn encode_segments(&self, segments: &[(String, bool)]) -> Result<Example> {
        let mut tokens = Vec::new();
        let mut is_answer = Vec::new();
        for (text, is_trained) in segments {
            tokens.extend(self.tokenizer.encode(text)?);
            is_answer.resize(tokens.len(), *is_trained);
        }
        Ok(Example { tokens, is_answer })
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

    fn encode_conversation(&self, record: &Record, conversation: &Conversation) -> Result<Example> {
        let template = self.template_for(record)?;
        let conversation = template
            .render_with_answers(conversation)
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
            if !conversation.includes_ends
                && let Some(next_token) = next_token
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
