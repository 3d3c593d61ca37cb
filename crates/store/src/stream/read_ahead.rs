//! Reading a file through a few buffers.
//!
//! Direct I/O and object stores have no read-ahead of their own. So bytes are copied out of a
//! *current* buffer while up to three later ranges of the file are fetched in the background. The
//! longer reading stays in order, the further ahead is fetched; a jump starts again with a small
//! fetch. Every fetch starts at a page boundary, as direct I/O requires.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::transfer::Transfer;
use crate::storage::{Buffer, PAGE, Source};
use crate::{Budget, Error, Location, Result};

/// Fetches under way, besides the buffer being read.
const AHEAD: usize = 3;
/// Less than this is not worth a request of its own, where the next bytes may be wanted too.
const LEAST_FETCH: u64 = 256 << 10;
/// Enough for most headers to come with the first request.
pub(crate) const HEADER_FETCH: u64 = 64 << 10;

/// The buffers of one reader, which pass from file to file. Allocating them anew, between the
/// tensors being filled, would leave holes in the heap that grow with the model.
#[derive(Clone)]
pub(crate) struct Buffers {
    /// The most bytes in one buffer.
    chunk: usize,
    spare: Arc<Mutex<Vec<Buffer>>>,
}

impl Buffers {
    pub(crate) fn new(budget: Budget) -> Self {
        Self {
            chunk: budget.chunk(),
            spare: Arc::default(),
        }
    }

    /// A buffer of `len` bytes, with room for a small fetch or for a whole chunk.
    fn take(&self, len: usize) -> Buffer {
        let spare = self.spare().pop().filter(|spare| spare.capacity() >= len);
        let mut buffer = match spare {
            Some(spare) => spare,
            None if len as u64 <= HEADER_FETCH => Buffer::with_capacity(len),
            None => Buffer::with_capacity(self.chunk),
        };
        buffer.resize(len);
        buffer
    }

    fn give_back(&self, buffer: Buffer) {
        self.spare().push(buffer);
    }

    fn spare(&self) -> MutexGuard<'_, Vec<Buffer>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A range of the file that is being read in the background.
struct Fetch {
    range: Range<u64>,
    transfer: Transfer<Buffer>,
}

/// A range of the file that is in memory.
struct Fetched {
    range: Range<u64>,
    buffer: Buffer,
}

pub(crate) struct ReadAhead {
    /// Consecutive ranges, in the file's order.
    ahead: VecDeque<Fetch>,
    source: Arc<dyn Source>,
    location: Location,
    buffers: Buffers,
    current: Option<Fetched>,
    /// Where reading last jumped to.
    in_order_from: u64,
    /// The bytes before this offset are sure to be read.
    sure_end: u64,
    /// The bytes from this offset on are not wanted.
    wanted_end: u64,
}

impl ReadAhead {
    pub(crate) fn open(location: Location, buffers: &Buffers) -> Result<Self> {
        let opened = location.storage().open(location.path());
        let source = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                Error::damaged(&location.describe(), "it is missing")
            }
            _ => location.failed("open")(error),
        })?;
        Ok(Self {
            ahead: VecDeque::new(),
            source: source.into(),
            location,
            buffers: buffers.clone(),
            current: None,
            in_order_from: 0,
            sure_end: 0,
            wanted_end: 0,
        })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.location.describe()
    }

    pub(crate) fn len(&self) -> u64 {
        self.source.size()
    }

    /// Says that reading will surely go on to `sure_end`, and perhaps to `wanted_end`.
    pub(crate) fn hint_read_ahead(&mut self, sure_end: u64, wanted_end: u64) {
        self.sure_end = sure_end;
        self.wanted_end = wanted_end;
    }

    pub(crate) fn read_at(&mut self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let end = offset + out.len() as u64;
        if end > self.len() {
            return Err(self.too_short());
        }
        while !out.is_empty() {
            match &self.current {
                Some(current) if current.range.contains(&offset) => {
                    let available = &current.buffer[(offset - current.range.start) as usize..];
                    let count = out.len().min(available.len());
                    let (bytes, rest) = out.split_at_mut(count);
                    bytes.copy_from_slice(&available[..count]);
                    offset += count as u64;
                    out = rest;
                }
                _ => {
                    let fetched = self.fetch(offset, end);
                    self.current = Some(fetched.map_err(|error| self.read_failed(error))?);
                }
            }
        }
        Ok(())
    }

    /// Gives back all buffers.
    pub(crate) fn release(&mut self) {
        if let Some(current) = self.current.take() {
            self.buffers.give_back(current.buffer);
        }
        self.drop_ahead_until(u64::MAX);
    }

    /// Gives back the current buffer and returns the one that holds `offset`, for a read that goes
    /// on to `end`. Starts fetching the ranges after it.
    fn fetch(&mut self, offset: u64, end: u64) -> io::Result<Fetched> {
        // A short skip forward still counts as reading in order.
        let mut is_in_order = false;
        if let Some(previous) = self.current.take() {
            let previous_end = previous.range.end;
            is_in_order = (previous_end..previous_end + LEAST_FETCH).contains(&offset);
            self.buffers.give_back(previous.buffer);
        }
        self.drop_ahead_until(offset);
        if self.ahead.is_empty() && !is_in_order {
            self.in_order_from = offset;
        }

        let horizon = self.horizon(offset, end);
        let fetch_end = horizon.next_multiple_of(PAGE as u64).min(self.len());
        let mut start = match self.ahead.back() {
            Some(last) => last.range.end,
            None => offset - offset % PAGE as u64,
        };
        while start < horizon && self.ahead.len() <= AHEAD {
            let range = start..fetch_end.min(start + self.buffers.chunk as u64);
            let mut buffer = self.buffers.take((range.end - range.start) as usize);
            if self.ahead.is_empty() && range.end >= horizon {
                // This range is all that is wanted, so a thread would have nothing to overlap with.
                self.source.read_at(start, &mut buffer)?;
                return Ok(Fetched { range, buffer });
            }

            let source = self.source.clone();
            let transfer = Transfer::start(move || {
                source.read_at(start, &mut buffer)?;
                Ok(buffer)
            })?;
            start = range.end;
            self.ahead.push_back(Fetch { range, transfer });
        }

        let first = self.ahead.pop_front().ok_or(ErrorKind::UnexpectedEof)?;
        Ok(Fetched {
            range: first.range,
            buffer: first.transfer.wait()?,
        })
    }

    /// How far to fetch for a read of `offset..end`: all that is sure to be read, and on
    /// speculation as many bytes as have been read in order so far.
    fn horizon(&self, offset: u64, end: u64) -> u64 {
        let sure_end = self.sure_end.max(end);
        let wanted_end = self.wanted_end.max(end).min(self.len());
        let read_in_order = offset.saturating_sub(self.in_order_from);
        let speculative_end = offset + read_in_order.max(LEAST_FETCH);
        sure_end.max(speculative_end).min(wanted_end)
    }

    /// Drops the fetches before the one that holds `offset`, or all if none does.
    fn drop_ahead_until(&mut self, offset: u64) {
        let is_unwanted = |fetch: &mut Fetch| !fetch.range.contains(&offset);
        while let Some(unwanted) = self.ahead.pop_front_if(is_unwanted) {
            if let Ok(buffer) = unwanted.transfer.wait() {
                self.buffers.give_back(buffer);
            }
        }
    }

    fn read_failed(&self, error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::UnexpectedEof => self.too_short(),
            _ => self.location.failed("read")(error),
        }
    }

    fn too_short(&self) -> Error {
        Error::damaged(&self.path(), "it ends too early")
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.release();
    }
}
