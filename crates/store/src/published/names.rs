//! The names that transformers gives to the files of weights.

/// All the weights, in one file. It hides an index beside it.
pub const SINGLE_FILE: &str = "model.safetensors";
/// The list of the shards.
pub const INDEX: &str = "model.safetensors.index.json";

/// Each file of all weights, with the index that may stand in its place, in the order in which
/// transformers looks for them. The second pair is from `torch.save`.
pub const WEIGHT_FILES: [(&str, &str); 2] = [
    (SINGLE_FILE, INDEX),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
];

/// The name of shard `number` of `count`, counting from 1.
pub(super) fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

/// Whether `name` has the form of a shard's.
pub fn is_shard_name(name: &str) -> bool {
    name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors")
}

/// The settings of a PEFT adapter.
pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
/// The files that may hold a PEFT adapter's weights, in the order in which PEFT looks for them.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
