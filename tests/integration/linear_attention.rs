//! The short convolution and the delta rule, against their definitions, a token at a time in plain Burn operations.

use std::sync::Arc;

use ashloom::burn::tensor::activation::{log_sigmoid, sigmoid, silu};
use ashloom::nn::{DeltaGates, DeltaRule, Linear, LinearConfig, ShortConv, ShortConvConfig};
use ashloom::parallel::Error;
use ashloom::prelude::*;
use ashloom::{Batch, Result};

use crate::common::*;
use crate::experts::{EMBED, TiedHead};
use crate::reference::assert_logits_close;

const HEADS: Axis = Axis::new("heads", 6);
const KEYS: Axis = Axis::new("kv_heads", 2).of_width(5);
const VALUES: Axis = HEADS.of_width(19);
const TAPS: usize = 4;
const INIT: Init = Init::Normal(0.3);
/// More than two chunks of any kernel, and no multiple of one.
const LENGTH: usize = 140;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    is_by_hand: bool,
    normalizes: bool,
}

pub const FUSED: Options = Options {
    is_by_hand: false,
    normalizes: true,
};

struct Layer {
    options: Options,
    /// To `q`, `k`, `v`, the decay and beta.
    inputs: [Linear; 5],
    conv: ShortConv,
    conv_weight: Param,
    conv_bias: Param,
    output: Linear,
}

pub fn model(options: Options) -> Arc<Model> {
    let table = |scope: &Scope| {
        nn::Embedding::new(
            &scope.at("table").shared(),
            Axis::new("vocab", VOCAB),
            EMBED,
            INIT,
        )
    };
    let layer = |scope: &Scope| {
        let linear = LinearConfig::new(INIT);
        let conv = scope.at("conv").shared();
        Layer {
            options,
            inputs: [
                ("q", KEYS),
                ("k", KEYS),
                ("v", VALUES),
                ("a", HEADS),
                ("b", HEADS),
            ]
            .map(|(name, axis)| linear.init(&scope.at(name), EMBED, axis)),
            conv: ShortConvConfig::new(TAPS, INIT)
                .with_bias(true)
                .init(&conv, KEYS),
            conv_weight: conv.param(
                "weight",
                &[KEYS, Axis::new("in_channel", 1), Axis::new("taps", TAPS)],
                INIT,
            ),
            conv_bias: conv.param("bias", &[KEYS], Init::Constant(0.0)),
            output: linear.init(&scope.at("output"), VALUES, EMBED),
        }
    };
    Model::builder(VOCAB, LENGTH, table)
        .block(layer)
        .head(|scope| TiedHead(table(scope)))
        .unwrap()
        .into()
}

/// Slow enough for a state to outlast a chunk.
fn log_decay<const D: usize>(a: Tensor<D>) -> Tensor<D> {
    log_sigmoid(a * 3.0 + 4.0)
}

impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        if self.options.is_by_hand {
            return Ok(x.clone() + self.by_hand(x, ctx)?);
        }
        let [q, k, v, a, b] = Linear::expand_all(self.inputs.each_ref(), x.clone(), ctx)?;
        let k = nn::silu(self.conv.forward(k, ctx)?, ctx)?;
        let gates = DeltaGates::new(a.map(&[], ctx, log_decay)?, b.map(&[], ctx, sigmoid)?);
        let rule = match self.options.normalizes {
            true => DeltaRule::new().with_qk_l2_norm(),
            false => DeltaRule::new().with_scale(0.7),
        };
        Ok(x + self
            .output
            .contract(rule.forward(q, k, v, gates, ctx)?, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        !self.options.is_by_hand
    }
}

