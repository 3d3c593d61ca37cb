//! Exact runs: the same bits under every layout, and what is refused because it would break that.

use std::ops::Range;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ashloom::parallel::{EngineBuilder, HookError, Precision};
use ashloom::prelude::*;
use ashloom::train::objective::Dpo;
use ashloom::train::optim::Sgd;
use ashloom::train::{Error, Moment, TrainHook};
use ashloom::{Key, Loss, Objective};
use serde_json::Value;

use crate::command::Workspace;
use crate::common::*;
use crate::language::weave;
use crate::{objectives, reference};

const BATCH: usize = 8;
const SCHEDULES: [ScheduleKind; 4] = [
    ScheduleKind::Gpipe,
    ScheduleKind::OneFOneB,
    ScheduleKind::Interleaved,
    ScheduleKind::ZeroBubble,
];

/// `sizes` with all else drawn, on 2 to `most_ranks` times its ranks; and a size of micro-batch. It suits a model of 4 blocks.
fn drawn(case: u64, sizes: &Layout, most_ranks: usize) -> (Layout, usize) {
    let draw =
        |name: &str, values: usize| (Key::new(case).named(name).bits() % values as u64) as usize;
    let mut shapes = vec![(1, 1)];
    shapes.extend([(2, 1), (1, 2), (4, 1), (2, 2), (1, 4), (4, 2), (2, 4)]);
    shapes.retain(|(dp, pp)| (2.min(most_ranks)..=most_ranks).contains(&(dp * pp)));

    let mut layout = sizes.clone();
    (layout.dp, layout.pp) = shapes[draw("shape", shapes.len())];
    layout.zero = draw("zero", 4) as u8;
    layout.recompute = draw("recompute", 2) == 1;
    layout.schedule = SCHEDULES[draw("schedule", 4)];
    if layout.zero > 0 && layout.dp == 4 && draw("hybrid", 2) == 1 {
        layout.shard_group = Some(2);
    }
    if layout.chunks() > 4 {
        layout.schedule = ScheduleKind::ZeroBubble;
    }
    let micro_batch = 1 << draw("micro-batch", 3);
    let micro_batch = layout
        .micro_batch_size(BATCH, SEQ_LEN, Some(micro_batch))
        .unwrap_or(1);
    (layout, micro_batch)
}

/// Compares exact runs under drawn layouts with that on `sizes`, which it returns.
pub fn assert_same_bits(
    engine: &dyn Fn(&Layout) -> EngineBuilder,
    sizes: &Layout,
    batches: &[Vec<Sample>],
    cases: Range<u64>,
) -> Steps {
    let expected = run_steps(&engine(sizes).exact(), sizes.ranks(), BATCH, batches);
    assert!(expected.norms.iter().all(|norm| norm.is_normal()));
    for case in cases {
        let (layout, micro_batch) = drawn(case, sizes, 8 / sizes.ranks().min(4));
        let got = run_steps(
            &engine(&layout).exact(),
            layout.ranks(),
            micro_batch,
            batches,
        );
        assert_eq!(got.losses, expected.losses, "{layout}");
        assert_eq!(got.norms, expected.norms, "{layout}");
        assert!(got == expected, "{layout}: the tensors differ");
    }
    expected
}

pub fn gpt_with_dropout() -> Arc<Model> {
    built(&gpt(4, |config| {
        config.resid_pdrop = 0.2;
        config.attn_pdrop = 0.2;
        config.embd_pdrop = 0.2;
    }))
}

