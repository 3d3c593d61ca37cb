//! Hugging Face folders as they are really published.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ashloom::train::testing::check_layouts;
use ashloom::train::{Registry, RunConfig, evaluate};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;

pub type Stored = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

/// The tensors of a Hugging Face folder, read by the safetensors crate. All must be of `dtype`.
pub fn stored_in(folder: &Path, dtype: Dtype) -> Stored {
    let mut tensors = Stored::new();
    for file in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if file
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with("model")
            && file.extension().unwrap() == "safetensors"
        {
            let bytes = fs::read(file).unwrap();
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().iter() {
                assert_eq!(view.dtype(), dtype);
                tensors.insert(name.into(), (view.shape().into(), view.data().into()));
            }
        }
    }
    tensors
}

/// Copies a fixture to `model/`, edited, beside `tokens.bin`.
pub fn publish(name: &str, edit: impl FnOnce(&mut Value, &mut Stored)) -> Workspace {
    let mut config =
        serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
    let mut tensors = stored_in(&fixture(name), Dtype::F32);
    edit(&mut config, &mut tensors);
    let views = tensors.iter().map(|(name, (shape, bytes))| {
        (
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap(),
        )
    });
    let workspace = Workspace::new();
    workspace.write(
        "model/model.safetensors",
        safetensors::serialize(views, None).unwrap(),
    );
    workspace.write("model/config.json", config.to_string());
    workspace.write(
        "tokens.bin",
        (0..200u16)
            .flat_map(|at| (at * at % 37).to_le_bytes())
            .collect::<Vec<_>>(),
    );
    workspace
}

pub const EVAL: &str = "eval model --data tokens.bin --seq-len 16 --json";

fn scores(name: &str, edit: impl FnOnce(&mut Value, &mut Stored)) -> String {
    publish(name, edit).expect(0, EVAL).0
}

#[test]
fn gpt2_loads_without_its_prefix_and_with_its_buffers() {
    let bare = scores("gpt2", |_, tensors| {
        *tensors = tensors
            .iter()
            .map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone()))
            .collect();
        tensors.insert("h.0.attn.bias".into(), (vec![1, 1, 2, 2], vec![0; 16]));
        tensors.insert("h.1.attn.masked_bias".into(), (vec![], vec![0; 4]));
    });
    assert_eq!(bare, scores("gpt2", |_, _| ()));
}

#[test]
fn rotary_settings_are_read_in_their_older_forms() {
    let older = |key: &'static str| {
        scores("llama-scaled", |config, _| {
            let mut scaling = config
                .as_object_mut()
                .unwrap()
                .remove("rope_parameters")
                .unwrap();
            config["rope_theta"] = scaling
                .as_object_mut()
                .unwrap()
                .remove("rope_theta")
                .unwrap();
            scaling[key] = scaling
                .as_object_mut()
                .unwrap()
                .remove("rope_type")
                .unwrap();
            config["rope_scaling"] = scaling;
        })
    };
    let newest = scores("llama-scaled", |_, _| ());
    assert!(older("type") == newest && older("rope_type") == newest);
    assert_ne!(
        scores(
            "llama-scaled",
            |config, _| config["rope_parameters"]["rope_type"] = json!("default")
        ),
        newest
    );
}

#[test]
fn a_tied_weight_may_be_stored_twice_only_if_equal() {
    let with_head = |tensors: &mut Stored| {
        tensors.insert(
            "lm_head.weight".into(),
            tensors["model.embed_tokens.weight"].clone(),
        )
    };
    assert_eq!(
        scores("llama", |_, tensors| drop(with_head(tensors))),
        scores("llama", |_, _| ())
    );
    let differing = publish("llama", |_, tensors| {
        with_head(tensors);
        tensors.get_mut("lm_head.weight").unwrap().1[2000] ^= 1;
    });
    differing.assert_refused(
        &format!("{EVAL} --tp 2"),
        "`lm_head.weight` differs from `model.embed_tokens.weight`",
    );
}

#[test]
fn missing_unknown_and_misshapen_tensors_are_named_unless_a_pattern_excuses_them() {
    let missing = publish("llama", |_, tensors| {
        drop(tensors.remove("model.norm.weight"))
    });
    missing.assert_refused(EVAL, "lacks the tensor `model.norm.weight`");
    missing.expect(0, &format!("{EVAL} --set load.initialize=*.norm.weight"));
    missing.assert_refused(
        &format!("{EVAL} --set load.initialize=norm"),
        "the pattern `norm` in load.initialize matches no tensor",
    );

    let unknown = publish("llama", |_, tensors| {
        drop(tensors.insert("score.weight".into(), (vec![1], vec![0; 4])))
    });
    unknown.assert_refused(
        EVAL,
        "has the tensor `score.weight`, which the model does not",
    );
    assert_eq!(
        unknown
            .expect(0, &format!("{EVAL} --set load.ignore=score.*"))
            .0,
        scores("llama", |_, _| ())
    );

    publish("gpt2", |config, _| config["n_inner"] = json!(24)).assert_refused(
        EVAL,
        "`transformer.h.0.mlp.c_fc.weight` has the shape [16, 22]",
    );
    publish("gpt2", |config, _| config["num_attention_heads"] = json!(2))
        .assert_refused(EVAL, "give it as `n_head`");
    publish("gpt2", |config, _| {
        config["activation_function"] = json!("relu")
    })
    .assert_refused(EVAL, "`relu`, which is not implemented");
}

#[test]
fn a_pretrained_model_can_be_given_new_parameters_and_trained() {
    let workspace = publish("llama", |_, _| ());
    let before = workspace.expect(0, EVAL).0;
    // The new biases start as zeros, so the model starts as it was.
    let train = "train --model model --data tokens.bin --seq-len 16 --out run --steps 30 --pp 2 --tp 2 --lr 1e-2 \
                 --set model.mlp_bias=true --set load.initialize=*.bias";
    assert_eq!(
        workspace
            .expect(
                0,
                &format!("{EVAL} --set model.mlp_bias=true --set load.initialize=*.bias")
            )
            .0,
        before
    );
    workspace.expect(0, &format!("{train} --stop-after 10"));
    fs::remove_dir_all(workspace.path("model")).unwrap();
    workspace.expect(0, "train run/config.toml");
    let loss = |scores: &str| {
        serde_json::from_str::<Value>(scores).unwrap()["loss"]
            .as_f64()
            .unwrap()
    };
    assert!(loss(&workspace.expect(0, &EVAL.replace("model", "run")).0) < loss(&before) / 2.0);
}

#[test]
fn a_gate_can_be_added_to_a_pretrained_llama() {
    let workspace = publish("llama", |_, _| ());
    let registry = Registry::new().with::<crate::gated_llama::GatedLlama>();
    let mut config = RunConfig::default();
    config.data.paths = vec![workspace.path("tokens.bin")];
    config.run.seq_len = Some(16);
    let source = registry
        .resolve(workspace.path("model").to_str().unwrap())
        .unwrap();
    assert!(
        evaluate(&source, &config)
            .unwrap_err()
            .to_string()
            .contains("lacks the tensor `model.layers.0.gate`")
    );

    // The gates start open, so the model starts as it was published.
    config.set("load.initialize=*.gate").unwrap();
    let published: Value = serde_json::from_str(&workspace.expect(0, EVAL).0).unwrap();
    assert_close(
        evaluate(&source, &config).unwrap().loss,
        published["loss"].as_f64().unwrap(),
        1e-6,
        "the loss",
    );
    check_layouts(
        source.model().clone(),
        &[layout(2, 2, 2, |layout| layout.sequence_parallel = true)],
    )
    .unwrap();
}
