//! Text from a model, one token at a time.
//!
//! `decoder` has the loop that chooses tokens, and `ranks` loads the model for it. `single` continues one prompt, `prompts`
//! many, and `chat` holds a conversation.

mod chat;
mod decoder;
mod prompts;
mod ranks;
mod sampling;
mod single;

pub use chat::{ChatUser, chat};
pub use decoder::Completion;
pub(crate) use decoder::Decoder;
pub use prompts::{generate_each, read_prompts};
pub use sampling::Sampling;
pub use single::{generate, generate_with};