#[test]
fn every_kind_of_model_and_training_has_the_same_bits_under_drawn_layouts() {
    let batches = uneven_batches(4);
    let tied = built(&llama(4, |config| config.attention_dropout = 0.2));
    let odd_heads = built(&llama(4, |config| {
        config.hidden_size = 24;
        config.num_attention_heads = 6;
        config.num_key_value_heads = Some(1);
    }));
    // The loss of this one goes through its logits in blocks, if its gradient is known in advance.
    let large_vocabulary = built(&llama(4, |config| {
        config.vocab_size = 20_000;
        config.tie_word_embeddings = false;
    }));
    let long: Vec<_> = vec![
        (0..BATCH as u64)
            .map(|row| random_sample(row, 300))
            .collect(),
    ];
    let router =
        ashloom::registry().resolve(fixture("deepseek-v3").join("config.json").to_str().unwrap());
    let mut four_blocks = RunConfig::default();
    four_blocks.set("model.num_hidden_layers=4").unwrap();
    let with_balancing_bias = router
        .unwrap()
        .configured(&four_blocks)
        .unwrap()
        .model()
        .clone();

    let one = Layout::default();
    let split_sequence = layout(1, 3, 1, |layout| layout.sequence_parallel = true);
    let mut cases = (0..).step_by(6).map(|first| first..first + 6);
    for (model, sizes, batches) in [
        (&gpt_with_dropout(), &one, &batches),
        (&tied, &Layout::new(1, 2, 1), &batches),
        (&tied, &data_layout(1, 2, 1), &batches),
        (&odd_heads, &split_sequence, &batches),
        (&large_vocabulary, &one, &long),
        (&built(&moe(4, |_| ())), &one, &batches),
        (&with_balancing_bias, &one, &batches),
        (&built(&weave()), &one, &batches),
    ] {
        let engine = |layout: &Layout| adamw_engine(model, layout);
        let exact = assert_same_bits(&engine, sizes, batches, cases.next().unwrap());
        let usual = run_steps(&engine(sizes), sizes.ranks(), BATCH, &batches[..1]);
        assert_match(&exact.first.gradients, &usual.first.gradients, sizes);
    }

    let muon = |layout: &Layout| {
        adamw_engine(&tied, layout)
            .training(reference::muon)
            .precision(Precision::Bf16)
    };
    assert_same_bits(&muon, &one, &batches, cases.next().unwrap());
    let adapted = objectives::with_adapters(&llama(4, |_| ()));
    let lora = |layout: &Layout| objectives::engine_of(&adapted, layout);
    assert_same_bits(&lora, &one, &batches, cases.next().unwrap());
    for model in [&tied, &adapted] {
        let dpo = |layout: &Layout| {
            objectives::engine_of(model, layout).objective(Arc::new(Dpo::new(0.3).unwrap()))
        };
        assert_same_bits(
            &dpo,
            &one,
            &objectives::random_pairs(4, BATCH),
            cases.next().unwrap(),
        );
    }
}

/// Commands for 20 steps of GPT-2 with dropout and of Llama, each in f32 and in bf16. Their products are large enough for
/// several threads.
pub fn runs(workspace: &Workspace) -> Vec<String> {
    workspace.write("long.txt", workspace.read("text.txt").repeat(3));
    let shared = "train --data long.txt --steps 20 --batch 8 --seq-len 48 --lr 0.01 --set data.validation=0.2 --eval-every 8";
    let gpt = "--model model.json --set model.n_layer=4 --set model.n_inner=3000";
    let llama = "--model llama-tiny --set model.hidden_size=48 --set model.num_attention_heads=6 \
                 --set model.num_key_value_heads=6 --set model.intermediate_size=1000";
    let mut runs = Vec::new();
    for model in [gpt, llama] {
        runs.extend(
            ["f32", "bf16"].map(|precision| format!("{shared} {model} --precision {precision}")),
        );
    }
    runs
}

/// The flags of a drawn layout, and its number of ranks.
pub fn drawn_flags(case: u64, most_ranks: usize) -> (usize, String) {
    let (layout, micro_batch) = drawn(case, &Layout::default(), most_ranks);
    let Layout {
        dp,
        pp,
        zero,
        schedule,
        recompute,
        ..
    } = layout;
    let flags = format!(
        "--dp {dp} --pp {pp} --zero {zero} --schedule {schedule} --micro-batch {micro_batch} --threads {} \
         --set parallel.recompute={recompute}",
        1 + case % 3
    );
    (layout.ranks(), flags)
}

