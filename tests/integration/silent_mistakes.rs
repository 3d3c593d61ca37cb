//! Mistakes in a model's code that would give wrong results in silence, and the right way for each.

use std::sync::Arc;

use ashloom::burn::tensor::Distribution;
use ashloom::prelude::*;
use ashloom::train::testing::check_layouts;

use crate::command::{RUN, Workspace};
use crate::common::*;
use crate::custom_model::Weave;
use crate::experts::model_of;
use crate::language::{Forward, custom, sequence_parallel, shifted};

fn failure(model: &Arc<Model>, layout: &Layout) -> String {
    let steps = try_steps(
        &sgd_engine(model, layout),
        layout.ranks(),
        1,
        &random_batches(1, 2),
        |world| world,
    );
    steps.unwrap_err().to_string()
}

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(message.contains(expected), "{message}");
}

/// A model with one block of `forward`, in which every part says that it is tokenwise.
fn tokenwise(forward: fn(Tensor<3>, &Context) -> ashloom::Result<Tensor<3>>) -> Arc<Model> {
    struct Tokenwise(fn(Tensor<3>, &Context) -> ashloom::Result<Tensor<3>>);
    impl Block for Tokenwise {
        fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
            self.0(x, ctx)
        }
        fn is_tokenwise(&self) -> bool {
            true
        }
    }
    model_of(VOCAB, 1, |_, _| Tokenwise(forward))
}

fn ways_to_split() -> [Layout; 4] {
    let everything = layout(2, 2, 1, |layout| {
        (layout.cp, layout.sequence_parallel, layout.recompute) = (3, true, true)
    });
    [
        Layout::new(2, 2, 1),
        sequence_parallel(),
        data_layout(1, 5, 1),
        everything,
    ]
}

#[test]
fn an_undeclared_shift_is_refused_before_it_corrupts_generation() {
    let model = tokenwise(|x, ctx| {
        let heads = Split::from_whole(x, Axis::new("heads", 2).of_width(4), ctx)?;
        heads
            .map_with([], &[], ctx, |x, []| x.clone() + shifted(x))?
            .into_whole(ctx)
    });
    let builder = sgd_engine(&model, &Layout::default());
    let error = launch(1, Some(1), |world| {
        builder.build(world)?.generation(8).extend(&[1])
    })
    .unwrap_err();
    assert_says(
        &error.to_string(),
        "in block 0, operations mix the axis `seq`, so generation",
    );
}

#[test]
fn a_loss_that_mixes_positions_is_refused_where_they_are_split() {
    let model = tokenwise(|x, ctx| {
        ctx.add_loss(
            "spread",
            x.clone().square().mean_dim(1).sum(),
            Per::Sequence,
            1.0,
        );
        Ok(x)
    });
    for layout in [sequence_parallel(), data_layout(1, 2, 1)] {
        assert_says(
            &failure(&model, &layout),
            "the loss `spread` mixes the axis `seq`",
        );
    }
    check_layouts(model, &[Layout::new(2, 2, 1)]).unwrap();
}

#[test]
fn a_loss_that_pools_the_batch_is_refused_even_on_one_rank() {
    let model = tokenwise(|x, ctx| {
        let usage = x.clone().exp().mean_dim(0).mean_dim(1);
        ctx.add_loss(
            "pooled",
            usage.square().sum() * x.dims()[0] as f32,
            Per::Sequence,
            1.0,
        );
        Ok(x)
    });
    assert_says(
        &failure(&model, &Layout::default()),
        "in block 0, the loss `pooled` is not a sum over the batch's sequences",
    );
}

#[test]
fn a_loss_for_each_sequence_holds_under_every_layout() {
    let model = tokenwise(|x, ctx| {
        let sums = ctx.sum_over_sequence(x.clone())?; // [batch, embed]
        ctx.add_sequence_loss("drift", sums.square().sum_dim(1).flatten(0, 1), 0.3);
        let targets = ctx.sum_over_sequence(ctx.targets().float().unsqueeze_dim(2))?;
        ctx.add_sequence_loss("squared_targets", targets.square().flatten(0, 1), 0.0);
        Ok(x)
    });
    let batches = random_batches(2, 4);
    let squared_sum =
        |sample: &Sample| f64::from(sample.targets.iter().flatten().sum::<u32>()).powi(2);
    let expected = batches[0].iter().map(squared_sum).sum::<f64>() / 4.0;
    for layout in ways_to_split() {
        let steps = assert_as_one_rank(|layout| sgd_engine(&model, layout), &layout, 1, &batches);
        assert_close(
            steps.losses[0].terms["squared_targets"],
            expected,
            1e-6,
            layout,
        );
    }
}

