//! Turns tokens into text as they come.

use super::Tokenizer;
use crate::error::Result;

/// Decodes token by token. A token's text can depend on those before it, and a character can span several.
pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens whose text was given out, then those held back.
    tokens: Vec<u32>,
    given: usize,
}

impl<'a> TextStream<'a> {
    /// More tokens than one character has, so that bytes which never form one are not held back for ever.
    const MOST_HELD: usize = 8;

    pub(crate) fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let tokens = prompt[prompt.len().saturating_sub(Self::MOST_HELD)..].to_vec();
        Self {
            tokenizer,
            given: tokens.len(),
            tokens,
        }
    }

    /// The text that `token` completes, which may be none.
    pub(crate) fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let old_text = self.tokenizer.decode(&self.tokens[..self.given])?;
        let new_text = self.tokenizer.decode(&self.tokens)?;

        let ends_within_character = new_text.ends_with(char::REPLACEMENT_CHARACTER);
        if ends_within_character && self.tokens.len() - self.given < Self::MOST_HELD {
            return Ok(String::new());
        }
        let piece = match new_text.strip_prefix(&old_text) {
            Some(piece) => piece.to_owned(),
            None => self.tokenizer.decode(&self.tokens[self.given..])?,
        };
        self.tokens.drain(..self.given);
        self.given = self.tokens.len();
        Ok(piece)
    }
}

#[test]
fn streamed_pieces_never_split_a_character() {
    let tokenizer = Tokenizer::bytes();
    let mut stream = TextStream::after(&tokenizer, &tokenizer.encode("日本語").unwrap());
    let pieces: Vec<_> = tokenizer
        .encode("é🦀a")
        .unwrap()
        .into_iter()
        .map(|token| stream.push(token).unwrap())
        .collect();
    assert_eq!(pieces, ["", "é", "", "", "", "🦀", "a"]);
}
