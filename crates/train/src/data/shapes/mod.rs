//! From a record, whatever its container, to a document, an example or token ids.
//!
//! The shapes are those that TRL, axolotl and LLaMA-Factory document. A record's fields decide its
//! shape, in the order of `detect`, unless the user states one. The first record of a source decides
//! what the whole source holds.

mod conversation;
mod detect;
mod example;
mod pair;

pub(super) use detect::{Contents, KNOWN_FIELDS, is_known_shape};
pub(super) use example::{Example, RawExample, token_ids};
pub(super) use pair::RawPair;
