//! Tests through the public API and the `ashloom` command. They are one binary, since each links all of Burn.

mod adapters;
mod attention;
mod average;
mod bench;
mod command;
mod common;
mod context_parallel;
mod convert;
mod corpus;
mod crashes;
#[cfg(all(feature = "nccl", target_os = "linux"))]
mod cuda;
#[allow(dead_code)]
#[path = "../../examples/custom_model.rs"]
mod custom_model;
mod embedding_ids;
mod engine;
mod exact;
mod experts;
mod fine_tuning;
mod fuzzed;
#[allow(dead_code)]
#[path = "../../examples/gated_llama.rs"]
mod gated_llama;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod heads;
mod hooks;
#[cfg(feature = "hub")]
mod hub;
mod language;
mod layouts;
mod linear_attention;
mod mixtures;
#[cfg(feature = "mpi")]
mod mpi;
mod objectives;
mod ordered_messages;
mod outputs;
mod pitfalls;
mod planner;
mod precision;
mod prompts;
mod published;
mod questions;
mod records;
mod reference;
mod refusals;
mod release;
mod resume;
#[cfg(feature = "s3")]
mod s3;
mod safekeeping;
mod silent_mistakes;
mod simulated_disk;
mod text_tools;
mod trainer;
mod validation;
mod weights;
