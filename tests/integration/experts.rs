//! Expert layers and expert parallelism. `reference.rs` compares the three families with transformers.

use std::sync::Arc;

use ashloom::burn::tensor::activation::softmax;
use ashloom::nn::{
    Embedding, ExpertLinear, Experts, LinearConfig, Moe, MoeConfig, RouterConfig, Routing,
};
use ashloom::parallel::{LoadRules, Weights};
use ashloom::prelude::*;
use ashloom::train::optim::{Optimizer, StateSpec, Update, Updated};
use ashloom::train::testing::Tensors;
use serde_json::Value;

use crate::command::{RUN, Workspace};
use crate::common::*;
use crate::reference::recorded;

pub const EMBED: Axis = Axis::new("embed", 8);
const MLP: Axis = Axis::new("mlp", 6);
const INIT: Init = Init::Normal(0.5);

pub struct TiedHead(pub Embedding);

impl Head for TiedHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
        self.0.logits(x, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// `blocks` between a tied embedding and head.
pub fn model_of<B: Block>(
    vocab: usize,
    blocks: usize,
    block: impl FnMut(&Scope, usize) -> B,
) -> Arc<Model> {
    let table = |scope: &Scope| {
        Embedding::new(
            &scope.at("table").shared(),
            Axis::new("vocab", vocab),
            EMBED,
            INIT,
        )
    };
    let model = Model::builder(vocab, 64, table)
        .blocks(blocks, block)
        .head(|scope| TiedHead(table(scope)));
    model.unwrap().into()
}

struct Residual(Moe);

impl Block for Residual {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        Ok(x.clone() + self.0.forward(x, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// Two experts with a GELU, and a router by hand that gives every token the `logits`.
struct Forced {
    experts: Experts,
    logits: [f32; 2],
    up: ExpertLinear,
    down: ExpertLinear,
}

fn forced(logits_by_block: &[[f32; 2]]) -> Arc<Model> {
    model_of(VOCAB, logits_by_block.len(), |scope, block| {
        let scope = scope.at(block);
        let experts = Experts::new(&scope, 2, 1);
        let linear = LinearConfig::new(INIT);
        Forced {
            experts,
            logits: logits_by_block[block],
            up: linear.init_experts(&scope, "up", experts, EMBED, MLP),
            down: linear
                .input_first()
                .init_experts(&scope, "down", experts, MLP, EMBED),
        }
    })
}

impl Block for Forced {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        let [batch, seq, _] = x.dims();
        let logits = Tensor::<1>::from_floats(self.logits, &ctx.device())
            .unsqueeze::<3>()
            .expand([batch, seq, 2]);
        let probabilities = softmax(logits, 2);
        let chosen = self.experts.top_k(probabilities.clone(), ctx)?;
        let weights = probabilities.clone().gather(2, chosen.clone());
        let routing = Routing::new(self.experts, chosen, weights, ctx)?;
        routing.add_balance_loss(probabilities, 0.0, ctx)?;

        let tokens = routing.dispatch(x.clone(), ctx)?;
        let [hidden] = tokens.expand_all([&self.up], ctx)?;
        Ok(x + tokens.contract(&self.down, nn::gelu(hidden, ctx)?, ctx)?)
    }
}

fn norm(values: &[f32]) -> f64 {
    values
        .iter()
        .map(|&value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt()
}

#[test]
fn a_rank_that_gets_no_token_has_zero_gradients_and_still_updates() {
    let model = forced(&[[1.0, 0.0]]);
    let batches = random_batches(2, 4);
    let steps = assert_as_one_rank(
        |layout| adamw_engine(&model, layout),
        &data_layout(2, 1, 2),
        1,
        &batches,
    );
    assert_eq!(steps.losses[0].expert_load[&0], [48, 0]);
    let metrics = ["expert_load_max", "expert_load_min", "experts_unused"]
        .map(|name| steps.losses[0].terms[name]);
    assert_eq!(metrics, [2.0, 0.0, 1.0]);

    for name in ["0.up", "0.down"] {
        let (used, idle) = steps.first.gradients[name].split_at(48);
        assert!(norm(used) > 0.0 && norm(idle) == 0.0);
        // Two steps of weight decay, and nothing else.
        let shrunk = norm(&steps.last.weights[name][48..]) / norm(&steps.first.weights[name][48..]);
        assert_close(shrunk, 0.999 * 0.999, 1e-6, name);
    }
}

#[test]
fn gradients_of_experts_and_of_all_before_them_are_not_doubled() {
    let model = built(&moe(2, |config| {
        config.variant.experts.router_aux_loss_coef = Some(0.0)
    }));
    for layout in [
        data_layout(2, 1, 2),
        data_layout(4, 1, 2),
        data_layout(1, 4, 4),
    ] {
        assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &layout,
            1,
            &random_batches(2, 4),
        );
    }
}

#[test]
fn every_rank_clips_by_the_norm_over_all_experts() {
    let model = built(&moe(1, |_| ()));
    let only_experts = |param: &Param| {
        with_decay(ashloom::train::optim::Sgd::default())(param)
            .filter(|_| param.experts().is_some())
    };
    let builder = sgd_engine(&model, &data_layout(4, 1, 2)).training(only_experts);
    let steps = run_steps(&builder, 4, 1, &random_batches(1, 4));

    let half_of = |rank: usize| {
        let halves = steps
            .first
            .gradients
            .values()
            .map(|all| all.chunks(all.len() / 2).nth(rank).unwrap());
        norm(&halves.collect::<Vec<_>>().concat())
    };
    assert!(half_of(0) > 0.0 && half_of(1) > 0.0);
    assert_close(
        steps.norms[0],
        half_of(0).hypot(half_of(1)),
        1e-6,
        "the norm",
    );
}

#[test]
fn the_balance_loss_weighs_the_same_however_the_batch_is_divided() {
    let model = built(&moe(2, |config| {
        config.variant.experts.router_aux_loss_coef = Some(10.0)
    }));
    let sequence_parallel = layout(1, 2, 2, |layout| layout.sequence_parallel = true);
    for layout in [
        Layout::default(),
        data_layout(2, 1, 1),
        data_layout(1, 2, 1),
        sequence_parallel,
    ] {
        assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &layout,
            1,
            &random_batches(1, 4),
        );
    }
}

#[test]
fn the_balance_loss_is_taken_for_each_layer_alone() {
    // Pooled over both layers the experts would look evenly used, and the loss would be 1.
    let model = forced(&[[50.0, 0.0], [0.0, 50.0]]);
    for layout in [Layout::default(), Layout::new(1, 1, 2)] {
        let steps = run_steps(
            &sgd_engine(&model, &layout),
            layout.ranks(),
            1,
            &random_batches(1, 2),
        );
        assert_close(steps.losses[0].terms["balance_loss"], 2.0, 1e-6, layout);
    }
}

#[test]
fn padding_changes_neither_the_balance_loss_nor_the_load() {
    let model = built(&moe(2, |_| ()));
    let mut batches = random_batches(1, 2);
    let plain = run_steps(&sgd_engine(&model, &Layout::default()), 1, 2, &batches);
    for sample in &mut batches[0] {
        sample.inputs.resize(3 * SEQ_LEN, 0);
        sample.targets.resize(3 * SEQ_LEN, None);
    }
    for layout in [Layout::default(), data_layout(1, 2, 2)] {
        let padded = run_steps(&sgd_engine(&model, &layout), layout.ranks(), 2, &batches);
        padded.assert_as(&plain, layout);
        assert_eq!(padded.losses[0].expert_load, plain.losses[0].expert_load);
    }
}

#[test]
fn recomputation_counts_once_and_breaks_ties_alike() {
    let recomputing = layout(2, 1, 1, |layout| (layout.ep, layout.recompute) = (2, true));
    let batches = random_batches(1, 2);
    for (model, per_token) in [(built(&moe(2, |_| ())), 2), (forced(&[[0.0, 0.0]]), 1)] {
        let steps = assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &recomputing,
            1,
            &batches,
        );
        let load = &steps.losses[0].expert_load[&0];
        assert_eq!(load.iter().sum::<u64>(), 24 * per_token);
        assert!(
            per_token == 2 || *load == [24, 0],
            "the lower expert must win a tie"
        );
    }
}

#[test]
fn a_sigmoid_router_with_a_bias_and_shared_experts_matches_deepseeks() {
    const BIAS: &str = "mlp.gate.e_score_correction_bias";
    let model = model_of(37, 1, |scope, _| {
        let router = RouterConfig::sigmoid(INIT)
            .with_normalization(true)
            .with_scale(2.5)
            .with_balancing_bias(0.001);
        let config = MoeConfig::new(INIT, router).with_shared_experts(Axis::new("mlp", 12));
        Residual(config.init(&scope.at("mlp"), EMBED, Experts::new(scope, 6, 2), MLP))
    });
    let expected = recorded("sigmoid-router");
    let gradients: Tensors = expected
        .iter()
        .filter_map(|(name, values)| Some((name.strip_prefix("grad/")?.to_owned(), values.clone())))
        .collect();
    let tokens: Vec<u32> = expected["tokens"]
        .iter()
        .map(|&token| token as u32)
        .collect();
    let batch = tokens
        .chunks(SEQ_LEN + 1)
        .map(Sample::next_token)
        .collect::<Vec<_>>();

    let everything = layout(2, 2, 1, |layout| {
        (layout.cp, layout.ep, layout.zero) = (2, 2, 3);
        (layout.sequence_parallel, layout.recompute) = (true, true);
        layout.schedule = ScheduleKind::ZeroBubble;
    });
    for layout in [Layout::default(), Layout::new(2, 2, 1), everything] {
        let weights = Weights::Published(fixture("sigmoid-router").into());
        let builder = adamw_engine(&model, &layout).weights(weights, LoadRules::default());
        let mut steps = run_steps(&builder, layout.ranks(), 2, std::slice::from_ref(&batch));
        steps.first.gradients.remove(BIAS).unwrap();
        assert_match(&steps.first.gradients, &gradients, &layout);
        let all_gradients: Vec<f32> = gradients.values().flatten().copied().collect();
        assert_close(
            steps.norms[0],
            norm(&all_gradients),
            1e-5,
            "the norm, without the bias",
        );

        // The mean load is 8 * 12 * 2 / 6.
        for (expert, &load) in expected["load"].iter().enumerate() {
            assert_eq!(steps.losses[0].expert_load[&0][expert], load as u64);
            let step = if load == 32.0 {
                0.0
            } else {
                0.001 * (32.0 - load).signum()
            };
            assert_eq!(
                steps.last.weights[BIAS][expert],
                steps.first.weights[BIAS][expert] + step
            );
        }
    }
}

/// Divides each row of a gradient by the root of its summed squares so far, like half of Adafactor.
struct ByRows;

impl Optimizer for ByRows {
    fn state(&self, param: &Param) -> Vec<StateSpec> {
        vec![StateSpec::with_shape("rows", &param.shape()[..1])]
    }

    fn update(&self, mut update: Update) -> ashloom::Result<Updated> {
        let gradient = update
            .gradient
            .into_tensor()
            .reshape([update.param.shape()[0] as i32, -1]);
        let squares = update.state.remove(0) + gradient.clone().square().sum_dim(1).flatten(0, 1);
        let scaled = gradient / (squares.clone() + 1e-3).sqrt().unsqueeze_dim(1);
        Ok((
            update.weight - scaled.flatten(0, 1) * update.lr,
            vec![squares],
        ))
    }
}

#[test]
fn an_optimizer_with_shaped_state_sees_one_expert_at_a_time() {
    let model = built(&moe(1, |config| {
        config.variant.experts.num_experts = Some(5)
    }));
    let layout = layout(4, 2, 1, |layout| (layout.ep, layout.zero) = (2, 1));
    let engine = |layout: &Layout| sgd_engine(&model, layout).training(with_decay(ByRows));
    let steps = assert_as_one_rank(engine, &layout, 1, &random_batches(2, 4));
    assert_eq!(
        steps.last.optimizer["model.layers.0.mlp.experts.up_proj/rows"].len(),
        5 * 10
    );
}

#[test]
fn each_expert_and_its_moments_return_under_any_other_ep() {
    let workspace = Workspace::new().with_experts();
    workspace.train("--out whole");
    let layouts = [
        (2, "--dp 2 --ep 2", 1),
        (4, "--dp 2 --cp 2 --ep 4", 1),
        (6, "--dp 4 --tp 2 --ep 2 --zero 3", 2),
        (8, "--dp 3 --tp 2 --pp 2 --ep 3 --zero 1", 2),
        (12, "", 1),
    ];
    for (stop, layout, version) in layouts {
        workspace.train(&format!(
            "--out moved {layout} --stop-after {stop} --memory-budget 4MiB"
        ));
        let (report, _) = workspace.expect(0, "checkpoint inspect moved --json");
        assert_eq!(
            serde_json::from_str::<Value>(&report).unwrap()["format_version"],
            version
        );
        workspace.expect(0, "checkpoint verify moved");
    }
    workspace.assert_same_metrics("moved", "whole");
    assert_match(
        &workspace.tensors("moved", 12),
        &workspace.tensors("whole", 12),
        "the last checkpoint",
    );

    workspace.expect(0, "checkpoint reshard moved --to cut --dp 4 --tp 2 --ep 4");
    assert!(crate::command::tensors_at(workspace.path("cut")) == workspace.tensors("moved", 12));
}

/// The fixture is `checkpoint reshard tests/fixtures/olmoe --dp 2 --tp 2 --ep 2`.
#[test]
fn a_version_2_checkpoint_opens_whole() {
    let workspace = Workspace::new();
    let stored = fixture("checkpoint-v2");
    let (report, _) = workspace.expect(
        0,
        &format!("checkpoint inspect {} --json", stored.display()),
    );
    assert_eq!(
        serde_json::from_str::<Value>(&report).unwrap()["format_version"],
        2
    );

    workspace.expect(
        0,
        &format!(
            "checkpoint import {} --to imported",
            fixture("olmoe").display()
        ),
    );
    assert!(
        crate::command::tensors_at(stored)
            == crate::command::tensors_at(workspace.path("imported"))
    );
}

#[test]
fn experts_that_a_file_lacks_or_has_too_many_of_are_an_error() {
    let workspace = Workspace::new();
    let import = |name: &str, flags: &str| {
        format!(
            "checkpoint import {} --to imported {flags}",
            fixture(name).display()
        )
    };
    workspace.assert_refused(
        &import("olmoe", "--set model.num_experts=5"),
        "`model.layers.0.mlp.gate.weight` has the shape [4, 16]",
    );
    let fresh_router = "--set load.initialize=*.gate.weight";
    workspace.assert_refused(
        &import(
            "mixtral",
            &format!("--set model.num_local_experts=5 {fresh_router}"),
        ),
        "lacks the tensor `model.layers.0.block_sparse_moe.experts.4.w1.weight`",
    );
    workspace.assert_refused(
        &import(
            "olmoe",
            &format!("--set model.num_experts=3 {fresh_router}"),
        ),
        "has the tensor `model.layers.0.mlp.experts.3.down_proj.weight`",
    );
}

#[test]
fn the_other_commands_take_both_flags() {
    let workspace = Workspace::new().with_experts();
    workspace.train("--out run");
    let layout = "--dp 2 --cp 2 --ep 4";

    let generate = "generate run --prompt line --max-tokens 12 --seed 3";
    assert_eq!(
        workspace.expect(0, &format!("{generate} {layout}")).0,
        workspace.expect(0, generate).0
    );

    let json =
        |arguments: &str| serde_json::from_str::<Value>(&workspace.expect(0, arguments).0).unwrap();
    let eval = |layout| {
        json(&format!(
            "eval run --data text.txt --seq-len 15 --json {layout}"
        ))["loss"]
            .as_f64()
            .unwrap()
    };
    assert_close(eval(layout), eval(""), 1e-6, "eval");

    let report = json(&format!(
        "bench --model model.json --batch 4 --seq-len 16 --json {layout}"
    ));
    assert!(report["tokens_per_second"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_planner_spreads_experts_and_long_sequences() {
    let workspace = Workspace::new();
    let plan = |arguments: &str| {
        let (report, _) = workspace.expect(
            0,
            &format!("plan --memory 80GiB --precision bf16 --json {arguments}"),
        );
        serde_json::from_str::<Value>(&report).unwrap()
    };
    // The numbers that transformers counts.
    for (model, parameters) in [
        ("qwen3-30b-a3b", 30_532_122_624_u64),
        ("mixtral-8x7b", 46_702_792_704),
    ] {
        let plan = plan(&format!(
            "--model {model} --ranks 32 --batch 256 --seq-len 4096"
        ));
        assert_eq!(plan["parameters"], parameters);
        let has_ep = |layout: &Value| layout["flags"].as_str().unwrap().contains("--ep");
        assert!(
            plan["layouts"].as_array().unwrap().iter().any(has_ep),
            "{plan}"
        );
    }

    let plan = plan("--model llama3-8b --ranks 64 --batch 2 --seq-len 131072");
    assert!(plan["layouts"][0]["cp"].as_u64().unwrap() > 1, "{plan}");
}

#[test]
fn a_layout_or_a_setting_that_cannot_work_is_refused_with_one_that_can() {
    Workspace::new().assert_refused(
        &format!("{RUN} --out run --dp 2 --ep 2"),
        "the model has none; use ep 1",
    );

    let workspace = Workspace::new().with_experts();
    for (flags, expected) in [
        (
            "--ep 2",
            "ep 2 must divide dp 1, whose ranks hold the experts; use dp 2, or ep 1",
        ),
        ("--dp 3 --cp 2 --ep 4", "use dp 4, or ep 1, 2, 3 or 6"),
        (
            "--dp 6 --ep 6",
            "cannot divide the model's 4 experts; use ep 3",
        ),
        ("--ep 0", "ep is 0"),
        (
            r#"--tp 2 --set parallel.split_axes=["experts"]"#,
            "only ep can divide",
        ),
        ("--graphs", "graphs cannot capture experts"),
        (
            "--set model.num_experts_per_tok=5",
            "`num_experts_per_tok` is 5, and there are 4 experts",
        ),
        ("--set model.num_local_experts=8", "are one setting"),
        (
            "--set model.num_experts=1000000000",
            "give 1 to 65536 experts",
        ),
        (
            "--set model.router_aux_loss_coef=-1",
            "cannot have the weight -1",
        ),
    ] {
        workspace.assert_refused(&format!("{RUN} --out run {flags}"), expected);
    }
    assert!(!workspace.path("run").exists());
}
