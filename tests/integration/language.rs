//! What authors can write, and the mistakes that they cannot make silently.

use std::sync::Arc;

use ashloom::Result;
use ashloom::burn::nn::DropoutConfig;
use ashloom::nn::{Embedding, Linear, LinearConfig, RmsNorm, Stock};
use ashloom::parallel::EngineBuilder;
use ashloom::prelude::*;
use ashloom::train::optim::{AdamW, Muon, Optimizer, StateSpec, Update, Updated};
use ashloom::train::testing::{check_layout_on, check_layouts};

use crate::common::*;
use crate::custom_model::Weave;

const EMBED: Axis = Axis::new("embed", 8);
const HEADS: Axis = Axis::new("heads", 4).of_width(3);
const INIT: Init = Init::Normal(0.3);

pub fn weave() -> Weave {
    Weave {
        vocab_size: VOCAB,
        width: 14,
        layers: 6,
        heads: 4,
        head_dim: 4,
        dropout: 0.1,
        z_loss: 0.1,
    }
}

/// Layers for a test's own forward pass.
pub struct Parts {
    pub up: Linear,
    pub down: Linear,
    per_head: Param,
    per_embed: Param,
}

pub type Forward = fn(&Parts, Tensor<3>, &Context) -> Result<Tensor<3>>;

struct Custom(Parts, Forward, bool);

impl Block for Custom {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        Ok(x.clone() + self.1(&self.0, x, ctx)?)
    }
    fn is_tokenwise(&self) -> bool {
        self.2
    }
}

/// Weights each token's loss by the field `weight`, where there is one.
struct Output(Embedding);

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.0.logits(x, ctx)
    }
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
        let weights = ctx.field("weight").map(|weights| weights.squeeze_dim(2));
        Ok(weights
            .into_iter()
            .fold(logits.cross_entropy(ctx)?, |entropy, weights| {
                entropy.weighted(weights)
            })
            .loss)
    }
}

fn model_of<B: Block>(block: impl FnMut(&Scope, usize) -> B) -> Result<Model> {
    let table = |scope: &Scope| {
        Embedding::new(
            &scope.at("table").shared(),
            Axis::new("vocab", VOCAB),
            EMBED,
            INIT,
        )
    };
    Model::builder(VOCAB, 64, table)
        .blocks(2, block)
        .head(|scope| Output(table(scope)))
}

pub fn custom(is_tokenwise: bool, forward: Forward) -> Arc<Model> {
    let block = |scope: &Scope, index| {
        let scope = scope.at(index);
        let linear = LinearConfig::new(INIT).with_bias(true);
        let up = linear.init(&scope.at("up"), EMBED, HEADS);
        let down = linear.init(&scope.at("down"), HEADS, EMBED);
        let per_head = scope.param("per_head", &[HEADS], INIT);
        let per_embed = scope.param("per_embed", &[EMBED], INIT);
        Custom(
            Parts {
                up,
                down,
                per_head,
                per_embed,
            },
            forward,
            is_tokenwise,
        )
    };
    model_of(block).unwrap().into()
}

pub fn sequence_parallel() -> Layout {
    layout(1, 2, 1, |layout| layout.sequence_parallel = true)
}

fn refusal(model: Arc<Model>) -> String {
    check_layouts(model, &[sequence_parallel()])
        .unwrap_err()
        .to_string()
}

pub fn shifted<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let seq = x.dims()[1];
    Tensor::cat(vec![x.clone().narrow(1, 0, 1) * 0.0, x], 1).narrow(1, 0, seq)
}

