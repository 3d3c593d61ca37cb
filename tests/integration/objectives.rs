//! Adapters and frozen models under every layout, and preference tuning from records. `tests/post_training.py`
//! compares the numbers with those of PEFT, TRL and PyTorch.

use std::sync::Arc;

use ashloom::parallel::{EngineBuilder, Error, FrozenModel, Weights};
use ashloom::prelude::*;
use ashloom::train::data::preference_pair;
use ashloom::train::objective::{Answers, Distillation, Dpo};
use ashloom::train::optim::Sgd;
use ashloom::{Batch, Key, Loss, Objective};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;

/// A model with adapters of rank 3 that have dropout.
pub fn with_adapters(config: &impl Architecture) -> Arc<Model> {
    let mut run = RunConfig::default();
    run.lora.rank = Some(3);
    run.lora.dropout = Some(0.2);
    ModelSource::fresh(config)
        .unwrap()
        .configured(&run)
        .unwrap()
        .model()
        .clone()
}

/// Trains only the adapters, if the model has any. The momentum then holds the gradients of every step.
pub fn engine_of(model: &Arc<Model>, layout: &Layout) -> EngineBuilder {
    let has_adapters = model.params().iter().any(Param::is_adapter);
    let mut training = Training::new(Arc::new(Sgd::new(0.9)), 0.0);
    training.lr_scale = 10.0;
    sgd_engine(model, layout)
        .training(|param| (param.is_adapter() || !has_adapters).then(|| training.clone()))
}

fn random_pair(key: u64) -> Sample {
    let tokens = |name: &str| {
        let key = Key::new(key).named(name);
        let len = 1 + key.bits() % 5;
        Vec::from_iter((0..len).map(|at| (key.at(at).bits() % VOCAB as u64) as u32))
    };
    preference_pair(
        &tokens("prompt"),
        &tokens("chosen"),
        &tokens("rejected"),
        SEQ_LEN,
    )
    .unwrap()
}

pub fn random_pairs(steps: usize, batch: usize) -> Vec<Vec<Sample>> {
    (0..steps)
        .map(|step| {
            (0..batch)
                .map(|row| random_pair((step * batch + row) as u64))
                .collect()
        })
        .collect()
}

/// Rewards are differences of nearly equal sums, so they are compared absolutely.
#[track_caller]
pub fn assert_alike(got: &Steps, reference: &Steps, what: impl std::fmt::Display) {
    assert_match(&got.last.optimizer, &reference.last.optimizer, &what);
    for (got, expected) in got.losses.iter().zip(&reference.losses) {
        assert_close(got.loss, expected.loss, 1e-5, &what);
        assert!(
            got.count == expected.count && got.terms.keys().eq(expected.terms.keys()),
            "{what}"
        );
        for (name, term) in got
            .terms
            .iter()
            .filter(|(name, _)| !name.ends_with("accuracies"))
        {
            assert!((term - expected.terms[name]).abs() < 1e-4, "{what}: {name}");
        }
    }
}

