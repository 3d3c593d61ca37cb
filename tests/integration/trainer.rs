//! The trainer as a library: one's own data, models, optimizers, schedules and hooks.

use std::process::ExitCode;
use std::sync::Arc;

use ashloom::nn::Embedding;
use ashloom::parallel::HookError;
use ashloom::prelude::*;
use ashloom::train::config::ParamGroup;
use ashloom::train::data::DataSource;
use ashloom::train::optim::{Optimizer, StateSpec, Update, Updated};
use ashloom::train::{Moment, Result, TrainHook};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;
use crate::language::weave;

/// Random samples, each passed through a test's own edit.
struct Samples(u64, fn(u64, &mut Sample));

impl DataSource for Samples {
    fn count(&self) -> u64 {
        self.0
    }
    fn sample(&self, index: u64) -> Result<Sample> {
        let mut sample = random_sample(index, SEQ_LEN);
        self.1(index, &mut sample);
        Ok(sample)
    }
    fn fingerprint(&self) -> String {
        format!("{} random samples", self.0)
    }
}

/// Six steps of four samples, into the workspace's folder `run`.
pub fn trainer(
    workspace: &Workspace,
    run: &str,
    model: &impl Architecture,
    edit: impl FnOnce(&mut RunConfig),
) -> Trainer {
    let mut config = RunConfig::default();
    config.run.out = Some(workspace.path(run));
    config.run.steps = 6;
    config.run.batch = 4;
    config.run.seq_len = Some(SEQ_LEN);
    edit(&mut config);
    Trainer::new(ModelSource::fresh(model).unwrap(), config)
        .data(
            Arc::new(Samples(10, |_, _| ())),
            Some(Arc::new(Samples(3, |_, _| ()))),
        )
        .quiet()
}

#[test]
fn the_custom_model_resumes_on_another_layout() {
    let workspace = Workspace::new();
    let with_layout = |run, layout: Layout| {
        trainer(&workspace, run, &weave(), |config| {
            config.parallel = layout;
            config.optim.name = "muon".into();
            config.optim.group = vec![ParamGroup::frozen("blocks.0.*")];
        })
    };
    with_layout("whole", Layout::default()).run().unwrap();
    with_layout(
        "moved",
        layout(1, 2, 2, |layout| {
            layout.schedule = ScheduleKind::Interleaved
        }),
    )
    .stop_after(3)
    .run()
    .unwrap();
    with_layout(
        "moved",
        layout(2, 1, 3, |layout| {
            (layout.zero, layout.recompute) = (3, true)
        }),
    )
    .run()
    .unwrap();

    let saved = workspace.tensors("moved", 6);
    assert_match(
        &saved,
        &workspace.tensors("whole", 6),
        "the last checkpoint",
    );
    let state_of = |path: &str| {
        saved
            .keys()
            .filter_map(|name| name.strip_prefix(&format!("optimizer/{path}/")))
            .collect::<Vec<_>>()
    };
    assert_eq!(state_of("blocks.1.up.weight"), ["momentum"]);
    assert_eq!(
        [state_of("output.weight"), state_of("shift_gain")],
        [["exp_avg", "exp_avg_sq"]; 2]
    );
    assert!(state_of("blocks.0.q.weight").is_empty());
    for (got, expected) in workspace
        .metrics("moved")
        .iter()
        .zip(workspace.metrics("whole"))
    {
        ["loss", "z_loss", "shift_gate"].iter().for_each(|key| {
            assert_close(
                got[key].as_f64().unwrap(),
                expected[key].as_f64().unwrap(),
                1e-5,
                key,
            )
        });
    }
}

#[test]
fn a_registered_model_has_every_subcommand() {
    let workspace = Workspace::new();
    let registry = ashloom::registry().with_preset("weave-tiny", &weave());
    let run = |arguments: &str| {
        let path = |word: &str| {
            if ["run", "text.txt"].contains(&word) {
                workspace.path(word).into_os_string()
            } else {
                word.into()
            }
        };
        ashloom::cli::run(&registry, format!("weave {arguments}").split(' ').map(path))
    };
    let train = "train --model weave-tiny --data text.txt --out run --steps 2 --seq-len 8 --pp 2 --set model.vocab_size=256";
    assert_eq!(
        run(&format!("{train} --set model.layer=2")),
        ExitCode::from(2)
    );
    assert_eq!(
        run(&format!("{train} --set model.layers=2")),
        ExitCode::SUCCESS
    );
    assert!(
        !workspace
            .tensors("run", 2)
            .keys()
            .any(|name| name.contains("blocks.2"))
    );
    assert_eq!(run("eval run --data text.txt --tp 2"), ExitCode::SUCCESS);
    assert_eq!(run("generate run --max-tokens 0"), ExitCode::SUCCESS);
    workspace.assert_refused("generate run", "the model type `weave` is not implemented");
}

