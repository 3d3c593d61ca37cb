//! Against PyTorch and transformers, through the results that `tests/fixtures/make_fixtures.py` recorded.

use std::sync::Arc;

use ashloom::Batch;
use ashloom::parallel::{EngineBuilder, LoadRules};
use ashloom::prelude::*;
use ashloom::train::optim::{AdamW, Muon, Sgd};
use ashloom::train::testing::{Tensors, check_reference};
use safetensors::SafeTensors;

use crate::common::*;

const MODELS: [&str; 17] = [
    "gpt2",
    "llama",
    "llama-scaled",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3-moe",
    "olmoe",
    "gemma2",
    "gemma3",
    "olmo2",
    "gpt-neox",
    "deepseek-v3",
    "gpt-oss",
    "qwen3.5",
    "qwen3.5-moe",
];
const SPARSE_MODELS: [&str; 5] = ["mixtral", "qwen3-moe", "olmoe", "gpt-oss", "qwen3.5-moe"];
const BATCH: usize = 8;

pub struct Reference {
    source: ModelSource,
    expected: Tensors,
}

/// The recorded results in the fixture `name`.
pub fn recorded(name: &str) -> Tensors {
    let bytes = std::fs::read(fixture(name).join("expected.safetensors")).unwrap();
    let floats = |data: &[u8]| {
        data.as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes))
            .collect()
    };
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.into(), floats(view.data())))
        .collect()
}

impl Reference {
    pub fn of(name: &str) -> Self {
        Self {
            source: ashloom::registry()
                .resolve(fixture(name).to_str().unwrap())
                .unwrap(),
            expected: recorded(name),
        }
    }

    fn engine(&self, layout: &Layout) -> EngineBuilder {
        adamw_engine(self.source.model(), layout)
            .weights(self.source.weights().clone(), LoadRules::default())
    }

    pub fn batches(&self) -> Vec<Vec<Sample>> {
        let rows = self.expected["tokens"]
            .chunks(SEQ_LEN + 1)
            .zip(self.expected["masked"].chunks(SEQ_LEN));
        let sample = |(tokens, masked): (&[f32], &[f32])| {
            let mut sample =
                Sample::next_token(&tokens.iter().map(|&token| token as u32).collect::<Vec<_>>());
            sample
                .targets
                .iter_mut()
                .zip(masked)
                .filter(|(_, masked)| **masked > 0.0)
                .for_each(|(target, _)| *target = None);
            sample
        };
        rows.map(sample)
            .collect::<Vec<_>>()
            .chunks(BATCH)
            .map(<[_]>::to_vec)
            .collect()
    }

    pub fn section(&self, prefix: &str) -> Tensors {
        self.expected
            .iter()
            .filter_map(|(name, values)| {
                Some((name.strip_prefix(prefix)?.to_owned(), values.clone()))
            })
            .collect()
    }

    /// With GPT-2's q, k and v joined again, as transformers has them.
    fn as_published(&self, tensors: &Tensors) -> Tensors {
        let mut published = tensors.clone();
        // This is a buffer in transformers, and not a parameter.
        published.retain(|name, _| !name.ends_with("e_score_correction_bias"));
        for param in self
            .source
            .model()
            .params()
            .iter()
            .filter(|param| param.path().contains(".c_attn.q."))
        {
            let parts = ["q", "k", "v"].map(|name| {
                published
                    .remove(&param.path().replace(".q.", &format!(".{name}.")))
                    .unwrap()
            });
            let width = *param.shape().last().unwrap();
            let rows = (0..param.count()).step_by(width).flat_map(|start| {
                parts
                    .iter()
                    .flat_map(move |part| &part[start..start + width])
            });
            published.insert(param.path().replace(".q.", "."), rows.copied().collect());
        }
        published
    }

    fn assert_logits(&self, layout: &Layout, batch: &[Sample], expected: &str) {
        let builder = self.engine(layout);
        let batch = Batch::new(batch.to_vec(), 0).unwrap();
        let all = launch(layout.ranks(), Some(1), |world| {
            builder.build(world)?.logits(&batch)
        })
        .unwrap();
        let of_last_stage: Vec<_> = all.into_iter().flatten().collect();
        assert_eq!(of_last_stage.len(), layout.ranks() / layout.pp);
        for logits in of_last_stage {
            assert_logits_close(
                logits.into_data().as_slice().unwrap(),
                &self.expected[expected],
            );
        }
    }

