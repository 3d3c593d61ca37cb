//! Entries: the tensors of the shard files.
//!
//! Which entries exist, and what they are named, follows from the manifest alone. So writers and
//! readers agree on the entries without any index.

use std::ops::Range;

use crate::manifest::{Manifest, TensorRecord};
use crate::region::Region;

/// Consecutive values of one part of a tensor, stored as one tensor of a safetensors file.
pub(crate) struct Entry<'a> {
    /// The name of the whole tensor.
    pub name: &'a str,
    pub tensor: &'a TensorRecord,
    pub part: usize,
    /// Which of the part's values, in row-major order.
    pub range: Range<usize>,
}

impl Entry<'_> {
    /// The entry's name within its file.
    pub(crate) fn key(&self) -> String {
        if self.is_whole_tensor() {
            self.name.to_owned()
        } else {
            format!("{}@{}:{}", self.name, self.part, self.range.start)
        }
    }

    /// The entry's shape within its file.
    pub(crate) fn shape(&self) -> Vec<usize> {
        if self.is_whole_tensor() {
            self.tensor.shape.clone()
        } else {
            vec![self.range.len()]
        }
    }

    /// Where the entry's values lie in the whole tensor.
    pub(crate) fn region(&self) -> Region {
        let part = self.tensor.split.part(&self.tensor.shape, self.part);
        part.narrow(self.range.clone())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.range.len() * self.tensor.dtype.size()
    }

    /// An uncut tensor keeps its name and shape, so that any safetensors reader can use it.
    fn is_whole_tensor(&self) -> bool {
        let tensor_len: usize = self.tensor.shape.iter().product();
        self.tensor.split.is_whole() && self.range.len() == tensor_len
    }
}

/// The entries that `writer` writes, in the order of its files.
pub(crate) fn entries_of(manifest: &Manifest, writer: usize) -> impl Iterator<Item = Entry<'_>> {
    manifest.tensors.iter().flat_map(move |(name, tensor)| {
        let pieces = tensor.split.pieces_of(&tensor.shape, writer);
        pieces.flat_map(move |piece| {
            let windows = piece.region.windows(manifest.entry_values);
            windows.map(move |window| Entry {
                name,
                tensor,
                part: piece.part,
                range: window.window(),
            })
        })
    })
}
