use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::{Buffer, Transfer};
use crate::storage::Sink;
use crate::{Budget, Location, Result};

/// Fills one part of a file while earlier ones are written.
pub(crate) struct WriteBehind {
    /// Before `sink`, so that transfers end before it is dropped.
    in_flight: VecDeque<Transfer<Arc<Buffer>>>,
    sink: Arc<dyn Sink>,
    location: Location,
    part_len: usize,
    most_parts: usize,
    part: Buffer,
    parts_started: usize,
}

impl WriteBehind {
    /// Creates a file of `len` bytes.
    pub(crate) fn create(location: Location, len: u64, budget: Budget) -> Result<Self> {
        let (part_len, most_parts) = budget.parts(&location)?;
        let part_len = part_len
            .min(usize::try_from(len).unwrap_or(usize::MAX))
            .max(1);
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
            most_parts,
            part: Buffer::with_capacity(part_len),
            parts_started: 0,
        })
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.part.len() == self.part_len {
                self.send_part().map_err(self.location.failed("write"))?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.part_len - self.part.len()));
            self.part.extend(now);
            bytes = later;
        }
        Ok(())
    }

    /// Writes the rest, makes the file durable, and returns how many bytes its buffers had.
    pub(crate) fn finish(self) -> Result<usize> {
        let Self {
            in_flight,
            sink,
            location,
            part_len,
            part,
            parts_started,
            ..
        } = self;
        let buffered = (in_flight.len() + 1) * part_len;
        let last = sink.write_part(
            parts_started,
            (parts_started * part_len) as u64,
            &Arc::new(part),
        );
        let earlier = in_flight
            .into_iter()
            .try_for_each(|transfer| transfer.wait().map(drop));
        earlier
            .and(last)
            .and_then(|()| sink.finish())
            .map_err(location.failed("write"))?;
        Ok(buffered)
    }

    fn send_part(&mut self) -> io::Result<()> {
        let part = Arc::new(std::mem::replace(&mut self.part, Buffer::with_capacity(0)));
        let (sink, index, offset) = (
            self.sink.clone(),
            self.parts_started,
            (self.parts_started * self.part_len) as u64,
        );
        self.in_flight.push_back(Transfer::start(move || {
            sink.write_part(index, offset, &part).map(|()| part)
        })?);
        self.parts_started += 1;

        let is_full = self.in_flight.len() == self.most_parts;
        let oldest = self
            .in_flight
            .pop_front_if(|_| is_full)
            .map(Transfer::wait)
            .transpose()?;
        self.part = oldest
            .and_then(Arc::into_inner)
            .unwrap_or_else(|| Buffer::with_capacity(self.part_len));
        self.part.resize(0);
        Ok(())
    }
}
