//! Sequential reading and writing over a [`Storage`](crate::storage::Storage), overlapped with the
//! caller's work and within a fixed number of buffers.

mod read_ahead;
mod transfer;
mod write_behind;

pub(crate) use read_ahead::{Buffers, HEADER_FETCH, ReadAhead};
pub(crate) use write_behind::WriteBehind;
