//! Context parallelism: what each rank sees, and what is refused.

use std::sync::{Arc, Mutex};

use ashloom::parallel::{Error, Precision};
use ashloom::prelude::*;
use ashloom::train::optim::Muon;
use ashloom::train::testing::check_layouts;

use crate::command::{RUN, Workspace};
use crate::common::*;
use crate::language::weave;
use crate::precision::distance;

/// A Llama block, with `extra` applied to its input first.
struct Wrapped<F>(ashloom::models::LlamaBlock, F);

impl<F: Fn(Tensor<3>, &Context) -> Tensor<3> + Send + Sync + 'static> Block for Wrapped<F> {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        self.0.forward(self.1(x, ctx), ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

fn wrapped(
    extra: impl Fn(Tensor<3>, &Context) -> Tensor<3> + Clone + Send + Sync + 'static,
) -> Arc<Model> {
    let model = llama(1, |_| ()).build_with(|_, block| Wrapped(block, extra.clone()));
    model.unwrap().into()
}

/// The tokens 0 to 7, each with the next as its target.
fn counting() -> Sample {
    let mut sample = Sample::next_token(&Vec::from_iter(0..9));
    sample.targets[7] = None;
    sample
}

/// What each of two ranks sees of `sample`: its tokens, their positions, and their target mask.
fn seen_by_ranks(sample: &Sample) -> Vec<[Vec<i64>; 3]> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let model = wrapped(move |x, ctx| {
        let inputs = [ctx.tokens(), ctx.positions(), ctx.target_mask().int()];
        log.lock()
            .unwrap()
            .push(inputs.map(|tensor| tensor.to_data().iter().collect()));
        x
    });
    let builder = sgd_engine(&model, &data_layout(1, 2, 1));
    let batch = [ashloom::Batch::new(vec![sample.clone()], 0).unwrap()];
    launch(2, Some(1), |world| {
        builder.build(world)?.evaluate(1, &batch)
    })
    .unwrap();

    let mut seen = seen.lock().unwrap().clone();
    seen.sort();
    seen
}

fn assert_split_as_whole(sample: Sample) -> Steps {
    let model = built(&llama(2, |_| ()));
    assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &data_layout(1, 2, 1),
        1,
        &[vec![sample]],
    )
}

#[test]
fn positions_and_targets_are_those_of_the_whole_sequence() {
    let seen = seen_by_ranks(&counting());
    assert_eq!(seen[0], [[0, 1, 2, 3], [0, 1, 2, 3], [1, 1, 1, 1]]);
    assert_eq!(seen[1], [[4, 5, 6, 7], [4, 5, 6, 7], [1, 1, 1, 0]]);
    // Token 3's target is token 4, which is on the other rank.
    assert_eq!(assert_split_as_whole(counting()).losses[0].targets, 7);
}

#[test]
fn a_document_goes_on_across_ranks_and_the_next_starts_anew() {
    let mut sample = counting();
    sample.documents = Some(vec![0, 0, 0, 0, 0, 1, 1, 1]);
    let seen = seen_by_ranks(&sample);
    assert_eq!([&seen[0][1], &seen[1][1]], [&[0, 1, 2, 3], &[4, 0, 1, 2]]);

    // With only the second document's targets, the first document's tokens must not matter.
    sample.targets[..5].fill(None);
    let loss = assert_split_as_whole(sample.clone()).losses[0].loss;
    sample.inputs[..5].fill(9);
    assert_close(
        assert_split_as_whole(sample).losses[0].loss,
        loss,
        1e-6,
        "the second document",
    );
}

#[test]
fn the_loss_is_a_mean_over_targets_and_not_over_ranks() {
    let loss_at = |positions: &[usize]| {
        let mut sample = counting();
        for position in (0..8).filter(|position| !positions.contains(position)) {
            sample.targets[position] = None;
        }
        assert_split_as_whole(sample).losses[0].loss
    };
    let expected = (loss_at(&[1]) + 3.0 * loss_at(&[4, 5, 6])) / 4.0;
    assert_close(
        loss_at(&[1, 4, 5, 6]),
        expected,
        1e-6,
        "one target and three",
    );
}

