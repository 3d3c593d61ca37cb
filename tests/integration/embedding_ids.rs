//! Ids that a model computes for itself, and looks up in a table of its own.

use std::sync::Arc;

use ashloom::nn::Embedding;
use ashloom::parallel::{EngineBuilder, Error};
use ashloom::prelude::*;

use crate::common::*;

/// Adds the row `first_row + token` of its table to the hidden state.
struct Lookup {
    table: Embedding,
    first_row: i32,
}

impl Block for Lookup {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        Ok(x + self.table.forward(ctx.tokens() + self.first_row, ctx)?)
    }
    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct Output(Embedding);

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
        self.0.logits(x, ctx)
    }
}

fn model(rows: usize, first_row: i32) -> Arc<Model> {
    let table = |scope: &ashloom::Scope, rows| {
        Embedding::new(scope, rows, Axis::new("embed", 1), Init::Uniform(1.0))
    };
    let tokens =
        |scope: &ashloom::Scope| table(&scope.at("tokens").shared(), Axis::new("vocab", VOCAB));
    let lookup = |scope: &ashloom::Scope| Lookup {
        table: table(&scope.at("extra"), Axis::new("mlp", rows)),
        first_row,
    };
    Model::builder(VOCAB, 64, tokens)
        .block(lookup)
        .head(|scope| Output(tokens(scope)))
        .unwrap()
        .into()
}

/// The loss of one sample of all tokens.
fn loss(builder: &EngineBuilder, ranks: usize) -> Result<f64, String> {
    let tokens: Vec<u32> = (0..=12).map(|at| at % VOCAB as u32).collect();
    let losses = launch(ranks, Some(1), |world| {
        let engine = builder.build(world)?;
        engine.evaluate(
            1,
            &engine.micro_batches(1, 1, |_| Ok::<_, Error>(Sample::next_token(&tokens)))?,
        )
    });
    losses
        .map(|losses| losses[0].loss)
        .map_err(|error| error.to_string())
}

/// Steps, evaluation and generation must all fail on an id before the table or after it, on the device that `on` chooses.
pub fn assert_ids_outside_a_table_are_errors(on: impl Fn(EngineBuilder) -> EngineBuilder) {
    let assert_named = |error: String| {
        assert!(
            error.contains("in block 0, `extra.weight` was asked for"),
            "{error}"
        )
    };
    for layout in [Layout::default(), Layout::new(1, 2, 1)] {
        let builder = |first_row| on(sgd_engine(&model(VOCAB, first_row), &layout));
        loss(&builder(0), layout.ranks()).unwrap();
        for (first_row, token) in [(-1, 0), (1, VOCAB as u32 - 1)] {
            let builder = builder(first_row);
            assert_named(loss(&builder, layout.ranks()).unwrap_err());
            let batch = vec![Sample::next_token(&[token, 0])];
            assert_named(
                try_steps(&builder, layout.ranks(), 1, &[batch], |world| world)
                    .unwrap_err()
                    .to_string(),
            );
            let generated = launch(layout.ranks(), Some(1), |world| {
                builder.build(world)?.generation(8).extend(&[token])
            });
            assert_named(generated.unwrap_err().to_string());
        }
    }
}

#[test]
fn an_id_outside_its_table_is_an_error() {
    assert_ids_outside_a_table_are_errors(|builder| builder);
    assert_ids_outside_a_table_are_errors(EngineBuilder::portable);
}

#[test]
fn ids_that_a_float_cannot_hold_find_their_rows_under_tensor_parallelism() {
    let model = model((1 << 24) + 16, 1 << 24);
    let expected = loss(&Engine::builder(model.clone(), Layout::default()), 1).unwrap();
    for sequence_parallel in [false, true] {
        let layout = layout(1, 2, 1, |layout| {
            layout.sequence_parallel = sequence_parallel
        });
        assert_close(
            loss(&Engine::builder(model.clone(), layout.clone()), 2).unwrap(),
            expected,
            1e-6,
            layout,
        );
    }
}
