//! Tokenizes a pair of answers as TRL does.
//!
//! The prompt is tokenized alone and with each answer. The tokens that all three texts start with are the prompt,
//! so a token that spans the border belongs to the answer.

use super::examples::ExampleEncoder;
use super::records::Record;
use super::shapes::RawPair;
use crate::Result;

pub(super) struct TokenizedPair {
    pub prompt: Vec<u32>,
    pub chosen: Vec<u32>,
    pub rejected: Vec<u32>,
}

impl TokenizedPair {
    fn from_texts([mut prompt, mut chosen, mut rejected]: [Vec<u32>; 3]) -> Self {
        let is_shared = |&at: &usize| {
            chosen.get(at) == Some(&prompt[at]) && rejected.get(at) == Some(&prompt[at])
        };
        let prompt_len = (0..prompt.len()).take_while(is_shared).count();
        prompt.truncate(prompt_len);
        Self {
            prompt,
            chosen: chosen.split_off(prompt_len),
            rejected: rejected.split_off(prompt_len),
        }
    }

    /// Keeps the first `seq_len` tokens of the prompt with either answer. Returns whether any were lost.
    pub(super) fn truncate(&mut self, seq_len: usize) -> bool {
        let room = seq_len.saturating_sub(self.prompt.len());
        let is_too_long = self.chosen.len().max(self.rejected.len()) > room;
        self.chosen.truncate(room);
        self.rejected.truncate(room);
        is_too_long
    }

    /// Whether each answer has a token that an earlier one predicts.
    pub(super) fn has_both_answers(&self) -> bool {
        self.chosen.len().min(self.rejected.len()) > usize::from(self.prompt.is_empty())
    }
}

impl ExampleEncoder<'_> {
    pub(super) fn encode_pair(&self, record: &Record) -> Result<TokenizedPair> {
        Self::check_size(record)?;
        let texts = match RawPair::of(record)? {
            RawPair::Plain {
                prompt,
                chosen,
                rejected,
            } => [
                self.encode_from_start(&prompt)?,
                self.encode_answered(&prompt, &chosen)?,
                self.encode_answered(&prompt, &rejected)?,
            ],
            RawPair::Conversations {
                prompt,
                chosen,
                rejected,
            } => {
                let template = self.template_for(record)?;
                let encode = |text: Result<String, String>| {
                    self.tokenizer
                        .encode(&text.map_err(|problem| record.error(problem))?)
                };
                [
                    encode(template.render_as_prompt(&prompt))?,
                    encode(template.render_whole(&chosen))?,
                    encode(template.render_whole(&rejected))?,
                ]
            }
        };
        Ok(TokenizedPair::from_texts(texts))
    }

    /// The tokens of `text`, after the start tokens unless it has them already.
    fn encode_from_start(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(text)?;
        if tokens.starts_with(&self.start_tokens) {
            return Ok(tokens);
        }
        Ok([self.start_tokens.as_slice(), &tokens].concat())
    }

    fn encode_answered(&self, prompt: &str, answer: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode_from_start(&[prompt, answer].concat())?;
        match self.end_of_text {
            Some(end) if answer.is_empty() || tokens.last() != Some(&end) => tokens.push(end),
            None if !answer.ends_with('\n') => tokens.extend(self.tokenizer.encode("\n")?),
            _ => {}
        }
        Ok(tokens)
    }
}
