//! Each option of attention and of RoPE, against the same formula in plain Burn operations.

use std::sync::Arc;

use ashloom::burn::tensor::activation::softmax;
use ashloom::nn::{Attention, Linear, LinearConfig, Rotary, ScoreTerms};
use ashloom::parallel::Error;
use ashloom::prelude::*;
use ashloom::{Batch, Result};

use crate::common::*;
use crate::experts::{EMBED, model_of};
use crate::reference::assert_logits_close;

const HEADS: usize = 6;
const KV_HEADS: usize = 2;
const KEY_DIM: usize = 8;
/// More than one strip of the CPU's kernels.
const LENGTH: usize = 60;
/// The distances that have a learned bias of their own.
const REACH: i32 = 3;
/// What BLOOM has for six heads.
const ALIBI_SLOPES: [f32; HEADS] = [0.25, 0.0625, 0.015625, 0.00390625, 0.5, 0.125];
const FREQUENCIES: [f32; 2] = [0.9, 0.2];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    Causal,
    Bidirectional,
    Prompt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bias {
    None,
    Alibi,
    Learned,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    mask: Mask,
    window: Option<usize>,
    soft_cap: Option<f32>,
    bias: Bias,
    has_sinks: bool,
    value_dim: usize,
    /// Whether values 3 to 6 of each head are rotated, as pairs of neighbours.
    rotates: bool,
}

const PLAIN: Options = Options {
    mask: Mask::Causal,
    window: None,
    soft_cap: None,
    bias: Bias::None,
    has_sinks: false,
    value_dim: KEY_DIM,
    rotates: false,
};

const EVERYTHING: Options = Options {
    mask: Mask::Prompt,
    window: Some(9),
    soft_cap: Some(1.5),
    bias: Bias::Learned,
    has_sinks: true,
    value_dim: 5,
    rotates: true,
};

const CASES: [Options; 9] = [
    Options {
        soft_cap: Some(1.5),
        ..PLAIN
    },
    Options {
        bias: Bias::Alibi,
        ..PLAIN
    },
    Options {
        bias: Bias::Learned,
        mask: Mask::Bidirectional,
        ..PLAIN
    },
    Options {
        has_sinks: true,
        ..PLAIN
    },
    Options {
        mask: Mask::Bidirectional,
        window: Some(4),
        ..PLAIN
    },
    Options {
        mask: Mask::Prompt,
        ..PLAIN
    },
    Options {
        value_dim: 11,
        ..PLAIN
    },
    Options {
        rotates: true,
        ..PLAIN
    },
    EVERYTHING,
];

struct Layer {
    options: Options,
    is_by_hand: bool,
    qkv: [Linear; 3],
    output: Linear,
    rotary: Rotary,
    table: Option<Param>,
    sinks: Option<Param>,
}

fn model(options: Options, is_by_hand: bool) -> Arc<Model> {
    let heads = Axis::new("heads", HEADS);
    let kv_heads = Axis::new("kv_heads", KV_HEADS);
    let linear = LinearConfig::new(Init::Normal(0.5));
    model_of(VOCAB, 1, |scope, _| Layer {
        options,
        is_by_hand,
        qkv: [
            ("q", heads.of_width(KEY_DIM)),
            ("k", kv_heads.of_width(KEY_DIM)),
            ("v", kv_heads.of_width(options.value_dim)),
        ]
        .map(|(name, axis)| linear.init(&scope.at(name), EMBED, axis)),
        output: linear.init(&scope.at("o"), heads.of_width(options.value_dim), EMBED),
        rotary: Rotary::new(FREQUENCIES.into()).partial(3).interleaved(),
        table: (options.bias == Bias::Learned).then(|| {
            scope.param(
                "bias",
                &[heads, Axis::new("offset", 2 * REACH as usize + 1)],
                Init::Normal(1.0),
            )
        }),
        sinks: options
            .has_sinks
            .then(|| scope.param("sinks", &[heads], Init::Normal(2.0))),
    })
}

impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let attended = if self.is_by_hand {
            self.by_hand(x.clone(), ctx)?
        } else {
            self.fused(x.clone(), ctx)?
        };
        Ok(x + attended)
    }

    fn is_tokenwise(&self) -> bool {
        !self.is_by_hand
    }
}

