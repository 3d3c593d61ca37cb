//! Reading and setting whole weights, their norms, and their moving average.

use std::sync::{Arc, Mutex};

use ashloom::parallel::{Error, HookError, LoadRules};
use ashloom::prelude::*;
use ashloom::train::testing::{Snapshot, Tensors};
use ashloom::train::{Moment, TrainHook};
use ashloom::{Batch, Result};
use serde::{Deserialize, Serialize};

use crate::command::Workspace;
use crate::common::*;
use crate::reference::assert_logits_close;
use crate::trainer::trainer;

const TABLE: &str = "model.embed_tokens.weight";
const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

fn everything() -> Layout {
    layout(2, 2, 2, |layout| layout.zero = 3)
}

fn values<const D: usize>(x: Tensor<D>) -> Vec<f32> {
    x.to_data().iter().collect()
}

fn norm(values: impl IntoIterator<Item = f32>) -> f64 {
    values
        .into_iter()
        .map(|value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt()
}

#[test]
fn a_weight_is_read_and_set_whole_under_any_layout() {
    let model = built(&llama(2, |_| ()));
    let batch = Batch::of_tokens(&[1, 2, 3, 4]).unwrap();
    let mut all_logits = Vec::new();
    for layout in [
        Layout::default(),
        everything(),
        layout(2, 1, 1, |layout| layout.zero = 1),
    ] {
        let builder = sgd_engine(&model, &layout);
        let results = launch(layout.ranks(), Some(1), |world| {
            let engine = builder.build(world)?;
            let fresh = Snapshot::of(&engine);
            let before = engine.logits(&batch)?;
            let read = [TABLE, DOWN].map(|path| engine.weight::<2>(path).unwrap());
            for (path, weight) in [TABLE, DOWN].into_iter().zip(read.clone()) {
                engine.set_weight(path, weight.flip([0]))?;
            }
            Ok::<_, Error>((
                fresh,
                (read.map(values), before.zip(engine.logits(&batch)?)),
            ))
        });
        let (fresh, by_rank): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
        let fresh = Snapshot::merge(fresh).unwrap().weights;
        for ([table, down], logits) in by_rank {
            assert!(table == fresh[TABLE] && down == fresh[DOWN], "{layout}");
            if let Some((before, after)) = logits {
                assert_ne!(values(before), values(after.clone()));
                all_logits.push(values(after));
            }
        }
    }
    all_logits
        .iter()
        .for_each(|logits| assert_logits_close(logits, &all_logits[0]));
}

#[test]
fn a_wrong_path_shape_or_value_is_refused() {
    let builder = sgd_engine(&built(&llama(2, |_| ())), &Layout::new(2, 1, 1));
    launch(2, Some(1), |world| {
        let engine = builder.build(world)?;
        let own = Tensor::<1>::full([16], engine.rank() as f32, &engine.device());
        for (error, expected) in [
            (
                engine.weight::<2>("table").unwrap_err(),
                "no parameter `table`",
            ),
            (
                engine.weight::<1>(TABLE).unwrap_err(),
                "[11, 16], and was read with 1",
            ),
            (
                engine.set_weight(TABLE, own.clone()).unwrap_err(),
                "a tensor of [16]",
            ),
            (
                engine.set_weight("model.norm.weight", own).unwrap_err(),
                "different values",
            ),
        ] {
            assert!(error.to_string().contains(expected), "{error}");
        }
        Ok::<_, Error>(())
    })
    .unwrap();
}

/// Keeps `DOWN` and its gradient from before each update, and `DOWN` from after it. It needs one rank.
#[derive(Default)]
struct History(Mutex<Vec<[Vec<f32>; 3]>>);

impl TrainHook for History {
    fn name(&self) -> &str {
        "history"
    }

    fn after_gradients(&self, moment: &mut Moment) -> Result<(), HookError> {
        let whole = Snapshot::merge([Snapshot::of(moment.engine())])?;
        self.0.lock().unwrap().push([
            whole.weights[DOWN].clone(),
            whole.gradients[DOWN].clone(),
            Vec::new(),
        ]);
        Ok(())
    }

    fn after_update(&self, moment: &mut Moment) -> Result<(), HookError> {
        self.0.lock().unwrap().last_mut().unwrap()[2] = values(moment.engine().weight::<2>(DOWN)?);
        Ok(())
    }
}

/// The [`History`] of a plain run of `model`.
fn history(workspace: &Workspace, model: &LlamaConfig, optimizer: &str) -> Vec<[Vec<f32>; 3]> {
    let history = Arc::new(History::default());
    let plain = trainer(workspace, "plain", model, |config| {
        config.optim.name = optimizer.into()
    });
    plain.hook(history.clone()).run().unwrap();
    history.0.lock().unwrap().clone()
}

#[test]
fn each_parameters_norms_are_logged_on_request() {
    let workspace = Workspace::new();
    let model = llama(2, |_| ());
    let history = history(&workspace, &model, "adamw");
    let logging = trainer(&workspace, "run", &model, |config| {
        config.run.param_norms_every = 3;
        config.parallel = everything();
    });
    logging.run().unwrap();

    for (line, [before, gradient, after]) in workspace.metrics("run").iter().zip(history) {
        let of_params: Vec<_> = line
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| name.starts_with("grad_norm/"))
            .collect();
        if line["step"].as_u64().unwrap() % 3 != 0 {
            assert!(of_params.is_empty());
            continue;
        }
        let total = norm(
            of_params
                .iter()
                .map(|(_, norm)| norm.as_f64().unwrap() as f32),
        );
        assert_close(
            total,
            line["grad_norm"].as_f64().unwrap(),
            1e-5,
            "all gradients",
        );

        let update = norm(
            after
                .iter()
                .zip(before)
                .map(|(after, before)| after - before),
        );
        for (kind, expected) in [
            ("grad", norm(gradient)),
            ("update", update),
            ("weight", norm(after)),
        ] {
            assert_close(
                line[format!("{kind}_norm/{DOWN}")].as_f64().unwrap(),
                expected,
                1e-3,
                kind,
            );
        }
    }
}