fn json_of(workspace: &Workspace, command: &str) -> Value {
    serde_json::from_str(&workspace.expect(0, &format!("{command} --json")).0).unwrap()
}

fn digest(workspace: &Workspace, model: &str) -> String {
    json_of(workspace, &format!("checkpoint inspect {model}"))["digest"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[track_caller]
pub fn assert_same_run(workspace: &Workspace, run: &str, reference: &str) {
    assert_eq!(workspace.metrics(run), workspace.metrics(reference));
    assert_eq!(digest(workspace, run), digest(workspace, reference));
    assert_eq!(
        json_of(workspace, &format!("checkpoint diff {run} {reference}"))["identical"],
        true
    );
}

#[test]
fn drawn_layouts_and_three_kills_give_one_digest_and_do_not_without_the_flag() {
    let workspace = Workspace::new();
    for (case, run) in (0..).zip(runs(&workspace)) {
        let plain = format!("plain-{case}");
        workspace.expect(0, &format!("{run} --exact --threads 1 --out {plain}"));
        let (_, flags) = drawn_flags(case, 8);
        workspace.expect(0, &format!("{run} --exact {flags} --out drawn-{case}"));
        assert_same_run(&workspace, &format!("drawn-{case}"), &plain);

        let killed = format!("{run} --exact --save-every 2 --out killed-{case}");
        for steps in [5, 10, 15] {
            let (_, flags) = drawn_flags(20 * case + steps, 8);
            let mut command = workspace.command(&format!("{killed} {flags}"));
            let mut child = command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let metrics = workspace.path(&format!("killed-{case}/metrics.jsonl"));
            while std::fs::read_to_string(&metrics)
                .unwrap_or_default()
                .lines()
                .count()
                < steps as usize
            {
                assert!(
                    child
                        .try_wait()
                        .unwrap()
                        .is_none_or(|status| status.success())
                );
                std::thread::sleep(Duration::from_millis(2));
            }
            child.kill().unwrap();
            child.wait().unwrap();
        }
        workspace.expect(0, &format!("{killed} --threads 3"));
        assert_same_run(&workspace, &format!("killed-{case}"), &plain);
    }

    let run = &runs(&workspace)[2];
    workspace.expect(0, &format!("{run} --out usual"));
    workspace.expect(0, &format!("{run} --dp 2 --out usual-on-two"));
    assert_ne!(
        digest(&workspace, "usual"),
        digest(&workspace, "usual-on-two")
    );
}

#[test]
fn a_diff_names_each_tensor_and_its_distance_and_a_digest_survives_conversions() {
    let workspace = Workspace::new();
    workspace.train("--out run --tp 2 --save-every 11");
    workspace.expect(0, "checkpoint export run --to exported --dtype f32");
    assert_eq!(digest(&workspace, "run"), digest(&workspace, "exported"));
    assert!(
        workspace
            .expect(0, "checkpoint diff exported run")
            .0
            .starts_with("identical")
    );

    let [before, after] = [11, 12].map(|step| workspace.tensors("run", step));
    let found = json_of(
        &workspace,
        "checkpoint diff run@11 run --memory-budget 8MiB",
    );
    assert_eq!(found["tensors"], after.len());
    let differences = found["differences"].as_array().unwrap();
    assert_eq!(
        differences.len(),
        after
            .iter()
            .filter(|&(name, values)| before[name] != *values)
            .count()
    );
    for difference in differences {
        let name = difference["name"].as_str().unwrap();
        let distances = before[name]
            .iter()
            .zip(&after[name])
            .map(|(&a, &b)| (f64::from(a) - f64::from(b)).abs());
        assert_eq!(
            difference["values"],
            distances.clone().filter(|&distance| distance > 0.0).count()
        );
        assert_eq!(difference["max_abs"], distances.fold(0.0, f64::max));
    }
    assert!(
        workspace
            .expect(0, "checkpoint diff run llama-tiny")
            .0
            .contains("only in the second  lm_head.weight")
    );
}

#[test]
fn a_resume_that_changes_what_the_bits_depend_on_is_refused() {
    let workspace = Workspace::new().with_experts();
    let run = format!("{} --out run", crate::command::RUN);
    workspace.train("--out run --exact --tp 2 --stop-after 2");
    for (flags, expected) in [
        ("--tp 2", "run.exact was true and is false"),
        (
            "--exact",
            "parallel.tp, on which an exact run's bits depend, was 2 and is 1",
        ),
        ("--exact --tp 2 --cp 2", "parallel.cp"),
        (
            "--exact --tp 2 --sequence-parallel",
            "parallel.sequence_parallel",
        ),
        ("--exact --tp 2 --precision bf16", "run.precision"),
        ("--exact --tp 2 --dp 2 --ep 2", "--exact cannot have ep 2"),
        ("--exact --graphs", "--exact cannot have --graphs"),
    ] {
        workspace.assert_refused(&format!("{run} {flags}"), expected);
    }

    // This test's own program is another build.
    let config = RunConfig::from_file(workspace.path("run/config.toml")).unwrap();
    let source = ashloom::registry()
        .resolve(workspace.path("model.json").to_str().unwrap())
        .unwrap();
    let error = Trainer::new(source, config).run().unwrap_err().to_string();
    assert!(error.contains("the build, on which"), "{error}");

    assert!(
        workspace
            .train("--out run --exact --allow-change")
            .contains("accepted a change: parallel.tp")
    );
}

/// Cross-entropy times a factor, for the sequences that start with the token 0.
struct Scaled(f32);

impl Objective for Scaled {
    fn loss(&self, logits: Logits, ctx: &Context) -> ashloom::Result<Loss> {
        let is_chosen = ctx.tokens().narrow(1, 0, 1).equal_elem(0).float();
        Ok(Loss::PerToken(
            logits.cross_entropy(ctx)?.loss * (is_chosen * self.0 + 1.0),
        ))
    }
}

#[test]
fn a_gradient_beyond_the_range_fails_the_step_on_every_layout_and_one_within_it_is_right() {
    let model = built(&llama(4, |_| ()));
    let mut batches = random_batches(1, BATCH);
    batches[0][5].inputs[0] = 0;
    for layout in [Layout::default(), Layout::new(4, 1, 2)] {
        let engine = |factor| sgd_engine(&model, &layout).objective(Arc::new(Scaled(factor)));
        let exact = run_steps(&engine(1e3).exact(), layout.ranks(), 1, &batches);
        let usual = run_steps(&engine(1e3), layout.ranks(), 1, &batches);
        assert_match(&exact.first.gradients, &usual.first.gradients, &layout);

        let error = try_steps(&engine(1e6).exact(), layout.ranks(), 1, &batches, |world| {
            world
        })
        .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("beyond the range of an exact run"),
            "{error}"
        );
    }

    let workspace = Workspace::new();
    let mut config = RunConfig::default();
    config.run.out = Some(workspace.path("run"));
    config.run.exact = true;
    config.run.steps = 1;
    config.run.batch = BATCH;
    config.run.seq_len = Some(SEQ_LEN);
    let trainer = Trainer::new(ModelSource::fresh(&llama(1, |_| ())).unwrap(), config);
    let _ = trainer
        .data(Arc::new(batches.remove(0)), None)
        .objective(Scaled(1e7))
        .quiet()
        .run();
    assert!(
        workspace
            .read("run/metrics.jsonl")
            .contains("too large for the integers of --exact")
    );
}

/// Small weights and a large batch make each sequence's gradient tiny, and SGD does not scale it up again.
#[test]
fn a_deep_model_learns_the_same_from_a_large_batch_under_sgd() {
    let model = built(&llama(24, |config| config.initializer_range = 0.02));
    let batches = random_batches(2, 256);
    let engine = sgd_engine(&model, &Layout::default()).training(with_decay(Sgd::new(0.9)));
    let exact = run_steps(&engine.clone().exact(), 1, 256, &batches);
    let usual = run_steps(&engine, 1, 256, &batches);

    // Unlike the usual bound, this one has no allowance for tensors that are small beside the others.
    for (name, expected) in &usual.last.optimizer {
        let norm = |values: &mut dyn Iterator<Item = f32>| {
            values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
        };
        let error = norm(
            &mut exact.last.optimizer[name]
                .iter()
                .zip(expected)
                .map(|(a, b)| a - b),
        );
        assert!(
            error <= 1e-4 * norm(&mut expected.iter().copied()),
            "`{name}` is off by {error}"
        );
    }
}

/// Adds a term that depends on the calls so far, which each rank counts for itself.
struct Unsteady(AtomicUsize);

impl Objective for Unsteady {
    fn loss(&self, logits: Logits, ctx: &Context) -> ashloom::Result<Loss> {
        let loss = logits.cross_entropy(ctx)?.loss;
        let term = loss.clone().sum() * self.0.fetch_add(1, Relaxed) as f32;
        ctx.add_loss("unsteady", term, Per::Token, 0.1);
        Ok(Loss::PerToken(loss))
    }
}

#[test]
fn a_term_or_a_hook_that_could_break_exactness_is_refused() {
    let model = llama(1, |_| ());
    let engine = sgd_engine(&built(&model), &Layout::default()).exact();
    let engine = engine.objective(Arc::new(Unsteady(AtomicUsize::new(0))));
    let error = try_steps(&engine, 1, 1, &random_batches(1, 2), |world| world).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("cannot be exact: step 1 was computed twice, and the term `unsteady`"),
        "{error}"
    );

    struct Shrinks(bool);

    impl TrainHook for Shrinks {
        fn name(&self) -> &str {
            "shrinks"
        }
        fn is_exact(&self) -> bool {
            self.0
        }
        fn after_update(&self, moment: &mut Moment) -> Result<(), HookError> {
            let weight = moment.engine().weight::<1>("model.norm.weight")?;
            Ok(moment
                .engine()
                .set_weight("model.norm.weight", weight * 0.9)?)
        }
    }

    let workspace = Workspace::new();
    let run = |is_exact: bool| -> Result<_, Error> {
        let mut config = RunConfig::default();
        config.run.out = Some(workspace.path(&is_exact.to_string()));
        config.run.exact = true;
        config.run.steps = 2;
        config.run.seq_len = Some(SEQ_LEN);
        let trainer = Trainer::new(ModelSource::fresh(&model)?, config);
        trainer
            .data(Arc::new(random_batches(1, 12).remove(0)), None)
            .hook(Arc::new(Shrinks(is_exact)))
            .quiet()
            .run()
    };
    assert!(
        run(false)
            .unwrap_err()
            .to_string()
            .contains("the hook `shrinks` sets weights")
    );
    run(true).unwrap();
}

#[test]
fn a_plan_counts_the_integers() {
    let workspace = Workspace::new();
    let gradients = |flag: &str| {
        let plan = json_of(
            &workspace,
            &format!("plan --model llama3-8b --ranks 1 --memory 999GiB {flag}"),
        );
        plan["layouts"][0]["memory"]["gradients"].as_f64().unwrap()
    };
    // The largest weight, the embedding, also has its gradient in floats for a moment.
    let expected = 4.0 * (8_030_261_248.0 + 128_256.0 * 4096.0);
    assert_close(
        gradients("--exact") - gradients(""),
        expected,
        1e-6,
        "the further bytes",
    );
}