#[test]
fn groups_set_the_optimizer_rate_and_decay_of_their_parameters() {
    /// Overwrites each weight with what it was told.
    struct Echo;

    impl Optimizer for Echo {
        fn state(&self, _: &Param) -> Vec<StateSpec> {
            Vec::new()
        }
        fn update(&self, update: Update) -> ashloom::Result<Updated> {
            Ok((
                update.weight.zeros_like() + (update.lr + 100.0 * update.weight_decay),
                Vec::new(),
            ))
        }
    }

    let workspace = Workspace::new();
    let toml = "[optim]\nname = 'echo'\nschedule = 'steps'\n\
                [[optim.group]]\npattern = '*.mlp.*'\nlr_scale = 0.5\nweight_decay = 0.25\n\
                [[optim.group]]\npattern = '*.up_proj.*'\nweight_decay = 0\n\
                [[optim.group]]\npattern = 'model.norm.*'\noptimizer = 'sgd'\nlr_scale = 0\n";
    workspace.write("run.toml", toml);
    let optim = RunConfig::from_file(workspace.path("run.toml"))
        .unwrap()
        .optim;
    let trainer = trainer(&workspace, "run", &llama(1, |_| ()), |config| {
        config.optim = optim
    });
    trainer
        .optimizer("echo", Echo)
        .lr_schedule("steps", |step| 2.0 * step as f64)
        .stop_after(1)
        .run()
        .unwrap();
    let saved = workspace.tensors("run", 1);
    let told = [
        "self_attn.q_proj",
        "input_layernorm",
        "mlp.down_proj",
        "mlp.up_proj",
    ]
    .map(|name| saved[&format!("model.layers.0.{name}.weight")][0]);
    assert_eq!(
        (told, saved["model.norm.weight"][0]),
        ([12.0, 2.0, 26.0, 1.0], 1.0)
    );
}

/// Counts its calls in its saved state, and stops the run from one rank at step 3.
struct Counter;

impl Counter {
    fn count(moment: &mut Moment, what: &str) -> std::result::Result<(), HookError> {
        let count = moment.state()[what].as_u64().unwrap_or(0) + 1;
        moment.state()[what] = json!(count);
        moment.log(what, count as f64)
    }
}

impl TrainHook for Counter {
    fn name(&self) -> &str {
        "counter"
    }
    fn after_gradients(&self, moment: &mut Moment) -> std::result::Result<(), HookError> {
        assert!(
            moment
                .engine()
                .shards()
                .all(|shard| shard.gradient().is_some())
                && moment.metric("grad_norm").is_some()
        );
        Self::count(moment, "reductions")
    }
    fn after_update(&self, moment: &mut Moment) -> std::result::Result<(), HookError> {
        if moment.step() == 3 && moment.engine().rank() == 1 {
            moment.stop();
        }
        Self::count(moment, "updates")
    }
    fn after_evaluation(&self, moment: &mut Moment) -> std::result::Result<(), HookError> {
        assert!(moment.metric("val_loss").is_some());
        Self::count(moment, "evaluations")
    }
    fn before_save(&self, moment: &mut Moment) -> std::result::Result<(), HookError> {
        Self::count(moment, "saves")
    }
}

#[test]
fn hooks_log_keep_state_across_a_resume_and_stop_the_run() {
    let workspace = Workspace::new();
    let edit =
        |config: &mut RunConfig| (config.parallel, config.eval.every) = (Layout::new(2, 1, 1), 2);
    let trainer = trainer(&workspace, "run", &llama(1, |_| ()), edit).hook(Arc::new(Counter));
    assert_eq!(
        [trainer.run().unwrap().step, trainer.run().unwrap().step],
        [3, 6]
    );
    let last = workspace.metrics("run").remove(5);
    assert_eq!(
        ["reductions", "updates", "evaluations", "saves"].map(|key| last[key].as_f64().unwrap()),
        [6.0, 6.0, 3.0, 2.0]
    );
}

#[test]
fn a_rank_that_fails_ends_the_run_and_is_named() {
    struct Faulty(bool);

    impl TrainHook for Faulty {
        fn name(&self) -> &str {
            "faulty"
        }
        fn after_update(&self, moment: &mut Moment) -> std::result::Result<(), HookError> {
            match (moment.engine().rank(), moment.step(), self.0) {
                (2, 4, true) => panic!("a test's own panic"),
                (2, 4, false) => Err("out of luck".into()),
                _ => Ok(()),
            }
        }
    }

    let workspace = Workspace::new();
    let trainer = || {
        trainer(&workspace, "run", &llama(2, |_| ()), |config| {
            (
                config.parallel,
                config.checkpoint.every,
                config.checkpoint.background,
            ) = (Layout::new(2, 1, 2), 2, false)
        })
    };
    for (panics, expected) in [
        (true, "rank 2: panicked: a test's own panic"),
        (false, "rank 2: the hook `faulty` failed: out of luck"),
    ] {
        let error = trainer().hook(Arc::new(Faulty(panics))).run().unwrap_err();
        assert!(
            error.to_string() == expected && !error.is_bad_input(),
            "{error}"
        );
        assert_eq!(workspace.list("run/checkpoints"), ["step-00000002"]);
    }
    assert!(
        workspace
            .read("run/logs/workerlog.3")
            .contains("stopped because rank 2 failed")
    );
    assert_eq!(trainer().run().unwrap().step, 6);
}

