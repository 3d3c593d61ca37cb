//! Data parallelism, plain (DDP) or sharded (ZeRO, FSDP).
//!
//! A rank always stores and updates one window of each parameter. Without sharding that window is
//! all of it. The ZeRO stages differ only in how long all-gathered weights are kept (`gather.rs`),
//! and in how often gradients are reduce-scattered (`buckets.rs`, or `exact.rs` in an exact run):
//!
//! | ZeRO | Weights are all-gathered | Gradients are |
//! |---|---|---|
//! | 0 | never | all-reduced once a step |
//! | 1 | once a step | reduce-scattered once a step |
//! | 2 | once a step | reduce-scattered after each micro-batch |
//! | 3 | for each use | reduce-scattered after each micro-batch |
//!
//! The ranks in question are the `dp * cp` that hold a parameter. Under expert parallelism only every
//! `ep`-th of them holds the same experts, so experts travel in groups of their own.

mod buckets;
mod exact;
mod gather;
mod reduce;

pub(crate) use buckets::BUCKET_VALUES;
pub(crate) use gather::Gatherer;
pub(crate) use reduce::Reducer;
