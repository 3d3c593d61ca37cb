//! Replays the inputs from which the fuzzer starts, and those with which it has found a fault.

use std::fs;
use std::path::Path;

#[path = "../../fuzz/targets.rs"]
mod targets;

#[test]
fn good_inputs_are_read_and_bad_ones_are_refused() {
    let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/inputs");
    let mut surprises = Vec::new();
    for folder in fs::read_dir(inputs).unwrap() {
        let folder = folder.unwrap();
        let target = folder.file_name().into_string().unwrap();
        // `ashloom-store` replays these itself.
        if target == "checkpoint" {
            continue;
        }
        for file in fs::read_dir(folder.path()).unwrap() {
            let file = file.unwrap();
            let is_good = file.file_name().to_string_lossy().starts_with("good-");
            let result = targets::exercise(&target, &fs::read(file.path()).unwrap());
            if result.is_ok() != is_good {
                surprises.push(format!("{}: {result:?}", file.path().display()));
            }
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
}
