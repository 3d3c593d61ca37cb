//! The bytes of published tensors, through one open file at a time.

use std::ops::Range;

use super::tensor::StoredTensor;
use crate::stream::{Buffers, ReadAhead};
use crate::{Location, Result};

/// A tensor in one of the [`Files`].
pub(super) struct Stored {
    /// An index into `Files::locations`.
    pub file: usize,
    pub tensor: StoredTensor,
}

pub(super) struct Files {
    pub locations: Vec<Location>,
    buffers: Buffers,
    /// The file last read from, with its index.
    open: Option<(usize, ReadAhead)>,
}

impl Files {
    pub(super) fn new(locations: Vec<Location>, buffers: Buffers) -> Self {
        Self {
            locations,
            buffers,
            open: None,
        }
    }

    /// Gives `take` the `bytes` of a tensor, which count from its start, in pieces of `piece_len`. Each
    /// piece comes with its offset within `bytes`.
    pub(super) fn read(
        &mut self,
        stored: &Stored,
        bytes: Range<usize>,
        piece_len: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let start = stored.tensor.bytes.start;
        let mut file = self.take_file(stored.file)?;
        file.hint_read_ahead(start + bytes.end as u64, stored.tensor.bytes.end);

        let mut buffer = vec![0; piece_len.min(bytes.len())];
        for offset in (0..bytes.len()).step_by(piece_len) {
            let piece = &mut buffer[..piece_len.min(bytes.len() - offset)];
            file.read_at(start + (bytes.start + offset) as u64, piece)?;
            take(offset, piece);
        }
        self.open = Some((stored.file, file));
        Ok(())
    }

    /// Appends a few `bytes` of a tensor to `out`.
    pub(super) fn append(
        &mut self,
        stored: &Stored,
        bytes: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.read(stored, bytes, usize::MAX, |_, piece| {
            out.extend_from_slice(piece)
        })
    }

    /// Takes the open file if it is number `index`. Otherwise closes that file and opens this one.
    fn take_file(&mut self, index: usize) -> Result<ReadAhead> {
        if let Some((open_index, file)) = self.open.take()
            && open_index == index
        {
            return Ok(file);
        }
        ReadAhead::open(self.locations[index].clone(), &self.buffers)
    }
}