impl Layer {
    fn by_hand(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [batch, seq, _] = x.dims();
        let [q, k, v, a, b] = self
            .inputs
            .each_ref()
            .map(|layer| layer.forward(x.clone(), ctx).unwrap());
        let positions = ctx.positions().unsqueeze_dim::<3>(2);

        let weight = self.conv_weight.value::<3>(ctx)?.permute([1, 2, 0]); // [1, taps, channels]
        let padded = Tensor::cat(vec![k.zeros_like().narrow(1, 0, TAPS - 1), k.clone()], 1);
        let mut convolved = self.conv_bias.value::<3>(ctx)?;
        for tap in 0..TAPS {
            let is_in_document = positions
                .clone()
                .greater_equal_elem((TAPS - 1 - tap) as i32)
                .float();
            convolved = convolved
                + padded.clone().narrow(1, tap, seq)
                    * weight.clone().narrow(1, tap, 1)
                    * is_in_document;
        }

        let for_each_head = |x: Tensor<3>| {
            let mut x = x.reshape([batch, seq, KEYS.size(), KEYS.width()]);
            if self.options.normalizes {
                x = x.clone() / (x.square().sum_dim(3) + 1e-6).sqrt();
            }
            x.select(2, Tensor::from_ints([0, 0, 0, 1, 1, 1], &ctx.device()))
        };
        let scale = if self.options.normalizes {
            (KEYS.width() as f32).sqrt().recip()
        } else {
            0.7
        };
        let q = for_each_head(q) * scale;
        let k = for_each_head(silu(convolved));
        let v = v.reshape([batch, seq, HEADS.size(), VALUES.width()]);
        let decay = (log_decay(a).exp() * positions.greater_elem(0).float()).unsqueeze_dim::<4>(3);
        let beta = sigmoid(b).unsqueeze_dim::<4>(3);

        let mut state = Tensor::<4>::zeros(
            [batch, HEADS.size(), KEYS.width(), VALUES.width()],
            &ctx.device(),
        );
        let mut outputs = Vec::new();
        for token in 0..seq {
            let row = |x: &Tensor<4>| x.clone().narrow(1, token, 1).swap_dims(1, 2); // [batch, heads, 1, width]
            state = state * row(&decay);
            let error = row(&v) - (state.clone() * row(&k).transpose()).sum_dim(2);
            state = state + row(&k).transpose() * error * row(&beta);
            outputs.push((state.clone() * row(&q).transpose()).sum_dim(2).reshape([
                batch,
                1,
                VALUES.values(),
            ]));
        }
        self.output.forward(Tensor::cat(outputs, 1), ctx)
    }
}

/// One document that ends in a run of equal tokens, and documents of which some are shorter than the
/// convolution or start with a chunk.
pub fn batches(length: usize) -> Vec<Vec<Sample>> {
    let [mut long, mut packed] = [1, 2].map(|key| random_sample(key, length));
    long.inputs[length / 2..].fill(3);
    let starts = [1, 3, 5, 30, 48, 64, 65, 131];
    packed.documents = Some(
        (0..length)
            .map(|at| starts.iter().filter(|&&start| start <= at).count() as u32)
            .collect(),
    );
    vec![vec![long, packed]]
}

#[test]
fn chunks_have_the_gradients_of_the_recurrence_under_every_layout() {
    let more_ranks_than_heads = layout(1, 2, 1, |layout| {
        (layout.cp, layout.sequence_parallel) = (5, true)
    });
    // With 10 tokens, each rank has fewer than the convolution reaches back.
    for (normalizes, length) in [(true, LENGTH), (false, LENGTH), (true, 10)] {
        let batches = batches(length);
        let by_hand = model(Options {
            is_by_hand: true,
            normalizes,
        });
        let expected = run_steps(&sgd_engine(&by_hand, &Layout::default()), 1, 2, &batches);

        let fused = model(Options {
            is_by_hand: false,
            normalizes,
        });
        for layout in [
            &Layout::default(),
            &Layout::new(1, 3, 1),
            &data_layout(1, 4, 1),
            &more_ranks_than_heads,
        ] {
            for engine in [
                sgd_engine(&fused, layout),
                sgd_engine(&fused, layout).portable(),
            ] {
                run_steps(&engine, layout.ranks(), 2, &batches).assert_as(
                    &expected,
                    format!("{length} tokens under {layout}, normalized: {normalizes}"),
                );
            }
        }
    }
}

#[test]
fn c6_a_packed_document_has_the_logits_that_it_has_alone() {
    let packed = batches(LENGTH).swap_remove(0).swap_remove(1);
    launch(1, Some(1), |world| {
        let engine = sgd_engine(&model(FUSED), &Layout::default()).build(world)?;
        let logits = |batch| {
            Ok::<Vec<f32>, Error>(engine.logits(&batch)?.unwrap().to_data().iter().collect())
        };
        let together = logits(Batch::new(vec![packed.clone()], 0)?)?;
        for document in [1..3, 30..48, 65..131] {
            let alone = logits(Batch::of_tokens(&packed.inputs[document.clone()])?)?;
            assert_logits_close(
                &together[document.start * VOCAB..document.end * VOCAB],
                &alone,
            );
        }
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn generation_carries_the_state_and_the_last_tokens() {
    let tokens = random_sample(1, LENGTH).inputs;
    let layout = Layout::new(1, 2, 1);
    let builder = sgd_engine(&model(FUSED), &layout);
    for builder in [builder.clone(), builder.portable()] {
        launch(layout.ranks(), Some(1), |world| {
            let engine = builder.build(world)?;
            let whole: Vec<f32> = engine
                .logits(&Batch::of_tokens(&tokens)?)?
                .unwrap()
                .to_data()
                .iter()
                .collect();
            let mut generation = engine.generation(LENGTH);
            for new in [0..1, 1..2, 2..5, 5..6, 6..139, 139..140] {
                let logits = generation.extend(&tokens[new.clone()])?;
                assert_logits_close(&logits, &whole[(new.end - 1) * VOCAB..][..VOCAB]);
            }
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}
