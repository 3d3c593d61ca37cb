//! Data parallelism, plain or sharded (ZeRO).
//!
//! A rank always stores and updates one window of each parameter; without sharding that window is all of it. The
//! stages differ only in how long gathered weights are kept, and in how often gradients are reduced.

mod gather;
mod reduce;

pub(crate) use gather::Gatherer;
pub(crate) use reduce::{BUCKET_VALUES, Reducer};
