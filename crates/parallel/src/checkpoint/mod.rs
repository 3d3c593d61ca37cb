//! A rank's tensors in a checkpoint. The files themselves are `ashloom-store`'s.
//!
//! To save, a rank takes a `Snapshot` that shares its buffers, and a thread streams that into the
//! rank's own files. To load, a rank reads the regions that its placements name, whichever layout wrote
//! them. Either way it uses no more memory than the budget, beyond its own tensors.

mod grow;
mod load;
mod names;
mod published_names;
mod reader;
mod rules;
mod save;
mod saver;
mod snapshot;
mod source;
mod stored;
mod writer;

pub(crate) use load::{load, load_first_values};
pub use names::{AVERAGE, LAYOUT, param_of_state};
pub use published_names::unwrapped;
pub use reader::WeightReader;
pub use rules::SplitRules;
pub use save::{Save, SaveReport};
pub(crate) use saver::Saver;
pub use source::{LoadRules, Weights};