/// Cases L1, L2 and L9 are among these: merging the ranks shows that first weights and all copies are bit-equal.
#[test]
fn drawn_layouts_match_one_rank() {
    let schedules = [
        ScheduleKind::Gpipe,
        ScheduleKind::OneFOneB,
        ScheduleKind::Interleaved,
        ScheduleKind::ZeroBubble,
    ];
    for case in 0..36 {
        let draw = |name: &str, values: usize| {
            (Key::new(case).named(name).bits() % values as u64) as usize
        };
        let objective = case % 3;
        let kind = case / 3 % 3;
        let layout = layout(
            1 + draw("dp", 2),
            1 + draw("tp", 2),
            1 + draw("pp", 2),
            |layout| {
                layout.zero = draw("zero", 4) as u8;
                layout.schedule = schedules[draw("schedule", 4)];
                layout.sequence_parallel = draw("sequence", 2) == 1;
                layout.recompute = draw("recompute", 2) == 1;
                layout.cp = 1 + draw("cp", 2);
                if kind == 2 {
                    layout.ep = (layout.dp * layout.cp).min(2);
                }
            },
        );

        let layers = layout.chunks().max(2);
        let has_adapters = objective == 0 || draw("adapters", 2) == 1;
        let model = match (kind, has_adapters) {
            (0, true) => with_adapters(&llama(layers, |_| ())),
            (0, false) => built(&llama(layers, |_| ())),
            (1, true) => with_adapters(&gpt(layers, |config| config.resid_pdrop = 0.2)),
            (1, false) => built(&gpt(layers, |config| config.resid_pdrop = 0.2)),
            (_, true) => with_adapters(&moe(layers, |_| ())),
            (_, false) => built(&moe(layers, |_| ())),
        };
        let teacher = match draw("teacher", 2) {
            0 => built(&llama(layers + 3, |config| config.hidden_size = 24)),
            _ => built(&moe(layers + 1, |_| ())),
        };
        let engine = |layout: &Layout| match objective {
            0 => engine_of(&model, layout),
            1 => engine_of(&model, layout).objective(Arc::new(Dpo::new(0.5).unwrap())),
            _ => engine_of(&model, layout)
                .objective(Arc::new(Distillation::new(2.0, 0.3).unwrap()))
                .frozen_model(FrozenModel::Other(teacher.clone(), Weights::Fresh)),
        };

        let batches = if objective == 1 {
            random_pairs(3, 8)
        } else {
            random_batches(3, 8)
        };
        let steps = run_steps(
            &engine(&layout),
            layout.ranks(),
            1 + draw("micro-batch", 2),
            &batches,
        );
        let one_rank = run_steps(&engine(&Layout::default()), 1, 8, &batches);
        assert!(steps.first.weights == one_rank.first.weights, "case {case}");
        assert_alike(&steps, &one_rank, format_args!("case {case}, {layout}"));

        for (path, gradient) in steps.first.gradients.iter().filter(|_| has_adapters) {
            let is_zero = gradient.iter().all(|&value| value == 0.0);
            assert!(
                path.contains(".lora_") && is_zero == path.contains("lora_A"),
                "case {case}: {path}"
            );
        }
        if objective == 1 {
            assert_close(steps.losses[0].loss, 2f64.ln(), 1e-6, "case D1");
        }
    }
}

/// Case L1.
#[test]
fn a_cut_factor_starts_as_the_whole_one_would() {
    let model = with_adapters(&llama(1, |config| {
        (config.intermediate_size, config.num_key_value_heads) = (64, None)
    }));
    let layout = Layout::new(1, 4, 1);
    let steps = run_steps(&engine_of(&model, &layout), 4, 2, &random_batches(1, 2));
    let a = &steps.first.weights["model.layers.0.mlp.down_proj.lora_A.weight"];
    let largest = a
        .iter()
        .fold(0f32, |largest, value| largest.max(value.abs()));
    assert!((0.12..=0.125).contains(&largest), "{largest}");
    assert!(a[..16] != a[16..32]);
}

#[test]
fn a_programs_own_model_takes_adapters() {
    let model = with_adapters(&crate::language::weave());
    let layout = Layout::new(1, 2, 2);
    let batches = random_batches(2, 4);
    let steps = run_steps(&engine_of(&model, &layout), 4, 2, &batches);
    assert_alike(
        &steps,
        &run_steps(&engine_of(&model, &Layout::default()), 1, 4, &batches),
        layout,
    );
}