#[test]
fn a_rank_without_targets_still_gets_gradients_for_its_keys_and_values() {
    let mut sample = counting();
    sample.targets[..4].fill(None);
    let model = built(&llama(2, |config| config.tie_word_embeddings = false));
    let steps = assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &data_layout(1, 2, 1),
        1,
        &[vec![sample]],
    );

    // Tokens 0 to 3 reach the loss only through attention.
    let table = &steps.first.gradients["model.embed_tokens.weight"];
    assert!(
        table
            .chunks(16)
            .take(4)
            .all(|row| row.iter().any(|&value| value != 0.0))
    );
}

#[test]
fn ranks_need_divide_neither_the_heads_nor_the_length() {
    let mut batches = vec![(0..2).map(|row| random_sample(row, 14)).collect::<Vec<_>>()];
    batches[0][1].documents = Some((0..14).map(|position| position / 4).collect());
    for (heads, kv_heads, tp, cp) in [
        (6, 2, 1, 4),
        (6, 3, 1, 5),
        (4, 1, 1, 3),
        (2, 1, 1, 5),
        (6, 2, 2, 4),
        (6, 6, 1, 14),
    ] {
        let model = built(&llama(2, |config| {
            config.num_attention_heads = heads;
            config.num_key_value_heads = Some(kv_heads);
            config.head_dim = Some(4);
            config.attention_dropout = 0.2;
        }));
        let layout = layout(1, tp, 1, |layout| {
            (layout.cp, layout.sequence_parallel) = (cp, tp > 1)
        });
        assert_as_one_rank(|layout| sgd_engine(&model, layout), &layout, 2, &batches);
    }
}

#[test]
fn muon_and_bf16_work_with_both_kinds_of_parallelism() {
    let model = built(&moe(2, |_| ()));
    let batches = random_batches(2, 4);
    let layout = layout(2, 2, 1, |layout| {
        (layout.cp, layout.ep, layout.zero) = (2, 2, 1)
    });
    let muon = |layout: &Layout| {
        let matrices =
            |param: &Param| with_decay(Muon::default())(param).filter(|_| param.axes().len() >= 2);
        sgd_engine(&model, layout).training(matrices)
    };
    assert_as_one_rank(muon, &layout, 2, &batches);

    // Every token takes every expert, so that rounding changes no choice.
    let model = built(&moe(2, |config| {
        config.variant.experts.num_experts_per_tok = Some(4)
    }));
    let exact = run_steps(&sgd_engine(&model, &Layout::default()), 1, 4, &batches);
    let rounded = run_steps(
        &sgd_engine(&model, &layout).precision(Precision::Bf16),
        8,
        2,
        &batches,
    );
    let off = distance(&rounded.first.gradients, &exact.first.gradients);
    assert!((1e-4..3e-2).contains(&off), "off by {off}");
}

#[test]
fn a_block_that_mixes_tokens_is_refused_by_name() {
    let layout = data_layout(1, 2, 1);
    let Err(Error::Layout(message)) = layout.check(&built(&weave())) else {
        panic!("the layout was accepted");
    };
    assert!(
        message.contains("cp 2 cannot split the embedding") && message.contains("use dp 2"),
        "{message}"
    );

    // This block's claim to be tokenwise is false.
    let model = wrapped(|x, _| x.clone() + x.cumsum(1) * 0.01);
    let message = check_layouts(model, &[layout]).unwrap_err().to_string();
    assert!(
        message.contains("in block 0, operations mix the axis `seq`, which context"),
        "{message}"
    );
}

#[test]
fn a_run_moves_to_and_from_context_parallelism() {
    let workspace = Workspace::new();
    workspace.train("--out whole");
    for (stop, layout) in [
        (4, "--cp 3 --zero 2"),
        (8, "--cp 2 --tp 2 --pp 2 --sequence-parallel"),
        (12, ""),
    ] {
        workspace.train(&format!("--out moved {layout} --stop-after {stop}"));
    }
    workspace.assert_same_metrics("moved", "whole");

    workspace.assert_refused(
        &format!("{RUN} --out run --cp 17"),
        "use cp 16 or less, or at least 17 tokens",
    );
    workspace.assert_refused(&format!("{RUN} --out run --cp 0"), "cp is 0");
}