#[test]
fn a_partial_sum_or_a_mean_over_heads_is_refused_naming_the_axis() {
    let mistakes: [Forward; 4] = [
        |parts, x, ctx| {
            parts
                .up
                .expand(x, ctx)?
                .map(&[], ctx, |x| x.sum_dim(2))?
                .into_whole(ctx)
        },
        |parts, x, ctx| {
            parts.down.contract(
                parts
                    .up
                    .expand(x, ctx)?
                    .map(&["heads"], ctx, |x| x.clone() - x.mean_dim(2))?,
                ctx,
            )
        },
        // These two keep the shape, and do not say what they mix.
        |parts, x, ctx| {
            parts.down.contract(
                parts
                    .up
                    .expand(x, ctx)?
                    .map(&[], ctx, |x| x.clone() - x.mean_dim(2))?,
                ctx,
            )
        },
        |parts, x, ctx| {
            parts.down.contract(
                parts.up.expand(x, ctx)?.map(&[], ctx, |x| x.flip([2]))?,
                ctx,
            )
        },
    ];
    for mistake in mistakes {
        let message = refusal(custom(true, mistake));
        assert!(
            message.contains("in block 0, operations mix the axis `heads`"),
            "{message}"
        );
    }

    struct NormOverHeads(RmsNorm, Linear);
    impl Block for NormOverHeads {
        fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
            Ok(self
                .0
                .forward(self.1.forward(x, ctx)?, ctx)?
                .narrow(2, 0, EMBED.size()))
        }
    }
    let block = |scope: &Scope, index| {
        NormOverHeads(
            RmsNorm::new(&scope.at(index).at("norm"), HEADS, 1e-5),
            LinearConfig::new(INIT).init(&scope.at(index), EMBED, HEADS),
        )
    };
    assert!(refusal(model_of(block).unwrap().into()).contains("takes a mean over `heads`"));
}

#[test]
fn a_shift_along_a_split_sequence_is_refused_naming_the_axis() {
    let by_hand: Forward = |_, x, _| Ok(shifted(x));
    let in_heads: Forward = |parts, x, ctx| {
        parts
            .down
            .contract(parts.up.expand(x, ctx)?.map(&["seq"], ctx, shifted)?, ctx)
    };
    for shift in [by_hand, in_heads] {
        let message = refusal(custom(true, shift));
        assert!(
            message.contains("operations mix the axis `seq`") && message.contains("is_tokenwise"),
            "{message}"
        );
        // A block that does not claim to be tokenwise is given the whole sequence.
        check_layouts(custom(false, shift), &[sequence_parallel()]).unwrap();
    }
}

#[test]
fn every_way_between_whole_and_split_has_the_right_gradient() {
    let forwards: [Forward; 5] = [
        |parts, x, ctx| {
            parts.down.forward(
                parts.up.forward(x, ctx)?.tanh() * parts.per_head.value(ctx)?,
                ctx,
            )
        },
        |parts, x, ctx| {
            parts.down.contract(
                Split::from_whole(
                    parts.up.expand(x, ctx)?.into_whole(ctx)?.flip([2]),
                    HEADS,
                    ctx,
                )?,
                ctx,
            )
        },
        |parts, x, ctx| {
            Split::from_whole(x, EMBED, ctx)?
                .map_with([(&parts.per_embed).into()], &[], ctx, |x, [gain]| x * gain)?
                .into_whole(ctx)
        },
        |parts, x, ctx| {
            let operands = [(&parts.per_head).into(), x.clone().mean_dim(2).into()];
            parts.down.contract(
                parts.up.expand(x, ctx)?.map_with(
                    operands,
                    &["head_dim"],
                    ctx,
                    |x, [gain, mean]| x.flip([3]) * gain + mean,
                )?,
                ctx,
            )
        },
        // One parameter with a complete gradient from one use and a partial one from another.
        |parts, x, ctx| {
            let inside = Split::from_whole(x.clone(), EMBED, ctx)?.map_with(
                [(&parts.per_embed).into()],
                &[],
                ctx,
                |x, [gain]| x * gain,
            )?;
            Ok(inside.into_whole(ctx)? + x.tanh() * parts.per_embed.value(ctx)?)
        },
    ];
    let uncut = layout(1, 2, 1, |layout| layout.split_axes.clear());
    let layouts = [
        Layout::new(1, 4, 1),
        sequence_parallel(),
        uncut,
        layout(2, 2, 2, |layout| {
            (layout.zero, layout.sequence_parallel) = (3, true)
        }),
    ];
    forwards
        .into_iter()
        .for_each(|forward| check_layouts(custom(true, forward), &layouts).unwrap());
}

