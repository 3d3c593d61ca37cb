//! The yardsticks: PyTorch, and the processor's limit.

use std::path::Path;
use std::process::Command;

use crate::common::{Result, measure, python};
use crate::own::{GENERATION, Measurement};

const OWN_PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");
/// A build that falls below this share of the faster one's speed is left out of later rounds.
const CONTENDS: f64 = 0.85;

/// The faster of PyTorch's builds, at one task.
pub struct PyTorch<'a> {
    scripts: &'a Path,
    builds: Vec<&'static str>,
    /// Whether training goes through `torch.compile`.
    is_compiled: bool,
}

impl<'a> PyTorch<'a> {
    pub fn new(scripts: &'a Path) -> Self {
        Self {
            scripts,
            builds: vec!["mkl", "openblas"],
            is_compiled: false,
        }
    }

    pub fn compiled(scripts: &'a Path) -> Self {
        Self {
            is_compiled: true,
            ..Self::new(scripts)
        }
    }

    fn fastest(&mut self, arguments: impl Fn(&mut Command)) -> Result<Measurement> {
        let run = |&build| {
            let mut command = python(build);
            arguments(&mut command);
            Ok((build, measure::<Measurement>(&mut command)?))
        };
        let mut all: Vec<_> = self.builds.iter().map(run).collect::<Result<_>>()?;
        all.iter()
            .for_each(|(build, measured)| eprintln!("    PyTorch with {build}: {measured}"));
        all.sort_by(|a, b| b.1.tokens_per_second.total_cmp(&a.1.tokens_per_second));
        let best = all[0].1;
        self.builds = all
            .iter()
            .filter(|one| one.1.tokens_per_second > CONTENDS * best.tokens_per_second)
            .map(|one| one.0)
            .collect();
        Ok(best)
    }

    pub fn train(
        &mut self,
        shape: &str,
        precision: &str,
        layout: Option<&str>,
        steps: usize,
    ) -> Result<Measurement> {
        let script = self.scripts.join("torch_train.py");
        let compile_flag = self.is_compiled.then_some("--compile");
        self.fastest(|command| {
            if layout.is_some() {
                command.args(
                    "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
                        .split(' '),
                );
                command.env("GLOO_SOCKET_IFNAME", "lo");
            }
            command
                .arg(&script)
                .args([shape, precision, "--steps", &steps.to_string()]);
            command.args(layout.iter().flat_map(|layout| ["--layout", layout]));
            command.args(compile_flag);
        })
    }

    /// A sparse `shape`, with one of transformers' implementations of experts.
    pub fn train_experts(
        &mut self,
        shape: &str,
        implementation: &str,
        steps: usize,
    ) -> Result<Measurement> {
        let script = self.scripts.join("torch_train.py");
        self.fastest(|command| {
            command
                .arg(&script)
                .args([shape, "f32", "--experts", implementation]);
            command.args(["--steps", &steps.to_string()]);
        })
    }

    pub fn generate(&mut self, batch: usize) -> Result<Measurement> {
        let (model, prompt, tokens) = GENERATION;
        self.fastest(|command| {
            _ = command.args([
                &format!("{OWN_PEERS}/torch_generate.py"),
                model,
                prompt,
                &tokens.to_string(),
                &batch.to_string(),
            ])
        })
    }
}

/// In GFLOP/s, measured now.
pub fn processor_limit() -> Result<f64> {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fma_peak");
    let flags = [
        "-O2",
        "-fopenmp",
        "-march=native",
        "-ffp-contract=fast",
        &format!("{OWN_PEERS}/fma_peak.c"),
        "-o",
    ];
    if !Command::new("cc")
        .args(flags)
        .arg(&program)
        .status()?
        .success()
    {
        return Err("cannot compile fma_peak.c".into());
    }
    Ok(
        measure::<serde_json::Value>(&mut Command::new(program))?["gflops"]
            .as_f64()
            .ok_or("no figure")?,
    )
}
