//! Writing a file through a few buffers.
//!
//! The file is cut into parts of equal length. The caller fills one part while earlier parts are
//! written in the background. Once the budget's number of parts is in flight, the caller waits for
//! the oldest and reuses its buffer.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::transfer::Transfer;
use crate::storage::{Buffer, Sink};
use crate::{Budget, Location, Result};

/// Fills one part of a file while earlier ones are written.
pub(crate) struct WriteBehind {
    /// Declared before `sink`, so that the transfers end before the sink is dropped.
    in_flight: VecDeque<Transfer<Arc<Buffer>>>,
    sink: Arc<dyn Sink>,
    location: Location,
    part_len: usize,
    most_parts: usize,
    /// The part that is being filled.
    part: Buffer,
    parts_started: usize,
}

impl WriteBehind {
    /// Creates a file of `len` bytes.
    pub(crate) fn create(location: Location, len: u64, budget: Budget) -> Result<Self> {
        let parts = budget.write_parts(&location)?;
        let file_len = usize::try_from(len).unwrap_or(usize::MAX);
        let part_len = parts.len.min(file_len).max(1);
        let sink = location
            .storage()
            .create(location.path(), len)
            .map_err(location.failed("create"))?
            .into();
        Ok(Self {
            in_flight: VecDeque::new(),
            sink,
            location,
            part_len,
            most_parts: parts.most_in_memory,
            part: Buffer::with_capacity(part_len),
            parts_started: 0,
        })
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.part.len() == self.part_len {
                self.send_part().map_err(self.location.failed("write"))?;
            }
            let room = self.part_len - self.part.len();
            let (fitting, rest) = bytes.split_at(bytes.len().min(room));
            self.part.extend(fitting);
            bytes = rest;
        }
        Ok(())
    }

    /// Writes the rest, makes the file durable, and returns how many bytes its buffers had.
    pub(crate) fn finish(self) -> Result<usize> {
        let buffered_bytes = (self.in_flight.len() + 1) * self.part_len;
        let failed = |error| self.location.failed("write")(error);

        // The last part is written on this thread, while the earlier parts finish on theirs.
        let index = self.parts_started;
        let offset = (index * self.part_len) as u64;
        let last_written = self.sink.write_part(index, offset, &Arc::new(self.part));
        for transfer in self.in_flight {
            transfer.wait().map_err(failed)?;
        }
        last_written.map_err(failed)?;

        self.sink.finish().map_err(failed)?;
        Ok(buffered_bytes)
    }

    /// Starts writing the full part in the background, and puts an empty buffer in its place.
    fn send_part(&mut self) -> io::Result<()> {
        let part = Arc::new(std::mem::replace(&mut self.part, Buffer::with_capacity(0)));
        let sink = self.sink.clone();
        let index = self.parts_started;
        let offset = (index * self.part_len) as u64;
        let transfer = Transfer::start(move || {
            sink.write_part(index, offset, &part)?;
            Ok(part)
        })?;
        self.in_flight.push_back(transfer);
        self.parts_started += 1;

        let mut reusable = None;
        if self.in_flight.len() == self.most_parts
            && let Some(oldest) = self.in_flight.pop_front()
        {
            // The storage may still hold a reference to the buffer, and then a new one is needed.
            reusable = Arc::into_inner(oldest.wait()?);
        }
        self.part = reusable.unwrap_or_else(|| Buffer::with_capacity(self.part_len));
        self.part.resize(0);
        Ok(())
    }
}