#[test]
fn terms_and_fields_are_normalized_over_the_global_batch() {
    let model = custom(true, |_, x, ctx| {
        let marks = ctx.field("marks").unwrap();
        let [batch, seq, _] = x.dims();
        ctx.add_loss(
            "size",
            (x.clone().square() * marks.clone().sum_dim(2)).sum(),
            Per::Token,
            0.5,
        );
        ctx.add_loss(
            "marks_per_sequence",
            marks.clone().sum(),
            Per::Sequence,
            1.0,
        );
        ctx.add_metric("mean_mark", marks.sum(), (2 * batch * seq) as f64);
        Ok(x.tanh())
    });
    let mut batches = random_batches(1, 4);
    for (row, sample) in batches[0].iter_mut().enumerate() {
        sample.fields.insert(
            "marks".into(),
            (0..2 * SEQ_LEN).map(|at| (row * (at % 3)) as f32).collect(),
        );
        sample.fields.insert("weight".into(), vec![3.0; SEQ_LEN]);
    }
    let layout = layout(2, 2, 2, |layout| {
        (layout.sequence_parallel, layout.recompute) = (true, true)
    });
    let weighted = assert_as_one_rank(|layout| sgd_engine(&model, layout), &layout, 1, &batches)
        .losses
        .remove(0);
    // The marks average 1.5 and number 24 a sample, and each of two blocks adds its term.
    assert_eq!(
        (
            weighted.terms["mean_mark"],
            weighted.terms["marks_per_sequence"]
        ),
        (1.5, 72.0)
    );
    batches[0]
        .iter_mut()
        .for_each(|sample| drop(sample.fields.remove("weight")));
    assert_close(
        weighted.loss,
        3.0 * run_steps(&sgd_engine(&model, &layout), 8, 1, &batches).losses[0].loss,
        1e-6,
        "the weighted loss",
    );
}

#[test]
fn the_layout_check_reports_the_parameter_nearest_the_fault() {
    // Statistics over the batch depend on how it is divided.
    let model = custom(false, |parts, x, ctx| {
        Ok(x.mean_dim(0) * parts.per_embed.value(ctx)?)
    });
    let message = check_layout_on(
        model.clone(),
        &Layout::new(2, 1, 1),
        &random_batches(1, 4)[0],
    )
    .unwrap_err()
    .to_string();
    assert!(
        message.contains("under dp 2 x tp 1 x pp 1, `1.per_embed` is"),
        "{message}"
    );
}

#[test]
fn mistakes_in_declarations_are_named() {
    struct Empty(Option<Param>);
    impl Block for Empty {
        fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
            self.0
                .iter()
                .try_fold(x, |x, param| Ok(x * param.value(ctx)?))
        }
    }
    let failure = |block: &dyn Fn(&Scope, usize)| {
        model_of(|scope, index| (block(scope, index), Empty(None)).1)
            .err()
            .unwrap()
            .to_string()
    };
    assert!(
        failure(&|scope, _| drop(scope.param("w", &[EMBED], INIT)))
            .contains("`w` is declared twice")
    );
    assert!(
        failure(&|scope, index| drop(scope.shared().param(
            "w",
            &[Axis::new("a", index + 1)],
            INIT
        )))
        .contains("other axes")
    );
    assert!(
        failure(&|scope, _| drop(Stock::new(scope, |_| DropoutConfig::new(0.1).init())))
            .contains("dropout or running statistics")
    );

    let mut smuggled = None;
    let model = model_of(|scope, _| {
        Empty(Some(
            smuggled
                .get_or_insert_with(|| scope.param("w", &[EMBED], INIT))
                .clone(),
        ))
    });
    assert!(refusal(model.unwrap().into()).contains("in block 1, `w` is used but not declared"));
}

/// Muon for the blocks' matrices, AdamW for the rest, and block 2 frozen.
fn research_engine(model: &Arc<Model>, layout: &Layout) -> EngineBuilder {
    sgd_engine(model, layout).training(|param| match param.path() {
        path if path.starts_with("blocks.2.") => None,
        path if path.starts_with("blocks.") && param.axes().len() == 2 => {
            with_decay(Muon::default())(param)
        }
        _ => with_decay(AdamW::default())(param),
    })
}