impl Layer {
    fn fused(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let mut attention = match self.options.mask {
            Mask::Causal => Attention::new(),
            Mask::Bidirectional => Attention::new().bidirectional(),
            Mask::Prompt => Attention::new().with_bidirectional_prompt(),
        };
        if let Some(window) = self.options.window {
            attention = attention.with_window(window);
        }
        if let Some(cap) = self.options.soft_cap {
            attention = attention.with_soft_cap(cap);
        }

        let mut terms = ScoreTerms::new();
        if self.options.bias == Bias::Alibi {
            terms = ScoreTerms::alibi(HEADS, ctx);
        }
        if let Some(table) = &self.table {
            let columns = ScoreTerms::offsets(ctx).clamp(-REACH, REACH) + REACH;
            terms = terms.with_bias(table.value::<2>(ctx)?.select(1, columns));
        }
        if let Some(sinks) = &self.sinks {
            terms = terms.with_sinks(sinks.value(ctx)?);
        }

        let [mut q, mut k, v] = Linear::expand_all(self.qkv.each_ref(), x, ctx)?;
        if self.options.rotates {
            q = self.rotary.forward(q, ctx)?;
            k = self.rotary.forward(k, ctx)?;
        }
        self.output
            .contract(attention.forward_with(q, k, v, terms, ctx)?, ctx)
    }

    fn by_hand(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [batch, seq, _] = x.dims();
        let device = ctx.device();
        // Each is [batch, heads, seq, dim].
        let by_head = |layer: usize, heads: usize| -> Result<Tensor<4>> {
            let y = self.qkv[layer].forward(x.clone(), ctx)?.reshape([
                batch as i32,
                seq as i32,
                heads as i32,
                -1,
            ]);
            let repeated =
                Tensor::<1, Int>::arange(0..HEADS as i64, &device) / (HEADS / heads) as i32;
            Ok(y.select(2, repeated).swap_dims(1, 2))
        };
        let [mut q, mut k, v] = [
            by_head(0, HEADS)?,
            by_head(1, KV_HEADS)?,
            by_head(2, KV_HEADS)?,
        ];
        if self.options.rotates {
            [q, k] = [q, k].map(|x| rotated(x, ctx));
        }

        let mut scores = q.matmul(k.transpose()) / (KEY_DIM as f32).sqrt();
        if let Some(cap) = self.options.soft_cap {
            scores = (scores / cap).tanh() * cap;
        }
        let positions = Tensor::<1, Int>::arange(0..seq as i64, &device);
        let offsets = positions.clone().reshape([1, seq]) - positions.reshape([seq, 1]);
        if self.options.bias == Bias::Alibi {
            let slopes = Tensor::<1>::from_floats(ALIBI_SLOPES, &device).reshape([1, HEADS, 1, 1]);
            scores = scores - slopes * offsets.clone().abs().float().unsqueeze();
        }
        if let Some(table) = &self.table {
            let columns = offsets.clamp(-REACH, REACH).flatten(0, 1) + REACH;
            scores = scores
                + table
                    .value::<2>(ctx)?
                    .select(1, columns)
                    .reshape([1, HEADS, seq, seq]);
        }
        scores = scores + self.mask(ctx);
        if let Some(sinks) = &self.sinks {
            let column = sinks
                .value::<1>(ctx)?
                .reshape([1, HEADS, 1, 1])
                .expand([batch, HEADS, seq, 1]);
            scores = Tensor::cat(vec![scores, column], 3);
        }

        let attended = softmax(scores, 3).narrow(3, 0, seq).matmul(v);
        self.output
            .forward(attended.swap_dims(1, 2).flatten(2, 3), ctx)
    }

    /// `[batch, 1, seq, seq]`: zero where a query sees a key.
    fn mask(&self, ctx: &Context) -> Tensor<4> {
        let [batch, seq] = ctx.tokens().dims();
        let documents: Vec<i64> = ctx.documents().to_data().iter().collect();
        let has_target: Vec<f32> = ctx.target_mask().to_data().iter().collect();

        let mut mask = Vec::new();
        for (documents, has_target) in documents.chunks(seq).zip(has_target.chunks(seq)) {
            let is_in_prompt = |token: usize| {
                (0..token).all(|at| documents[at] != documents[token] || has_target[at] == 0.0)
            };
            for (query, key) in (0..seq * seq).map(|at| (at / seq, at % seq)) {
                let is_ordered = match self.options.mask {
                    Mask::Causal => key <= query,
                    Mask::Bidirectional => true,
                    Mask::Prompt => key <= query || is_in_prompt(key),
                };
                let is_near = self
                    .options
                    .window
                    .is_none_or(|window| query.abs_diff(key) < window);
                mask.push(
                    if is_ordered && is_near && documents[query] == documents[key] {
                        0.0
                    } else {
                        -1e30
                    },
                );
            }
        }
        Tensor::<1>::from_floats(&mask[..], &ctx.device()).reshape([batch, 1, seq, seq])
    }
}