/// The second half of case D1, with given log-probabilities in place of two models'.
#[test]
fn dpo_has_the_papers_value() {
    struct Fixed(Vec<f32>);
    impl Head for Fixed {
        fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
            let scores =
                Tensor::<1>::from_floats(&self.0[..], &ctx.device()).reshape([1, 1, VOCAB]);
            Ok(
                Split::from_whole(x.sum_dim(2) * 0.0 + scores, Axis::new("vocab", VOCAB), ctx)?
                    .into(),
            )
        }
    }
    let model = |chosen: f32, rejected: f32| -> Arc<Model> {
        // Token 0 takes nearly all probability, so the other two have their logits as log-probabilities.
        let scores = [vec![0.0, chosen, rejected], vec![-50.0; VOCAB - 3]].concat();
        llama(1, |_| ())
            .build()
            .unwrap()
            .without_head()
            .head(|_| Fixed(scores))
            .unwrap()
            .into()
    };

    let batches = [vec![preference_pair(&[3], &[1], &[2], 4).unwrap()]];
    let reference = FrozenModel::Other(model(-11.0, -11.0), Weights::Fresh);
    let engine = sgd_engine(&model(-10.0, -12.0), &Layout::default()).frozen_model(reference);
    let losses = &run_steps(
        &engine.clone().objective(Arc::new(Dpo::new(0.1).unwrap())),
        1,
        1,
        &batches,
    )
    .losses[0];
    assert_close(losses.loss, 0.5981, 1e-4, "the loss");
    assert_close(losses.terms["rewards/margins"], 0.2, 1e-4, "the margin");
    assert_eq!(losses.terms["rewards/accuracies"], 1.0);

    // These logits exist already, which is another path than an output layer's.
    let losses = &run_steps(
        &engine.objective(Arc::new(Distillation::new(10.0, 0.0).unwrap())),
        1,
        1,
        &batches,
    )
    .losses[0];
    let softmax = |chosen: f64, rejected: f64| {
        let weights = [vec![0.0, chosen, rejected], vec![-5.0; VOCAB - 3]]
            .concat()
            .into_iter()
            .map(f64::exp);
        let total: f64 = weights.clone().sum();
        weights.map(move |weight| weight / total)
    };
    let expected: f64 = softmax(-1.1, -1.1)
        .zip(softmax(-1.0, -1.2))
        .map(|(p, q)| p * (p / q).ln())
        .sum();
    assert_close(losses.terms["distill/kl"], expected, 1e-3, "the divergence");
}

/// Cases D6, D9 and D10, and IPO as an objective of a program's own.
#[test]
fn each_answer_is_scored_as_if_it_were_alone() {
    struct Ipo;
    impl Objective for Ipo {
        fn loss(&self, logits: Logits, ctx: &Context) -> ashloom::Result<Loss> {
            let gap = |answers: Answers| {
                answers.chosen / answers.chosen_len - answers.rejected / answers.rejected_len
            };
            let own = Answers::of(logits, ctx)?;
            ctx.add_sequence_metric("chosen", own.chosen.clone());
            ctx.add_sequence_metric("rejected", own.rejected.clone());
            let frozen = Answers::of(ctx.frozen_logits()?, ctx)?;
            Ok(Loss::PerSequence((gap(own) - gap(frozen) - 5.0).square()))
        }

        fn needs_frozen_model(&self) -> bool {
            true
        }
    }

    let builder =
        sgd_engine(&built(&llama(2, |_| ())), &Layout::default()).objective(Arc::new(Ipo));
    launch(1, None, |world| {
        let engine = builder.build(world)?;
        let alone = |tokens: &[u32]| -> Result<f64, Error> {
            let logits = engine.logits(&Batch::of_tokens(tokens)?)?.unwrap();
            let log_probs = ashloom::burn::tensor::activation::log_softmax(logits, 2).to_data();
            let log_probs: Vec<f32> = log_probs.iter().collect();
            Ok((3..tokens.len())
                .map(|at| f64::from(log_probs[(at - 1) * VOCAB + tokens[at] as usize]))
                .sum())
        };

        let pair = preference_pair(&[1, 2, 3], &[4, 5], &[4, 5, 6], SEQ_LEN).unwrap();
        let mut padding = random_pair(0);
        padding.targets.fill(None);
        let losses = engine.evaluate(1, &[Batch::new(vec![padding, pair], 0)?])?;
        assert_close(
            losses.terms["chosen"],
            alone(&[1, 2, 3, 4, 5])?,
            1e-5,
            "chosen",
        );
        assert_close(
            losses.terms["rejected"],
            alone(&[1, 2, 3, 4, 5, 6])?,
            1e-5,
            "rejected",
        );
        assert_eq!((losses.count, losses.loss), (1, 25.0));
        Ok::<_, Error>(())
    })
    .unwrap();
}

