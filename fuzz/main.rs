//! libFuzzer's entry point. `FUZZ_TARGET` chooses the parser, so that Burn is linked once for all of them.
#![no_main]

mod checkpoint;
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<String> =
    LazyLock::new(|| std::env::var("FUZZ_TARGET").expect("start this through fuzz/run"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Any refusal is fine. Only a panic, a hang or a large allocation is a fault.
    if *TARGET == "checkpoint" {
        checkpoint::exercise_joined(input);
    } else {
        let _ = targets::exercise(&TARGET, input);
    }
});
