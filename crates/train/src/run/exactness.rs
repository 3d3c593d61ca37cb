//! What the bits of an exact run depend on, besides the settings that decide any run's numbers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

use ashloom_core::engine::Cpu;
use ashloom_parallel::Precision;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result, RunConfig};

/// Each condition in words, by its name in messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Exactness(BTreeMap<String, String>);

impl Exactness {
    /// `None` unless the run is exact.
    pub(crate) fn of(config: &RunConfig) -> Result<Option<Self>> {
        let RunConfig { run, parallel, .. } = config;
        if !run.exact {
            return Ok(None);
        }

        let mut device = run.device.visible()?.swap_remove(0);
        if run.device.is_cpu() && run.precision == Precision::Bf16 && Cpu::best().has_bf16() {
            device += " and bf16 instructions";
        }
        let mut conditions = vec![
            ("the device", device),
            ("the build", build()?),
            ("parallel.tp", parallel.tp.to_string()),
            ("parallel.cp", parallel.cp.to_string()),
        ];
        if parallel.tp > 1 {
            conditions.push((
                "parallel.sequence_parallel",
                parallel.sequence_parallel.to_string(),
            ));
            conditions.push(("parallel.split_axes", format!("{:?}", parallel.split_axes)));
        }
        if !run.device.is_cpu() {
            let mut disabled: Vec<&str> = run
                .disabled_fast_paths
                .iter()
                .map(|path| path.name())
                .collect();
            // A transport changes no bit.
            disabled.retain(|&name| name != "nccl");
            disabled.sort_unstable();
            conditions.push(("run.disabled_fast_paths", format!("{disabled:?}")));
        }
        Ok(Some(Self(
            conditions
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
        )))
    }

    /// The differences between the conditions of two runs, in words.
    pub(crate) fn changes(old: Option<&Self>, new: Option<&Self>) -> Vec<String> {
        let (Some(old), Some(new)) = (old, new) else {
            let change = format!("run.exact was {} and is {}", old.is_some(), new.is_some());
            return Vec::from_iter((old != new).then_some(change));
        };
        let mut changes = Vec::new();
        for (name, value) in &new.0 {
            if let Some(earlier) = old.0.get(name).filter(|&earlier| earlier != value) {
                changes.push(format!(
                    "{name}, on which an exact run's bits depend, was {earlier} and is {value}"
                ));
            }
        }
        changes
    }
}

/// The version, and a checksum of the running program, which also holds the code of a user's own model.
fn build() -> Result<String> {
    // Linux's name for the program stays valid when its file is replaced.
    let path = match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => {
            std::env::current_exe().map_err(Error::io("find", "the running program".as_ref()))?
        }
    };
    let file = File::open(&path).map_err(Error::io("read", &path))?;
    let mut file = BufReader::with_capacity(1 << 18, file);
    let mut hasher = Xxh3::new();
    loop {
        let bytes = file.fill_buf().map_err(Error::io("read", &path))?;
        if bytes.is_empty() {
            return Ok(format!(
                "{} with checksum {:016x}",
                env!("CARGO_PKG_VERSION"),
                hasher.digest()
            ));
        }
        hasher.update(bytes);
        let len = bytes.len();
        file.consume(len);
    }
}