pub const ON_PAIRS: &str = "--data pairs.jsonl --steps 6 --batch 4 --seq-len 24 --lr 0.01";

/// Also holds `pairs.jsonl`, and `base`: the model as a Hugging Face folder.
pub fn workspace() -> Workspace {
    let workspace = Workspace::new();
    let pair = |n: usize| json!({"prompt": format!("{n} + 1 = "), "chosen": format!("{}", n + 1), "rejected": "no idea"[..2 + n % 6]});
    workspace.write(
        "pairs.jsonl",
        (0..14)
            .map(|n| format!("{}\n", pair(n)))
            .collect::<String>(),
    );
    workspace.expect(0, "checkpoint export model.json --to base");
    workspace
}

fn scores(workspace: &Workspace, arguments: &str) -> Value {
    let (stdout, _) = workspace.expect(
        0,
        &format!("eval {arguments} --data pairs.jsonl --seq-len 24 --json"),
    );
    serde_json::from_str(&stdout).unwrap()
}

/// Cases L8, D2 and D3.
#[test]
fn every_objective_resumes_bit_for_bit_with_the_same_frozen_model() {
    let workspace = workspace();
    workspace.expect(0, "checkpoint export model.json --to teacher --seed 5");
    let on_text = "--data text.txt --steps 6 --batch 4 --seq-len 16 --lr 0.01";
    let runs = [
        format!(
            "--model base {on_text} --lora-rank 2 --set lora.dropout=0.1 --set lora.train_whole=ln_f"
        ),
        format!("--model base {on_text} --lora-rank 2 --precision bf16"),
        format!("--model base {on_text} --teacher teacher"),
        format!("--model model.json {ON_PAIRS} --set data.validation=0.2 --set eval.every=2"),
        format!("--model whole-0 {ON_PAIRS}"),
        format!("--model base {ON_PAIRS} --set dpo.reference=teacher"),
    ];
    for (number, flags) in runs.iter().enumerate() {
        let train = format!("train {flags} --dp 2 --zero 3 --pp 2");
        workspace.expect(0, &format!("{train} --out whole-{number}"));
        workspace.expect(0, &format!("{train} --out halves-{number} --stop-after 3"));
        workspace.expect(0, &format!("{train} --out halves-{number}"));
        let metrics = workspace.metrics(&format!("whole-{number}"));
        assert_eq!(
            metrics,
            workspace.metrics(&format!("halves-{number}")),
            "{flags}"
        );

        // The first weights, with any adapters, are the reference unless another is named.
        if number == 3 || number == 4 {
            assert_close(metrics[0]["loss"].as_f64().unwrap(), 2f64.ln(), 1e-6, flags);
            assert!(
                metrics[5]["rewards/margins"].as_f64().unwrap() > 0.01,
                "{flags}"
            );
        }
    }
    assert!(workspace.metrics("whole-3")[1]["val_rewards/accuracies"].is_f64());

    workspace.expect(0, "checkpoint reshard whole-4 --to resharded --tp 2");
    for (model, reference) in [
        ("whole-3", "model.json"),
        ("whole-4", "whole-0"),
        ("resharded", "whole-0"),
        ("whole-5", "teacher"),
    ] {
        let own = scores(&workspace, &format!("{model} --dp 2 --tp 2"));
        let stated = scores(
            &workspace,
            &format!("{model} --set dpo.reference={reference} --batch 5"),
        );
        assert!(
            own["pairs"] == 14
                && own["accuracy"] == stated["accuracy"]
                && own["loss"].as_f64().unwrap() < 0.69
        );
        for key in ["loss", "margin", "chosen_reward", "rejected_reward"] {
            assert_close(
                own[key].as_f64().unwrap(),
                stated[key].as_f64().unwrap(),
                1e-4,
                format_args!("{model}, {key}"),
            );
        }
    }

    workspace.expect(
        0,
        "checkpoint export model.json --to teacher --seed 6 --overwrite",
    );
    workspace.assert_refused(
        &format!("train {} --out whole-2", runs[2]),
        "the teacher or reference has other weights",
    );
    workspace.assert_refused(
        &format!("train {} --out whole-3 --set dpo.beta=0.2", runs[3]),
        "dpo.beta was 0.1 and is 0.2",
    );
}

