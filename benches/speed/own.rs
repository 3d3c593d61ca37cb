//! Ashloom's side: whole runs of the command, last checkpoint included.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fmt, fs};

use ashloom::prelude::*;

use crate::common::{Result, median_tokens_per_second, peak_mib_of, write_random_tokens};

/// Each with its batch and sequence length, as in the peer's script. Any other shape has `small`'s.
const SHAPES: [(&str, usize, usize); 3] = [("tiny", 12, 64), ("small", 8, 256), ("wide", 1, 1024)];
const WARM_UP_STEPS: usize = 2;
const MPIRUN_FLAGS: &str =
    "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader";
pub const GENERATION: (&str, &str, usize) = (
    "HuggingFaceTB/SmolLM2-135M",
    "The history of weaving begins",
    64,
);

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Measurement {
    pub tokens_per_second: f64,
    /// 0 where it is not measured.
    #[serde(default)]
    pub peak_rss_mib: f64,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:.1} tokens/s, {:.0} MiB",
            self.tokens_per_second, self.peak_rss_mib
        )
    }
}

#[derive(Clone)]
pub struct Shape {
    pub name: String,
    batch: usize,
    seq_len: usize,
    path: PathBuf,
    /// The sizes that all of the Llama family have.
    config: LlamaConfig,
}

impl Shape {
    pub fn named(name: &str, peers: &Path) -> Result<Self> {
        let listed = SHAPES.into_iter().find(|shape| shape.0 == name);
        let (_, batch, seq_len) = listed.unwrap_or(SHAPES[1]);
        let path = peers.join(format!("shapes/{name}.json"));
        Ok(Self {
            name: name.to_owned(),
            batch,
            seq_len,
            config: serde_json::from_slice(&fs::read(&path)?)?,
            path,
        })
    }

    /// The same model on other batches.
    pub fn with_batch(&self, batch: usize, seq_len: usize) -> Self {
        Self {
            batch,
            seq_len,
            ..self.clone()
        }
    }

    /// Forward and backward: six for each weight of a product, and causal attention.
    pub fn flops_per_token(&self) -> f64 {
        let LlamaConfig {
            hidden_size: width,
            num_attention_heads: heads,
            ..
        } = self.config;
        let kv_width = width / heads * self.config.num_key_value_heads.unwrap_or(heads);
        let block =
            width * (2 * width + 2 * kv_width + 3 * self.config.intermediate_size + self.seq_len);
        6.0 * (self.config.num_hidden_layers * block + width * self.config.vocab_size) as f64
    }

    /// The median step of a run of `program` on random tokens.
    pub fn train(
        &self,
        program: &Path,
        processes: usize,
        flags: &str,
        steps: usize,
    ) -> Result<Measurement> {
        let folder = tempfile::tempdir()?;
        write_random_tokens(folder.path(), self.config.vocab_size)?;

        let mut command = Command::new(program);
        if processes > 1 {
            command = Command::new("mpirun");
            command
                .args(MPIRUN_FLAGS.split(' '))
                .args(["-n", &processes.to_string()])
                .arg(program);
        }
        let Self { batch, seq_len, .. } = self;
        let steps = WARM_UP_STEPS + steps;
        let arguments = format!(
            "train --data tokens.bin --out run --steps {steps} --batch {batch} --seq-len {seq_len} {flags}"
        );
        command
            .args(arguments.split_whitespace())
            .arg("--model")
            .arg(self.path.canonicalize()?);

        let peak_rss_mib = peak_mib_of(command.current_dir(&folder))?;
        let tokens_per_second =
            median_tokens_per_second(&folder.path().join("run"), WARM_UP_STEPS)?;
        Ok(Measurement {
            tokens_per_second,
            peak_rss_mib,
        })
    }
}

/// Greedy tokens per second after the first, which reads the prompt.
pub fn generate(program: &Path, batch: usize) -> Result<Measurement> {
    match batch {
        1 => generate_one(program),
        _ => generate_batch(program, batch),
    }
}

/// A batch is printed when it is whole, so the time of a run for one token is taken off that of a run for all.
fn generate_batch(program: &Path, batch: usize) -> Result<Measurement> {
    let (model, prompt, tokens) = GENERATION;
    let prompts = tempfile::NamedTempFile::new()?;
    fs::write(&prompts, format!("{prompt}\n").repeat(batch))?;

    let seconds_for = |tokens: usize| -> Result<f64> {
        let mut command = Command::new(program);
        let arguments = format!(
            "generate {model} --temperature 0 --batch {batch} --max-tokens {tokens} --prompts"
        );
        // The time that the hub takes to answer varies. The round for one prompt has downloaded the model.
        command
            .args(arguments.split(' '))
            .arg(prompts.path())
            .env("HF_HUB_OFFLINE", "1");
        let started = Instant::now();
        let output = String::from_utf8(command.output()?.stdout)?;
        match output.matches(&format!("\"tokens\":{tokens}}}")).count() == batch {
            true => Ok(started.elapsed().as_secs_f64()),
            false => Err("generation failed, or stopped early".into()),
        }
    };
    // The first start after another program can take a second longer, which the difference would count as decoding.
    seconds_for(1)?;
    let seconds = seconds_for(tokens)? - seconds_for(1)?;
    Ok(Measurement {
        tokens_per_second: (batch * (tokens - 1)) as f64 / seconds,
        peak_rss_mib: 0.0,
    })
}

/// The command prints each token as it comes.
fn generate_one(program: &Path) -> Result<Measurement> {
    let (model, prompt, tokens) = GENERATION;
    let mut command = Command::new(program);
    command.args([
        "generate",
        model,
        "--prompt",
        prompt,
        "--max-tokens",
        &tokens.to_string(),
        "--temperature",
        "0",
    ]);
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut times = Vec::new();
    let mut output = child.stdout.take().ok_or("no output")?;
    while output.read(&mut [0; 4096])? > 0 {
        times.push(Instant::now());
    }
    // Two tokens that come in one read count as one, which can only understate the speed.
    let (true, [first, .., last]) = (child.wait()?.success(), &times[..]) else {
        return Err("generation failed".into());
    };
    Ok(Measurement {
        tokens_per_second: (times.len() - 1) as f64 / (*last - *first).as_secs_f64(),
        peak_rss_mib: 0.0,
    })
}