fn stored(workspace: &Workspace, model: &str, ema: bool) -> Tensors {
    let source = ashloom::registry()
        .resolve(workspace.path(model).to_str().unwrap())
        .unwrap();
    let mut rules = LoadRules::default();
    rules.ema = ema;
    let builder = Engine::builder(source.model().clone(), Layout::default())
        .weights(source.weights().clone(), rules);
    let weight = launch(1, Some(1), |world| builder.build(world)?.weight::<2>(DOWN))
        .unwrap()
        .swap_remove(0);
    Tensors::from([(DOWN.into(), values(weight))])
}

/// How far `weights` are from `start`, which shows a wrong average far better than the weights do.
fn moved(weights: &[f32], start: &[f32]) -> Tensors {
    Tensors::from([(
        DOWN.into(),
        weights.iter().zip(start).map(|(a, b)| a - b).collect(),
    )])
}

#[test]
fn the_average_survives_a_resume_on_another_layout_and_is_exported() {
    for optimizer in ["adamw", "muon"] {
        let workspace = Workspace::new();
        let model = llama(2, |_| ());
        let history = history(&workspace, &model, optimizer);
        let averaging = |layout: Layout| {
            trainer(&workspace, "run", &model, |config| {
                config.optim.name = optimizer.into();
                config.optim.ema_decay = Some(0.5);
                config.parallel = layout;
            })
        };
        averaging(everything()).stop_after(3).run().unwrap();
        averaging(Layout::new(1, 2, 1)).run().unwrap();
        workspace.expect(0, "checkpoint export run --to averaged --ema");

        // The shares of the six steps are 1, 2, ..., 32 of 63.
        let share_of = |step: usize, at: usize| history[step][2][at] * (1 << step) as f32 / 63.0;
        let start = &history[0][0];
        let expected: Vec<f32> = (0..start.len())
            .map(|at| (0..6).map(|step| share_of(step, at)).sum())
            .collect();
        let averaged = stored(&workspace, "averaged", false);
        assert_match(
            &moved(&averaged[DOWN], start),
            &moved(&expected, start),
            optimizer,
        );
        assert_eq!(averaged, stored(&workspace, "run", true));
        assert_match(
            &moved(&stored(&workspace, "run", false)[DOWN], start),
            &moved(&history[5][2], start),
            optimizer,
        );

        workspace.assert_refused("checkpoint export plain --to none --ema", "optim.ema_decay");
    }
}

#[test]
fn an_average_that_starts_late_leaves_the_optimizer_its_state() {
    let workspace = Workspace::new();
    let model = llama(2, |_| ());
    let history = history(&workspace, &model, "adamw");
    trainer(&workspace, "run", &model, |_| ())
        .stop_after(5)
        .run()
        .unwrap();
    trainer(&workspace, "run", &model, |config| {
        config.optim.ema_decay = Some(0.5)
    })
    .allow_change()
    .run()
    .unwrap();

    let [before, _, after] = &history[5];
    assert_eq!(&stored(&workspace, "run", false)[DOWN], after);
    let expected: Vec<f32> = before
        .iter()
        .zip(after)
        .map(|(before, after)| before + (after - before) * (32.0 / 63.0))
        .collect();
    assert_match(
        &stored(&workspace, "run", true),
        &Tensors::from([(DOWN.into(), expected)]),
        "the average",
    );
}

#[derive(Serialize, Deserialize)]
struct EpochLogger {}

struct LogEpoch(Box<dyn Head>);

impl Head for LogEpoch {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        ctx.add_metric("seen", Tensor::full([1], ctx.epoch(), &ctx.device()), 1.0);
        self.0.logits(x, ctx)
    }
}

impl Architecture for EpochLogger {
    const MODEL_TYPE: &'static str = "epoch_logger";

    fn build(&self) -> Result<Model> {
        llama(2, |_| ())
            .build()?
            .wrap_head(|_, head| LogEpoch(head))
    }
}

#[test]
fn a_model_reads_the_epoch_also_after_a_resume() {
    let workspace = Workspace::new();
    let run = || {
        trainer(&workspace, "run", &EpochLogger {}, |config| {
            config.parallel = Layout::new(2, 1, 2)
        })
    };
    run().stop_after(3).run().unwrap();
    run().run().unwrap();

    // Each step takes 4 of 10 samples.
    let lines = workspace.metrics("run");
    assert_eq!(lines.len(), 6);
    for (step, line) in lines.iter().enumerate() {
        assert_close(
            line["seen"].as_f64().unwrap(),
            0.4 * step as f64,
            1e-6,
            step,
        );
    }
}