/// Cases D7 and D9.
#[test]
fn pairs_that_teach_nothing_are_counted() {
    let workspace = workspace();
    let records = [
        json!({"prompt": "a prompt that fills the whole sequence", "chosen": "a", "rejected": "b"}),
        json!({"prompt": "p", "chosen": "same", "rejected": "same"}),
        json!({"prompt": "p", "chosen": "an answer that does not fit in", "rejected": "b"}),
        json!({"chosen": "p: yes", "rejected": "p: yes, but"}),
    ];
    workspace.write(
        "pairs.jsonl",
        records.map(|record| format!("{record}\n")).concat(),
    );
    let (_, log) = workspace.expect(0, &format!("train --model base {ON_PAIRS} --out run"));
    let expected = "warning: kept 3 pairs of the data, of which 1 are truncated at 24 tokens and 1 have identical answers; dropped 1";
    assert!(log.contains(expected), "{log}");
    assert!(
        workspace
            .metrics("run")
            .iter()
            .all(|step| step["loss"].is_f64())
    );
}

#[test]
fn bad_pairs_and_settings_are_refused() {
    let workspace = workspace();
    let good = r#"{"prompt": "p", "chosen": "a", "rejected": "b"}"#;
    let train = format!("train --model base {ON_PAIRS} --out run");
    for (flags, expected) in [
        ("--teacher base", "not distilled"),
        ("--set dpo.beta=0", "dpo.beta is 0.0"),
        (
            "--set distill.temperature=2 --set data.paths=text.txt",
            "no teacher",
        ),
        (
            "--set dpo.reference=base --set data.paths=text.txt",
            "no pairs of answers",
        ),
        ("--set run.seq_len=4", "has no pair"),
        ("--set dpo.reference=llama3-8b", "vocabulary"),
        (
            r#"--set eval.set=[{name="text",paths="text.txt"}]"#,
            "some does not",
        ),
    ] {
        workspace.assert_refused(&format!("{train} {flags}"), expected);
    }

    for (record, expected) in [
        (
            r#"{"prompt": "p", "chosen": "a"}"#,
            "line 2, has the fields",
        ),
        (
            r#"{"prompt": "p", "chosen": "a", "rejected": null}"#,
            "line 2, has null as `rejected`",
        ),
        (
            r#"{"prompt": "p", "chosen": 1, "rejected": "b"}"#,
            "line 2, has a number as `chosen`",
        ),
        (
            r#"{"question": "p", "chosen": "a", "rejected": "b"}"#,
            "line 2, has no `prompt`",
        ),
        (
            r#"{"prompt": "p", "chosen": [], "rejected": []}"#,
            "line 2, has no proper conversation",
        ),
        (
            r#"{"prompt": [{"role": "user", "content": "p"}], "chosen": "a", "rejected": "b"}"#,
            "line 2, is a conversation",
        ),
    ] {
        workspace.write("pairs.jsonl", format!("{good}\n{record}\n"));
        workspace.assert_refused(&train, &format!("pairs.jsonl, {expected}"));
    }
    assert!(!workspace.path("run").exists());
}

#[test]
fn settings_outside_their_ranges_are_refused() {
    use ashloom::train::optim::{AdamW, Ema};

    assert!(Dpo::new(0.0).is_err());
    assert!(Distillation::new(f32::NAN, 0.5).is_err());
    assert!(Distillation::new(1.0, 1.5).is_err());
    assert!(Ema::new(Arc::new(AdamW::default()), 1.0).is_err());
}