    /// `optimizer` names the recorded steps.
    fn assert_steps(&self, engine: EngineBuilder, layout: &Layout, optimizer: &str) {
        let what = format!(
            "{} with {optimizer} under {layout}",
            self.source.config()["model_type"]
        );
        let steps = run_steps(&engine, layout.ranks(), 2, &self.batches());
        let expected = self.section(&format!("{optimizer}/"));
        assert_match(
            &self.as_published(&steps.first.gradients),
            &self.section("grad/"),
            &what,
        );
        assert_eq!(steps.losses.len(), 5);
        for (step, (losses, norm)) in steps.losses.iter().zip(&steps.norms).enumerate() {
            assert_close(losses.loss, expected["loss"][step].into(), 1e-4, &what);
            assert_close(*norm, expected["grad_norm"][step].into(), 1e-3, &what);
        }
        let before = self.as_published(&steps.first.weights);
        let after = self.as_published(&steps.last.weights);
        // Not the biases: that of the keys has no true gradient, and Adam scales its rounding noise up to full steps.
        for (name, expected) in self
            .section(&format!("{optimizer}/change/"))
            .iter()
            .filter(|(name, _)| !name.ends_with("bias"))
        {
            let errors = expected
                .iter()
                .zip(&before[name])
                .zip(&after[name])
                .map(|((change, before), after)| after - before - change);
            let error = errors.map(|x| x * x).sum::<f32>().sqrt();
            let size = expected.iter().map(|x| x * x).sum::<f32>().sqrt();
            assert!(
                error <= 1e-3 * size,
                "{what}: the change of `{name}` is off by {error} of {size}"
            );
        }
    }
}

#[track_caller]
pub fn assert_logits_close(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    assert!(
        got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-4),
        "the logits differ from transformers'"
    );
}

fn layouts() -> [Layout; 5] {
    [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2)]
        .map(|(dp, tp, pp)| Layout::new(dp, tp, pp))
}

#[test]
fn logits_gradients_and_adamw_steps_match_under_every_layout() {
    for reference in MODELS.map(Reference::of) {
        for layout in layouts() {
            reference.assert_logits(&layout, &reference.batches()[0], "logits");
            reference.assert_steps(reference.engine(&layout), &layout, "adamw");
        }
    }
}

#[test]
fn exact_runs_match_too() {
    for reference in MODELS.map(Reference::of) {
        for layout in [Layout::default(), layout(2, 2, 2, |layout| layout.zero = 2)] {
            reference.assert_steps(reference.engine(&layout).exact(), &layout, "adamw");
        }
    }
}

#[test]
fn the_portable_definitions_match_too() {
    for reference in MODELS.map(Reference::of) {
        for layout in [
            Layout::default(),
            layout(2, 2, 2, |layout| layout.sequence_parallel = true),
        ] {
            reference.assert_steps(reference.engine(&layout).portable(), &layout, "adamw");
        }
    }
}

fn sgd(_: &Param) -> Option<Training> {
    Some(Training::new(Arc::new(Sgd::new(0.9)), 0.0))
}

pub fn muon(param: &Param) -> Option<Training> {
    let is_in_block = [".layers.", ".h."]
        .iter()
        .any(|part| param.path().contains(part));
    match param.of_one_expert().axes().len() == 2 && is_in_block {
        true => with_decay(Muon::default())(param),
        false => with_decay(AdamW::default())(param),
    }
}

fn expert_layouts() -> [Layout; 4] {
    [
        data_layout(2, 1, 2),
        data_layout(2, 2, 4),
        layout(4, 2, 1, |layout| (layout.ep, layout.zero) = (2, 3)),
        layout(1, 2, 2, |layout| {
            (layout.cp, layout.ep, layout.sequence_parallel) = (2, 2, true)
        }),
    ]
}

#[test]
fn sparse_models_match_under_expert_parallelism() {
    for reference in SPARSE_MODELS
        .into_iter()
        .chain(["deepseek-v3"])
        .map(Reference::of)
    {
        for layout in expert_layouts() {
            reference.assert_logits(&layout, &reference.batches()[0], "logits");
            reference.assert_steps(reference.engine(&layout), &layout, "adamw");
            reference.assert_steps(reference.engine(&layout).training(muon), &layout, "muon");
        }
    }
}

#[test]
fn every_model_matches_under_context_parallelism() {
    for reference in MODELS.map(Reference::of) {
        for layout in [data_layout(1, 2, 1), data_layout(1, 5, 1)] {
            reference.assert_steps(reference.engine(&layout), &layout, "adamw");
        }
    }
}

#[test]
fn the_routers_losses_match_with_their_gradients() {
    let mut config = RunConfig::default();
    config.set("model.router_aux_loss_coef=0.5").unwrap();
    config.set("model.router_z_loss_coef=0.1").unwrap();
    for mut reference in SPARSE_MODELS.map(Reference::of) {
        reference.source = reference.source.configured(&config).unwrap();
        let batches = &reference.batches()[..1];
        assert!(
            batches[0]
                .iter()
                .any(|sample| sample.targets[SEQ_LEN - 1].is_none()),
            "nothing is padding"
        );

        for layout in expert_layouts().into_iter().chain([Layout::default()]) {
            let steps = run_steps(&reference.engine(&layout), layout.ranks(), 2, batches);
            assert_match(
                &steps.first.gradients,
                &reference.section("balanced/grad/"),
                &layout,
            );
            for name in ["balance_loss", "router_z_loss"] {
                let expected = reference.expected[&format!("balanced/{name}")][0];
                assert_close(steps.losses[0].terms[name], expected.into(), 1e-5, name);
            }
        }
    }
}

