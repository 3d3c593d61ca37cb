//! The small files of an export, made so that transformers builds, tokenizes and stops as Ashloom does.

use ashloom_store::Dtype;
use serde_json::Value;

use crate::model_files::{CONFIG_FILE, Files, GENERATION_FILE, parse_config_in, put_json};
use crate::source::ids_in;
use crate::{ModelSource, Result};

/// The configuration, the generation settings and the tokenizer's files. A file that needs no
/// change keeps its bytes.
pub(super) fn small_files(source: &ModelSource, dtype: Dtype) -> Result<Files> {
    let mut config = source.config_for_transformers()?;
    // Quantized weights were widened as they were read.
    if let Some(settings) = config.as_object_mut() {
        settings.remove("quantization_config");
    }
    state_dtype(&mut config, dtype);

    let mut files = source.files().clone();
    if let Some(tokenizer) = source.tokenizer() {
        let model_type = config["model_type"].as_str().unwrap_or_default();
        files.extend(tokenizer.files_for_export(model_type)?);
    }
    state_stop_tokens(source, &mut config, &mut files)?;

    put_json(&mut files, CONFIG_FILE, &config);
    Ok(files)
}

fn state_dtype(config: &mut Value, dtype: Dtype) {
    let name = match dtype {
        Dtype::F16 => "float16",
        Dtype::Bf16 => "bfloat16",
        _ => "float32",
    };
    config["dtype"] = name.into();
    // transformers 5 renamed `torch_dtype` to `dtype`, and reads either.
    if let Some(torch_dtype) = config.get_mut("torch_dtype") {
        *torch_dtype = name.into();
    }
}

/// Makes transformers stop at each token at which [`generate`](crate::generate()) does.
fn state_stop_tokens(source: &ModelSource, config: &mut Value, files: &mut Files) -> Result<()> {
    let mut stop_tokens = source.stop_tokens()?;
    if stop_tokens.is_empty()
        && let Some(tokenizer) = source.tokenizer()
        && let Ok(end_of_text) = tokenizer.end_of_text(None)
    {
        stop_tokens.extend(end_of_text);
        if let Some(start) = tokenizer.named_token("bos_token")?
            && config["bos_token_id"].is_null()
        {
            config["bos_token_id"] = start.into();
        }
    }
    for &token in &source.end_tokens {
        if !stop_tokens.contains(&token) {
            stop_tokens.push(token);
        }
    }
    let Some(&first) = stop_tokens.first() else {
        return Ok(());
    };
    if config["eos_token_id"].is_null() {
        config["eos_token_id"] = first.into();
    }

    // Where there are generation settings, transformers no longer looks at the configuration.
    let mut generation = parse_config_in(files, GENERATION_FILE)?;
    let consulted = if generation.is_null() {
        &*config
    } else {
        &generation
    };
    let stated = ids_in(&consulted["eos_token_id"]);
    let is_enough = stop_tokens.iter().all(|token| stated.contains(token));
    if is_enough && (!generation.is_null() || source.end_tokens.is_empty()) {
        return Ok(());
    }

    if generation.is_null() && !config["bos_token_id"].is_null() {
        generation["bos_token_id"] = config["bos_token_id"].clone();
    }
    generation["eos_token_id"] = stop_tokens.into();
    put_json(files, GENERATION_FILE, &generation);
    Ok(())
}
