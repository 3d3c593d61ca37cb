//! Gives files to Ashloom's parsers, through the calls that its commands make. Shared by the fuzzer and by the test
//! that replays `fuzz/inputs`.
//!
//! An input is a folder of files, joined as `tail -v -n +1 FILE...` joins them: each file follows a line
//! `==> NAME <==`. Names of other files and models inside an input are never followed.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ashloom::store::{Budget, Published, Region};
use ashloom::train::{self, ModelSource, Registry, Result, RunConfig, Tokenizer, data, planner};

const SEQ_LEN: usize = 32;

static REGISTRY: LazyLock<Registry> = LazyLock::new(ashloom::registry);

/// A model of one small block, whose tokenizer has a chat template.
static MODEL: LazyLock<ModelSource> = LazyLock::new(|| {
    let mut config = RunConfig::default();
    config.set("model.num_hidden_layers=1").unwrap();
    config.data.tokenizer = Some(fixture("text/byte-level").display().to_string());
    let preset = REGISTRY.resolve("llama-tiny").unwrap();
    preset.configured(&config).unwrap()
});

/// Unpacks `input` into a temporary folder, and has the parser named `target` read it.
pub fn exercise(target: &str, input: &[u8]) -> Result<()> {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let files = unpack(input, folder);
    let Some(first) = files.first() else {
        return Ok(());
    };
    match target {
        "weights" => read_weights(folder),
        "tokens" => read_tokens(first),
        "records" => read_records(first),
        "run_config" => read_run_config(first),
        "model_config" => read_model_config(first),
        "adapter" => read_adapter(folder),
        "tokenizer" => read_tokenizer_settings(folder),
        "metrics" => train::report(&[folder.into()], &folder.join("report.html")),
        _ => panic!("there is no target `{target}`; see the folders in fuzz/inputs"),
    }
}

/// Writes the files of `input` into `folder`, and returns their paths.
fn unpack(input: &[u8], folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<(PathBuf, Vec<u8>)> = Vec::new();
    for line in input.split_inclusive(|&byte| byte == b'\n') {
        match (name_in_heading(line), files.last_mut()) {
            (Some(name), previous) => {
                // The line break before a heading is no part of the previous file.
                if let Some((_, bytes)) = previous {
                    bytes.pop();
                }
                files.push((folder.join(name), Vec::new()));
            }
            (None, Some((_, bytes))) => bytes.extend(line),
            (None, None) => {}
        }
    }
    for (path, bytes) in &files {
        fs::write(path, bytes).unwrap();
    }
    files.into_iter().map(|(path, _)| path).collect()
}

/// The name in a line `==> NAME <==`, if it is that of a file directly in the folder.
fn name_in_heading(line: &[u8]) -> Option<&str> {
    let name = line.strip_prefix(b"==> ")?.strip_suffix(b" <==\n")?;
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
    let is_name =
        name.first()?.is_ascii_alphabetic() && name.len() <= 64 && name.iter().all(is_plain);
    str::from_utf8(name).ok().filter(|_| is_name)
}

fn fixture(name: &str) -> PathBuf {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let repository = folders.find(|folder| folder.join("tests/fixtures").is_dir());
    repository.unwrap().join("tests/fixtures").join(name)
}

fn config_for(file: &Path) -> RunConfig {
    let mut config = RunConfig::default();
    config.data.paths = vec![file.into()];
    config.data.validation = 0.0;
    config.run.seq_len = Some(SEQ_LEN);
    config
}

/// Safetensors headers, their index, the archives and pickles of `torch.save`, and the scales of fp8 and MXFP4.
fn read_weights(folder: &Path) -> Result<()> {
    let mut weights = Published::open(folder, Budget::default())?;
    let tensors: Vec<(String, Region)> = weights
        .tensors()
        .map(|(name, shape)| (name.to_owned(), Region::whole(shape)))
        .collect();
    for (name, whole) in tensors {
        let len = whole.len().min(70);
        let mut values = vec![0.0; len];
        for start in [0, whole.len() - len] {
            weights.read(&name, &whole.narrow(start..start + len), &mut values)?;
        }
    }
    Ok(())
}

/// Megatron's index, and the headers of NumPy and llm.c.
fn read_tokens(file: &Path) -> Result<()> {
    let samples = data::open(&MODEL, &config_for(file))?;
    samples.sample(0)?;
    samples.sample(samples.count() - 1)?;
    Ok(())
}

/// Text, JSON, CSV and TSV, as documents, conversations, pairs, prompts or questions.
fn read_records(file: &Path) -> Result<()> {
    let config = config_for(file);
    match file.file_stem().and_then(|stem| stem.to_str()) {
        Some("prompts") => train::read_prompts(file).map(drop),
        Some("questions") => train::evaluate(&MODEL, &config).map(drop),
        _ => data::preview(&MODEL, &config, 2).map(drop),
    }
}

/// A run's TOML, or lines that each stand for a `--set`, and then the checks of their values.
fn read_run_config(file: &Path) -> Result<()> {
    let mut config = RunConfig::default();
    if file.ends_with("run.toml") {
        config = RunConfig::from_file(file)?;
    } else {
        for setting in String::from_utf8_lossy(&fs::read(file).unwrap()).lines() {
            config.set(setting)?;
        }
    }
    config.to_toml()?;

    config.data.tokenizer = None;
    config.data.cache = None;
    let source_paths = config.data.source.iter_mut().map(|set| &mut set.paths);
    let validation_paths = config.eval.set.iter_mut().map(|set| &mut set.paths);
    let all_paths = source_paths
        .chain(validation_paths)
        .chain([&mut config.data.paths, &mut config.eval.paths]);
    // Two sources with the same text would be refused.
    let texts = ["run-v1/text.txt", "release-1/flags.txt"].iter().cycle();
    for (paths, text) in all_paths.zip(texts) {
        paths.truncate(1);
        paths.fill(fixture(text));
    }
    data::preview(&REGISTRY.resolve("llama-tiny")?, &config, 1).map(drop)
}

/// A `config.json` of any model type, and the sizes that follow from it.
fn read_model_config(file: &Path) -> Result<()> {
    let source = REGISTRY.resolve(&file.display().to_string())?;
    planner::plan(&source, &RunConfig::default(), 1, u64::MAX).map(drop)
}

/// PEFT's `adapter_config.json` and the names and shapes of its tensors.
fn read_adapter(folder: &Path) -> Result<()> {
    let base = fixture("llama").display().to_string();
    let registry = REGISTRY.clone().with_base(base);
    registry.resolve(&folder.display().to_string()).map(drop)
}

/// The special tokens and the chat template that lie beside a `tokenizer.json`.
fn read_tokenizer_settings(folder: &Path) -> Result<()> {
    let file = folder.join("tokenizer.json");
    fs::copy(fixture("text/byte-level/tokenizer.json"), &file).unwrap();
    let source = MODEL.clone().with_tokenizer(Tokenizer::from_file(file)?)?;
    let mut config = config_for(&fixture("text/conversations.jsonl"));
    config.run.seq_len = Some(8 * SEQ_LEN);
    data::preview(&source, &config, 1).map(drop)
}