#[test]
fn sgd_and_muon_steps_match() {
    // GPT-2 is left out for Muon: transformers has q, k and v as one matrix, which is orthogonalized differently.
    for (name, reference) in MODELS.map(|name| (name, Reference::of(name))) {
        for layout in [Layout::default(), layout(2, 2, 2, |layout| layout.zero = 3)] {
            reference.assert_steps(reference.engine(&layout).training(sgd), &layout, "sgd");
            if name != "gpt2" {
                reference.assert_steps(reference.engine(&layout).training(muon), &layout, "muon");
            }
        }
    }
}

#[test]
fn packed_documents_match_documents_run_apart() {
    for reference in MODELS.map(Reference::of) {
        let mut batch = reference.batches().swap_remove(0);
        for (sample, documents) in batch
            .iter_mut()
            .zip(reference.expected["documents"].chunks(SEQ_LEN))
        {
            sample.documents = Some(documents.iter().map(|&document| document as u32).collect());
        }
        for layout in [
            Layout::default(),
            layout(2, 2, 2, |layout| layout.sequence_parallel = true),
            data_layout(1, 3, 1),
        ] {
            reference.assert_logits(&layout, &batch, "documents/logits");
            let steps = run_steps(
                &reference.engine(&layout),
                layout.ranks(),
                2,
                &[batch.clone()],
            );
            assert_match(
                &reference.as_published(&steps.first.gradients),
                &reference.section("documents/grad/"),
                &layout,
            );
        }
    }
}

#[test]
fn cached_generation_gives_the_logits_of_a_whole_pass() {
    for (reference, layout) in MODELS
        .map(Reference::of)
        .into_iter()
        .zip([1, 2].map(|tp| Layout::new(1, tp, 1)).into_iter().cycle())
        .chain([(Reference::of("olmoe"), data_layout(1, 2, 2))])
    {
        let builder = reference.engine(&layout);
        let tokens = reference.batches()[0][0].inputs.clone();
        launch(layout.ranks(), Some(1), |world| {
            let engine = builder.build(world)?;
            let vocab = reference.source.model().vocab_size();
            let mut generation = engine.generation(SEQ_LEN);
            for new in [0..4, 4..5, 5..6, 6..9, 9..10] {
                assert_logits_close(
                    &generation.extend(&tokens[new.clone()])?,
                    &reference.expected["logits"][(new.end - 1) * vocab..][..vocab],
                );
            }
            Ok::<_, ashloom::parallel::Error>(())
        })
        .unwrap();
    }
}

#[test]
fn hidden_states_are_those_of_transformers_under_every_layout() {
    let reference = Reference::of("deepseek-v3");
    let first_sample = &reference.batches()[0][0].inputs;
    let batch = Batch::of_tokens(first_sample).unwrap();

    let mut all = vec![
        reference
            .source
            .load()
            .unwrap()
            .hidden_states(&batch)
            .unwrap(),
    ];
    for layout in [
        Layout::new(1, 2, 2),
        layout(2, 1, 2, |layout| (layout.zero, layout.ep) = (3, 2)),
    ] {
        let builder = reference.engine(&layout);
        let by_rank = launch(layout.ranks(), Some(1), |world| {
            builder.build(world)?.hidden_states(&batch)
        });
        all.push(by_rank.unwrap().into_iter().flatten().collect());
    }
    for states in all {
        assert_eq!(states.len(), 3);
        for (blocks, state) in states {
            let values: Vec<f32> = state.to_data().iter().collect();
            assert_logits_close(&values, &reference.expected[&format!("hidden/{blocks}")]);
        }
    }
}

#[test]
fn a_record_from_pytorch_accepts_the_port_and_names_the_first_value_of_a_wrong_one() {
    let source = Reference::of("qwen3.5-moe").source;
    let record = fixture("qwen3.5-moe/record");
    check_reference(&source, record.clone(), &expert_layouts()[3..]).unwrap();

    for (setting, culprit) in [
        ("model.rms_norm_eps=0.01", "`hidden_states.1`"),
        (
            "model.rope_parameters={rope_theta=30,partial_rotary_factor=1}",
            "`logits`",
        ),
        (
            "model.router_aux_loss_coef=1",
            "`model.layers.1.mlp.gate.weight`",
        ),
    ] {
        let mut config = RunConfig::default();
        config.set(setting).unwrap();
        let error =
            check_reference(&source.configured(&config).unwrap(), record.clone(), &[]).unwrap_err();
        assert!(error.to_string().contains(culprit), "{setting}: {error}");
    }
    let error = check_reference(&source, fixture("qwen3.5-moe"), &[]).unwrap_err();
    assert!(error.to_string().contains("save `input_ids`"), "{error}");
}

#[test]
fn fresh_weights_are_bit_identical_under_every_layout() {
    for model in [built(&Gpt2Config::tiny()), built(&LlamaConfig::tiny())] {
        let weights = |layout: &Layout, seed| {
            run_steps(
                &sgd_engine(&model, layout).seed(seed),
                layout.ranks(),
                1,
                &random_batches(1, 2),
            )
            .first
            .weights
        };
        let reference = weights(&Layout::default(), 1);
        assert!(
            layouts()
                .iter()
                .all(|layout| weights(layout, 1) == reference)
        );
        assert!(weights(&Layout::default(), 2) != reference);
    }
}