#[test]
fn a_batch_with_every_target_masked_is_a_reported_skip() {
    let workspace = Workspace::new();
    let masked = Arc::new(Samples(8, |_, sample| sample.targets.fill(None)));
    let edit = |config: &mut RunConfig| {
        (config.parallel, config.checkpoint.every) = (Layout::new(2, 1, 2), 5)
    };
    trainer(&workspace, "run", &llama(2, |_| ()), edit)
        .data(masked, None)
        .run()
        .unwrap();
    assert!(
        workspace
            .metrics("run")
            .iter()
            .all(|line| line["skipped"] == "every target is masked" && line["loss"] == 0.0)
    );
    assert!(workspace.tensors("run", 6) == workspace.tensors("run", 5));
    assert!(
        workspace
            .tensors("run", 6)
            .values()
            .flatten()
            .all(|value| value.is_finite())
    );
}

/// A model whose one block multiplies by the field `poison` at the given steps.
#[derive(Serialize, Deserialize, Clone)]
struct Poisoned {
    steps: Vec<u64>,
}

impl Architecture for Poisoned {
    const MODEL_TYPE: &'static str = "poisoned";

    fn build(&self) -> ashloom::Result<Model> {
        struct Output(Embedding);
        impl Head for Output {
            fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
                self.0.logits(x, ctx)
            }
        }
        let table = |scope: &Scope| {
            Embedding::new(
                &scope.shared(),
                Axis::new("vocab", VOCAB),
                Axis::new("embed", 4),
                Init::Normal(1.0),
            )
        };
        Model::builder(VOCAB, SEQ_LEN, table)
            .blocks(2, |_, _| self.clone())
            .head(|scope| Output(table(scope)))
    }
}

impl Block for Poisoned {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        Ok(if self.steps.contains(&ctx.step()) {
            x * ctx.field("poison").unwrap()
        } else {
            x
        })
    }
}

#[test]
fn a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all_and_a_streak_ends_the_run() {
    let poisons: [fn(u64, &mut Sample); 2] = [
        |index, sample| {
            drop(sample.fields.insert(
                "poison".into(),
                vec![if index == 3 { f32::NAN } else { 1.0 }; SEQ_LEN],
            ))
        },
        |index, sample| {
            drop(sample.fields.insert(
                "poison".into(),
                vec![if index == 3 { f32::INFINITY } else { 1.0 }; SEQ_LEN],
            ))
        },
    ];
    for poison in poisons {
        let workspace = Workspace::new();
        let trainer = trainer(
            &workspace,
            "run",
            &Poisoned {
                steps: vec![2, 4, 5],
            },
            |config| {
                config.parallel = layout(2, 1, 2, |layout| layout.zero = 2);
                config.optim.max_skips = 2;
                config.checkpoint.every = 1;
                config.checkpoint.keep = 9;
            },
        );
        let error = trainer
            .data(Arc::new(Samples(4, poison)), None)
            .run()
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("diverged at step 5: the gradient was not finite for 2 steps in a row"),
            "{error}"
        );
        let skipped: Vec<_> = workspace
            .metrics("run")
            .iter()
            .map(|line| {
                (
                    line["skipped"].is_string(),
                    line["grad_norm"] == Value::Null,
                )
            })
            .collect();
        assert_eq!(
            skipped,
            [false, true, false, true, true].map(|skip| (skip, skip))
        );
        assert!((0..4).all(|rank| {
            workspace
                .read(&format!("run/logs/workerlog.{rank}"))
                .contains("skipped the update of step 2")
        }));
        let saved = [1, 2, 3, 4].map(|step| workspace.tensors("run", step));
        assert!(
            saved[0] == saved[1]
                && saved[1] != saved[2]
                && saved[3].values().flatten().all(|value| value.is_finite())
        );
    }
}

#[test]
fn weights_that_are_not_finite_are_never_saved() {
    let workspace = Workspace::new();
    let error = trainer(&workspace, "run", &llama(1, |_| ()), |config| {
        (config.optim.lr, config.run.steps) = (1e300, 1)
    })
    .run()
    .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("is not finite, so training has diverged")
            && workspace.list("run/checkpoints") == ["step-00000001.partial"],
        "{error}"
    );
}
