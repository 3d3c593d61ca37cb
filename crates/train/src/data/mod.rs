//! What a model is trained on.
//!
//! A [`DataSource`] is a map-style dataset: a count, and a sample for each index. Files become one
//! in these steps:
//!
//! 1. `listing` turns the paths that the user names into files, each with its format.
//! 2. `records` reads any container as records, and `shapes` says what their fields stand for. From
//!    that, `opener` decides whether the files are a stream of tokens or examples for fine-tuning.
//! 3. Text is cut into pieces (`documents`), tokenized (`encoder`) and written as a token file
//!    (`megatron`). Examples are tokenized (`examples`) and packed into samples (`packer`), and pairs of
//!    answers become a sample each (`pair_encoder`, `pair_file`, `pair`). The result is kept in the `cache`.
//! 4. The result is mapped into memory and served by index (`tokens`, `packed`).
//!
//! During a run, `mixture` chooses the source of each sample, [`SampleOrder`] shuffles within that
//! source, and `prefetch` reads ahead on a thread.
//!
//! The samples of a global batch depend only on the data, the seed and how many samples were drawn
//! before, never on the layout. A run can therefore resume on any number of ranks.

mod cache;
mod data_source;
mod documents;
mod encoder;
mod examples;
mod files;
mod json_files;
mod listing;
mod mapped;
mod megatron;
mod meter;
mod mixture;
mod new_tokenizer;
mod numpy;
mod opener;
mod order;
mod packed;
mod packer;
mod pair;
mod pair_encoder;
mod pair_file;
mod parallel_map;
mod partial;
mod prefetch;
mod prepare;
mod preview;
mod questions;
mod read_options;
mod records;
mod saved_dataset;
mod sets;
mod shapes;
mod split;
mod token_file;
mod tokens;

pub use data_source::DataSource;
pub(crate) use meter::Watch;
pub(crate) use mixture::Position;
pub use new_tokenizer::train_tokenizer;
pub use order::SampleOrder;
pub use pair::preference_pair;
pub(crate) use pair::{IS_REJECTED, tokens_without_padding, trim_pairs};
pub(crate) use partial::PartialFile;
pub(crate) use prefetch::Prefetcher;
pub use prepare::{Preparation, Prepared, prepare};
#[doc(hidden)]
pub use preview::preview;
pub(crate) use questions::{Continuation, Question, QuestionSet, read_questions};
pub use sets::open;
pub(crate) use sets::{Data, OwnData};
