//! The names that transformers gives to the files of weights.

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The name of shard `number` of `count`, counting from 1.
pub(super) fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}