fn rotated(x: Tensor<4>, ctx: &Context) -> Tensor<4> {
    let positions = ctx.positions().float().unsqueeze_dims::<4>(&[1, 3]);
    let mut values = x.chunk(KEY_DIM, 3);
    for (pair, frequency) in FREQUENCIES.into_iter().enumerate() {
        let angle = positions.clone() * frequency;
        let [a, b] = [3 + 2 * pair, 4 + 2 * pair].map(|at| values[at].clone());
        values[3 + 2 * pair] = a.clone() * angle.clone().cos() - b.clone() * angle.clone().sin();
        values[4 + 2 * pair] = b * angle.clone().cos() + a * angle.sin();
    }
    Tensor::cat(values, 3)
}

/// One long document with a long prompt, and packed documents with short ones.
fn batches() -> Vec<Vec<Sample>> {
    let [mut long, mut packed] = [1, 2].map(|key| random_sample(key, LENGTH));
    long.targets[..52].fill(None);
    packed.documents = Some((0..LENGTH as u32).map(|position| position / 13).collect());
    for document in packed.targets.chunks_mut(13) {
        document[..5].fill(None);
    }
    vec![vec![long, packed]]
}

#[test]
fn every_option_has_the_gradients_of_its_formula_under_every_layout() {
    let more_ranks_than_heads = layout(1, 2, 1, |layout| {
        (layout.cp, layout.sequence_parallel) = (5, true)
    });
    for options in CASES {
        let expected = run_steps(
            &sgd_engine(&model(options, true), &Layout::default()),
            1,
            2,
            &batches(),
        );
        let fused = model(options, false);
        for layout in [
            &Layout::default(),
            &Layout::new(1, 3, 1),
            &data_layout(1, 4, 1),
            &more_ranks_than_heads,
        ] {
            let steps = run_steps(&sgd_engine(&fused, layout), layout.ranks(), 2, &batches());
            steps.assert_as(&expected, format!("{options:?} under {layout}"));
        }
        let portable = sgd_engine(&fused, &Layout::default()).portable();
        run_steps(&portable, 1, 2, &batches())
            .assert_as(&expected, format!("{options:?}, portable"));
    }
}

#[test]
fn generation_takes_its_first_tokens_as_the_prompt_with_a_cache_and_without() {
    const PROMPT: usize = 5;
    let mut sample = random_sample(1, 14);
    sample.targets[..PROMPT - 1].fill(None);
    let batch = Batch::new(vec![sample.clone()], 0).unwrap();

    for options in [
        EVERYTHING,
        Options {
            bias: Bias::Alibi,
            ..PLAIN
        },
    ] {
        for is_by_hand in [false, true] {
            let builder = sgd_engine(&model(options, is_by_hand), &Layout::default());
            launch(1, Some(1), |world| {
                let engine = builder.build(world)?;
                let whole: Vec<f32> = engine.logits(&batch)?.unwrap().to_data().iter().collect();
                let mut generation = engine.generation(14);
                for new in [0..PROMPT, 5..6, 6..13, 13..14] {
                    let logits = generation.extend(&sample.inputs[new.clone()])?;
                    assert_logits_close(&logits, &whole[(new.end - 1) * VOCAB..][..VOCAB]);
                }
                Ok::<_, Error>(())
            })
            .unwrap();
        }
    }
}

#[test]
fn bidirectional_attention_refuses_a_cache() {
    let builder = sgd_engine(
        &model(
            Options {
                mask: Mask::Bidirectional,
                ..PLAIN
            },
            false,
        ),
        &Layout::default(),
    );
    let error = launch(1, Some(1), |world| {
        builder.build(world)?.generation(8).extend(&[1, 2])
    })
    .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("in block 0, bidirectional attention"),
        "{error}"
    );
}
