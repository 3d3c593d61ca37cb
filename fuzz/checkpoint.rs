//! Fuzzes the parsers of manifests and safetensors headers: `cargo fuzz run checkpoint fuzz/corpus fuzz/seeds`.
//!
//! An input is a manifest on one line, and then the bytes of every file that it names.
#![no_main]

mod harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (manifest, shard) = input.split_at(
        input
            .iter()
            .position(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1),
    );
    harness::exercise(manifest, shard);
});
