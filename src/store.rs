//! Ashloom's checkpoint format, and the streaming of tensors to and from storage within a memory budget.
//!
//! A checkpoint is a folder of safetensors files and a [`Manifest`], written last. Each writer streams the pieces
//! that the manifest's rules give it ([`write_shard`]). A reader asks for any [`Region`] of any tensor
//! ([`Checkpoint::read`]), whatever the rules were, and a Hugging Face folder answers the same request
//! ([`Published::read`]).
//!
//! ```
//! use ashloom::store::*;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let location = Location::from(folder.path());
//! let budget = Budget::default();
//!
//! // Writers 0 and 1 each hold half of the columns.
//! let mut manifest = Manifest::default();
//! let split = SplitRule::whole(0).in_parts(1, 1, 2, 1);
//! let table = TensorRecord::new(Dtype::F32, vec![3, 4], split);
//! manifest.tensors.insert("table".into(), table);
//! manifest.metadata.insert("epoch".into(), 7.into());
//!
//! for writer in 0..2 {
//!     let fill = |_: &str, _: &Region, values: &mut [f32]| {
//!         values.fill(writer as f32);
//!         Ok::<_, Error>(())
//!     };
//!     let written = write_shard(&location, &manifest, writer, budget, fill)?;
//!     manifest.files.extend(written.files);
//! }
//! manifest.commit(&location)?;
//!
//! let mut row = [0.0; 4];
//! let mut checkpoint = Checkpoint::open(location, budget)?;
//! checkpoint.read("table", &Region::new([2..3, 0..4]), &mut row)?;
//! assert_eq!(row, [0.0, 0.0, 1.0, 1.0]);
//! # Ok::<(), Error>(())
//! ```

pub use ashloom_store::{
    Base, Budget, Checkpoint, Dtype, Error, FileRecord, Location, Manifest, Published, Region,
    Result, SplitRule, TensorRecord, Written, storage, write_shard,
};