#[test]
fn burns_own_random_numbers_are_refused_and_keyed_ones_hold_under_every_layout() {
    let unkeyed = tokenwise(|x, _| Ok(x.random_like(Distribution::Default) * x));
    assert_says(
        &failure(&unkeyed, &Layout::default()),
        "take them from `ctx.uniform`",
    );

    let keyed = tokenwise(|x, ctx| {
        let [batch, seq, width] = x.dims();
        let uniform = ctx.uniform(width);
        let normal = ctx.normal(width);
        let count = (batch * seq * width) as f64;
        ctx.add_metric("mean", uniform.clone().sum(), count);
        ctx.add_metric("variance", normal.clone().square().sum(), count);
        Ok(x * uniform * ctx.uniform_per_sequence(1) + normal)
    });
    for layout in ways_to_split() {
        let steps = assert_as_one_rank(
            |layout| sgd_engine(&keyed, layout),
            &layout,
            2,
            &random_batches(2, 16),
        );
        let [first, second] = [0, 1].map(|step| &steps.losses[step].terms);
        assert_close(first["mean"], 0.5, 0.05, "the mean");
        assert_close(first["variance"], 1.0, 0.15, "the variance");
        assert_ne!(first["mean"], second["mean"]);
    }
}

#[test]
fn a_panic_or_an_error_names_its_block_and_its_rank() {
    let panics: Forward = |_, x, _| Ok(x.reshape([1, 1, 1]));
    let fails: Forward = |_, _, _| Err(ashloom::Error::Model("the gate is shut".into()));
    let layout = layout(1, 1, 2, |layout| layout.blocks_per_chunk = Some(vec![0, 2]));
    assert_says(
        &failure(&custom(true, panics), &layout),
        "rank 1: panicked: in block 0, ",
    );
    assert_says(
        &failure(&custom(true, fails), &layout),
        "rank 1: in block 0, the gate is shut",
    );
}

#[test]
fn an_initializer_by_index_gives_each_rank_its_own_values() {
    struct Scaled(Param);
    impl Block for Scaled {
        fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
            Ok(x * self.0.value::<3>(ctx)?.sum_dim(1))
        }
    }
    let axes = [Axis::new("mlp", 3), Axis::new("embed", 8)];
    let init = Init::ByIndex(|index, _| (100 * index[0] + index[1]) as f32);
    let model = model_of(VOCAB, 1, |scope, _| {
        Scaled(scope.param("scale", &axes, init))
    });
    let layout = layout(2, 2, 1, |layout| layout.zero = 3);
    let steps = run_steps(&sgd_engine(&model, &layout), 4, 1, &random_batches(1, 2));
    let expected: Vec<f32> = [0..8, 100..108, 200..208]
        .into_iter()
        .flatten()
        .map(|value| value as f32)
        .collect();
    assert_eq!(steps.first.weights["scale"], expected);
}

#[test]
fn a_misspelt_key_of_a_programs_own_model_is_named_and_its_plan_says_what_it_omits() {
    let registry = ashloom::registry().with::<Weave>();
    let workspace = Workspace::new();
    let resolve = |keys: &str| {
        workspace.write(
            "weave.json",
            format!(r#"{{"model_type": "weave", {keys}}}"#),
        );
        registry.resolve(workspace.path("weave.json").to_str().unwrap())
    };
    assert_says(
        &resolve(r#""layres": 2"#).err().unwrap().to_string(),
        "`layres` is not a setting of this model; did you mean `layers`?",
    );

    let plan = |source: &ModelSource| {
        ashloom::train::planner::plan(source, &RunConfig::default(), 1, 1 << 30).unwrap()
    };
    let own = plan(&resolve(r#""layers": 2, "comment": "a test""#).unwrap());
    assert_says(&own.to_string(), "own Burn operations keep is unknown");
    for preset in ["gpt-tiny", "llama-tiny", "moe-tiny"] {
        assert!(!plan(&registry.resolve(preset).unwrap()).omits_own_operations);
    }
}

#[test]
fn frozen_parameters_are_not_counted_as_trained() {
    let workspace = Workspace::new();
    workspace.write(
        "run.toml",
        "[[optim.group]]\npattern = \"transformer.ln_f.weight\"\nfrozen = true\n",
    );
    let (_, log) = workspace.expect(0, &format!("{RUN} run.toml --out run --stop-after 1"));
    let model = ashloom::registry()
        .resolve(workspace.path("model.json").to_str().unwrap())
        .unwrap()
        .model()
        .clone();
    let norm = model
        .params()
        .iter()
        .find(|param| param.path() == "transformer.ln_f.weight")
        .unwrap();
    let all = model.param_count();
    assert_says(
        &log,
        &format!("training {} of {all} parameters", all - norm.count() as u64),
    );
}
