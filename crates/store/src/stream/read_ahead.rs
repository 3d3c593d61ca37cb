use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::buffer::PAGE;
use super::{Buffer, Transfer};
use crate::storage::Source;
use crate::{Budget, Error, Location, Result};

/// Transfers under way, besides the buffer being read.
const AHEAD: usize = 3;
/// Less than this is not worth a request of its own, where the next bytes may be wanted too.
const LEAST_FETCH: u64 = 256 << 10;
/// Enough for most headers to come with the first request.
pub(crate) const HEADER_FETCH: u64 = 64 << 10;

/// The buffers of one reader, which pass from file to file. Allocating them anew, between the tensors being filled,
/// would leave holes in the heap that grow with the model.
#[derive(Clone)]
pub(crate) struct Buffers {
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

    pub(crate) fn chunk(&self) -> usize {
        self.chunk
    }

    /// A buffer of `len` bytes, with room for a small fetch or for a whole chunk.
    fn take(&self, len: usize) -> Buffer {
        let spare = self
            .spare
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop()
            .filter(|spare| spare.capacity() >= len);
        let mut buffer = spare.unwrap_or_else(|| {
            Buffer::with_capacity(if len as u64 <= HEADER_FETCH {
                len
            } else {
                self.chunk
            })
        });
        buffer.resize(len);
        buffer
    }

    fn give_back(&self, buffer: Buffer) {
        self.spare
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(buffer);
    }
}

/// Reads a file through a few buffers, fetching further ahead the longer reading stays in order.
pub(crate) struct ReadAhead {
    ahead: VecDeque<(Range<u64>, Transfer<Buffer>)>,
    source: Arc<dyn Source>,
    location: Location,
    buffers: Buffers,
    /// With its offset in the file.
    current: Option<(u64, Buffer)>,
    /// Where reading last jumped to.
    in_order_from: u64,
    /// The bytes up to the first are sure to be read; those from the second on are not wanted.
    expected: (u64, u64),
}

impl ReadAhead {
    pub(crate) fn open(location: Location, buffers: &Buffers) -> Result<Self> {
        let source =
            location
                .storage()
                .open(location.path())
                .map_err(|error| match error.kind() {
                    ErrorKind::NotFound | ErrorKind::NotADirectory => {
                        Error::damaged(&location.describe(), "it is missing")
                    }
                    _ => location.failed("open")(error),
                })?;
        let (source, buffers) = (source.into(), buffers.clone());
        Ok(Self {
            ahead: VecDeque::new(),
            source,
            location,
            buffers,
            current: None,
            in_order_from: 0,
            expected: (0, 0),
        })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.location.describe()
    }

    pub(crate) fn len(&self) -> u64 {
        self.source.size()
    }

    /// Says that reading will surely go on to `sure`, and perhaps to `limit`.
    pub(crate) fn expect(&mut self, sure: u64, limit: u64) {
        self.expected = (sure, limit);
    }

    pub(crate) fn read_at(&mut self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let (end, too_short) = (offset + out.len() as u64, |file: &Self| {
            Error::damaged(&file.path(), "it ends too early")
        });
        if end > self.len() {
            return Err(too_short(self));
        }
        while !out.is_empty() {
            match &self.current {
                Some((start, buffer))
                    if (*start..start + buffer.len() as u64).contains(&offset) =>
                {
                    let available = &buffer[(offset - start) as usize..];
                    let (now, later) = out.split_at_mut(out.len().min(available.len()));
                    now.copy_from_slice(&available[..now.len()]);
                    (offset, out) = (offset + now.len() as u64, later);
                }
                _ => self
                    .advance(offset, end)
                    .map_err(|error| match error.kind() {
                        ErrorKind::UnexpectedEof => too_short(self),
                        _ => self.location.failed("read")(error),
                    })?,
            }
        }
        Ok(())
    }

    /// Gives back all buffers.
    pub(crate) fn release(&mut self) {
        self.current
            .take()
            .into_iter()
            .for_each(|(_, buffer)| self.buffers.give_back(buffer));
        self.drop_ahead_until(u64::MAX);
    }

    /// Drops the transfers before the one that holds `offset`, or all if none does.
    fn drop_ahead_until(&mut self, offset: u64) {
        while let Some((_, unwanted)) = self
            .ahead
            .pop_front_if(|(range, _)| !range.contains(&offset))
        {
            unwanted
                .wait()
                .into_iter()
                .for_each(|buffer| self.buffers.give_back(buffer));
        }
    }

    /// Makes the buffer that holds `offset` current, for a read that goes on to `end`.
    fn advance(&mut self, offset: u64, end: u64) -> io::Result<()> {
        let previous = self.current.take();
        let follows = previous.as_ref().is_some_and(|(start, buffer)| {
            (0..LEAST_FETCH).contains(&offset.wrapping_sub(start + buffer.len() as u64))
        });
        previous
            .into_iter()
            .for_each(|(_, buffer)| self.buffers.give_back(buffer));
        self.drop_ahead_until(offset);
        if self.ahead.is_empty() && !follows {
            self.in_order_from = offset;
        }

        let (sure, limit) = (
            self.expected.0.max(end),
            self.expected.1.max(end).min(self.len()),
        );
        let horizon = sure
            .max(offset + LEAST_FETCH.max(offset - self.in_order_from.min(offset)))
            .min(limit);
        let mut next = self
            .ahead
            .back()
            .map_or(offset - offset % PAGE as u64, |(range, _)| range.end);
        while next < horizon && self.ahead.len() <= AHEAD {
            let range = next..(next + self.buffers.chunk as u64)
                .min(horizon.next_multiple_of(PAGE as u64))
                .min(self.len());
            let (source, start, len) = (
                self.source.clone(),
                range.start,
                (range.end - range.start) as usize,
            );
            let mut buffer = self.buffers.take(len);
            if self.ahead.is_empty() && range.end >= horizon {
                // All that is wanted, so there is nothing to overlap with.
                self.current = Some((start, source.read_at(start, &mut buffer).map(|()| buffer)?));
                return Ok(());
            }
            next = range.end;
            self.ahead.push_back((
                range,
                Transfer::start(move || source.read_at(start, &mut buffer).map(|()| buffer))?,
            ));
        }
        let (range, transfer) = self.ahead.pop_front().ok_or(ErrorKind::UnexpectedEof)?;
        self.current = Some((range.start, transfer.wait()?));
        Ok(())
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.release();
    }
}