#[test]
fn the_custom_model_matches_one_rank_in_gradients_and_updates() {
    let model = built(&weave());
    let batches = random_batches(3, 6);
    let reference = run_steps(&research_engine(&model, &Layout::default()), 1, 6, &batches);
    assert!(
        reference.losses[0]
            .terms
            .keys()
            .eq(["shift_gate", "z_loss"])
    );
    let changes = |steps: &Steps| {
        let change = |(name, after): (&String, &Vec<f32>)| {
            (
                name.clone(),
                after
                    .iter()
                    .zip(&steps.first.weights[name])
                    .map(|(a, b)| a - b)
                    .collect::<Vec<_>>(),
            )
        };
        steps
            .last
            .weights
            .iter()
            .map(change)
            .collect::<ashloom::train::testing::Tensors>()
    };
    for (name, change) in changes(&reference) {
        let is_frozen = name.starts_with("blocks.2.");
        assert_eq!(
            change.iter().all(|&change| change == 0.0),
            is_frozen,
            "{name}"
        );
        assert_eq!(reference.first.gradients.contains_key(&name), !is_frozen);
        assert_eq!(
            reference
                .last
                .optimizer
                .keys()
                .any(|state| state.starts_with(&name)),
            !is_frozen
        );
    }
    let kinds = [
        ScheduleKind::Gpipe,
        ScheduleKind::OneFOneB,
        ScheduleKind::Interleaved,
        ScheduleKind::ZeroBubble,
    ];
    let pipelines = kinds.map(|kind| layout(1, 1, 3, |layout| layout.schedule = kind));
    let others = [
        Layout::new(1, 4, 1),
        sequence_parallel(),
        layout(3, 1, 1, |layout| layout.zero = 3),
        layout(1, 1, 1, |layout| layout.recompute = true),
        layout(2, 2, 3, |layout| {
            (
                layout.zero,
                layout.recompute,
                layout.sequence_parallel,
                layout.schedule,
            ) = (3, true, true, kinds[3])
        }),
    ];
    for layout in pipelines.into_iter().chain(others) {
        let steps = run_steps(
            &research_engine(&model, &layout),
            layout.ranks(),
            1,
            &batches,
        );
        steps.assert_as(&reference, &layout);
        assert_match(
            &changes(&steps),
            &changes(&reference),
            format_args!("{layout}, updates"),
        );
    }
}

#[test]
fn whole_stages_can_be_frozen() {
    let model = built(&llama(4, |config| config.tie_word_embeddings = false));
    for trained in ["lm_head", "layers.2.", "layers.0.mlp"] {
        let engine = |layout: &Layout| {
            sgd_engine(&model, layout).training(|param| {
                with_decay(AdamW::default())(param).filter(|_| param.path().contains(trained))
            })
        };
        let mut unfrozen = run_steps(
            &sgd_engine(&model, &Layout::default()),
            1,
            4,
            &random_batches(1, 4),
        )
        .first
        .gradients;
        unfrozen.retain(|path, _| path.contains(trained));
        for schedule in [ScheduleKind::OneFOneB, ScheduleKind::ZeroBubble] {
            let layout = layout(2, 1, 4, |layout| {
                (layout.zero, layout.schedule) = (2, schedule)
            });
            assert_match(
                &assert_as_one_rank(engine, &layout, 1, &random_batches(2, 4))
                    .first
                    .gradients,
                &unfrozen,
                trained,
            );
        }
    }
}

#[test]
fn an_optimizer_can_keep_state_of_any_shape() {
    /// Divides each row by the root of its summed squares so far.
    struct RowAdagrad;

    impl Optimizer for RowAdagrad {
        fn state(&self, param: &Param) -> Vec<StateSpec> {
            vec![StateSpec::with_shape("rows", &param.shape()[..1])]
        }
        fn update(
            &self,
            Update {
                param,
                weight,
                gradient,
                mut state,
                lr,
                ..
            }: Update,
        ) -> Result<Updated> {
            let gradient = gradient
                .into_tensor()
                .reshape([param.shape()[0] as i32, -1]);
            let rows = state.remove(0) + gradient.clone().square().sum_dim(1).flatten(0, 1);
            Ok((
                weight
                    - (gradient / (rows.clone().sqrt().unsqueeze_dim(1) + 1e-3)).flatten(0, 1) * lr,
                vec![rows],
            ))
        }
    }

    let model = built(&llama(2, |_| ()));
    let layout = layout(3, 4, 2, |layout| layout.zero = 1);
    assert_as_one_rank(
        |layout| sgd_engine(&model, layout).training(with_decay(RowAdagrad)),
        &layout,
        1,
        &random_batches(3, 3),
    );
}

#[test]
fn models_know_nothing_of_parallelism() {
    let sources = [
        include_str!("../../crates/models/src/llama/mod.rs"),
        include_str!("../../crates/models/src/gpt2/mod.rs"),
        include_str!("../../crates/models/src/deepseek/mod.rs"),
        include_str!("../../crates/models/src/gemma/mod.rs"),
        include_str!("../../crates/models/src/gpt_neox/mod.rs"),
        include_str!("../../crates/models/src/olmo2/mod.rs"),
        include_str!("../../examples/custom_model.rs"),
    ];
    for source in sources {
        let source = source.to_lowercase();
        for word in ["rank", "reduce", "gather", "scatter", "shard", "collective"] {
            assert!(!source.contains(word), "a model mentions `{word}`");
        }
    }
}
