//! A conversation with a model, through its chat template.
//!
//! Each turn renders the whole conversation again, since a template may rewrite earlier turns. The KV cache is kept
//! whenever the new tokens go on from those that the model has read.

use std::ops::ControlFlow;
use std::time::Duration;

use ashloom_parallel::{Engine, Job};

use super::decoder::Decoder;
use super::ranks::{OnFirstRank, on_each_rank};
use super::sampling::Sampling;
use crate::progress::say;
use crate::tokenizer::chat::ChatTemplate;
use crate::{ModelSource, Result, RunConfig};

/// How long the other ranks wait for the first, which waits for the user.
const PATIENCE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The user's side of a conversation. Only rank 0 calls it.
pub trait ChatUser: Send {
    /// The user's next message, or `None` to end the conversation.
    fn next_message(&mut self) -> Result<Option<String>>;

    /// Shows a new piece of the answer. Breaking off ends that answer.
    fn show(&mut self, piece: &str) -> ControlFlow<()>;

    /// The answer is complete.
    fn end_answer(&mut self);
}

/// Answers the messages of `user` until there are no more, after a `system` prompt if there is one.
pub fn chat(
    source: &ModelSource,
    config: &RunConfig,
    system: Option<&str>,
    sampling: &Sampling,
    user: &mut dyn ChatUser,
) -> Result<()> {
    let source = source.configured(config)?;
    let sampling = Sampling {
        chat: true,
        ..sampling.clone()
    };
    let decoder = Decoder::new(&source, config, sampling)?;
    let chat = Chat {
        template: decoder.tokenizer.chat_template()?,
        decoder,
        system,
        window: source.context_len,
    };
    // A template that refuses a system prompt does so before the user has typed anything.
    chat.encode(&["Hello".to_owned()])?;

    Job::current()?.set_deadline(PATIENCE);
    let user = OnFirstRank::new(user);
    on_each_rank(&source, config, |engine| chat.hold(engine, &user))
}

struct Chat<'a> {
    decoder: Decoder,
    template: ChatTemplate,
    system: Option<&'a str>,
    /// The most tokens that the model sees.
    window: usize,
}

impl Chat<'_> {
    fn hold(&self, engine: &Engine, user: &OnFirstRank<&mut dyn ChatUser>) -> Result<()> {
        // The user's messages and the model's answers, in turn.
        let mut turns = Vec::new();
        let mut generation = engine.generation(self.window);
        for number in 0.. {
            let typed = user
                .with(engine, |user| user.next_message())
                .transpose()?
                .flatten();
            let Some(message) = engine.exchange("the next message", typed)?.swap_remove(0) else {
                break;
            };
            turns.push(message);
            let prompt = self.encode_what_fits(engine, &mut turns)?;

            // A program's own model may read its prompt in both directions, and so needs all of it at once.
            let read = generation.tokens();
            let goes_on = prompt.len() > read.len() && prompt.starts_with(read);
            if !goes_on || engine.model().has_own_code() {
                generation = engine.generation(self.window);
            }
            let unread = &prompt[generation.tokens().len()..];

            let show = |piece: &str| {
                let shown = user.with(engine, |user| user.show(piece));
                shown.unwrap_or(ControlFlow::Continue(()))
            };
            let answer =
                self.decoder
                    .continue_one(engine, &mut generation, number, unread, show)?;
            user.with(engine, |user| user.end_answer());
            turns.push(answer.text);
        }
        Ok(())
    }

    /// Drops the oldest questions with their answers until there is room for an answer. The system prompt stays.
    fn encode_what_fits(&self, engine: &Engine, turns: &mut Vec<String>) -> Result<Vec<u32>> {
        let room = self.window - self.decoder.sampling.max_tokens.min(self.window / 2);
        let turns_before = turns.len();
        let mut tokens = self.encode(turns)?;
        while tokens.len() > room && turns.len() > 1 {
            turns.drain(..2);
            tokens = self.encode(turns)?;
        }

        if turns.len() < turns_before && engine.rank() == 0 {
            say(&format!(
                "the model sees {} tokens, so it forgets the oldest turns",
                self.window
            ));
        }
        Ok(tokens)
    }

    fn encode(&self, turns: &[String]) -> Result<Vec<u32>> {
        let mut messages = Vec::from_iter(self.system.map(|text| ("system", text)));
        let roles = ["user", "assistant"].into_iter().cycle();
        messages.extend(roles.zip(turns.iter().map(String::as_str)));
        self.decoder
            .tokenizer
            .encode(&self.template.prompt(&messages)?)
    }
}
