//! Faults of parallel training that users of other trainers have met. The reference is always one rank.

use std::sync::Arc;

use ashloom::parallel::{Error, LoadRules, Save, Weights};
use ashloom::prelude::*;
use ashloom::store::{Budget, Checkpoint};
use ashloom::train::testing::Snapshot;
use ashloom::{Batch, Key};

use crate::common::*;

fn plain_llama(layers: usize) -> Arc<Model> {
    built(&llama(layers, |_| ()))
}

#[test]
fn tied_embeddings_stay_equal_across_stages_with_a_sharded_optimizer() {
    let model = plain_llama(2);
    for zero in 1..=3 {
        let layout = layout(2, 1, 2, |layout| layout.zero = zero);
        let steps = assert_as_one_rank(
            |layout| adamw_engine(&model, layout),
            &layout,
            1,
            &random_batches(4, 4),
        );
        assert_match(
            &steps.last.weights,
            &run_steps(
                &adamw_engine(&model, &Layout::default()),
                1,
                4,
                &random_batches(4, 4),
            )
            .last
            .weights,
            &layout,
        );
    }
}

#[test]
fn a_vocabulary_that_tp_does_not_divide_has_no_padding() {
    // Every id is a target, so those on each edge of each shard are.
    let batch = vec![Sample::next_token(
        &(0..=SEQ_LEN as u32)
            .map(|at| at % VOCAB as u32)
            .collect::<Vec<_>>(),
    )];
    let model = plain_llama(1);
    for layout in [2, 4].map(|tp| Layout::new(1, tp, 1)) {
        assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &layout,
            1,
            std::slice::from_ref(&batch),
        );
        let folder = tempfile::tempdir().unwrap();
        let builder = sgd_engine(&model, &layout);
        let path = folder.path().join("saved");
        launch(layout.tp, Some(1), |world| {
            builder.build(world)?.save(Save::new(&path))
        })
        .unwrap();
        let checkpoint = Checkpoint::open(&path, Budget::default()).unwrap();
        assert_eq!(
            checkpoint.manifest().tensors["model.embed_tokens.weight"].shape,
            [VOCAB, 16]
        );
    }
}

#[test]
fn kv_heads_are_replicated_when_there_are_more_ranks() {
    let model = built(&llama(2, |config| {
        (config.num_attention_heads, config.head_dim) = (8, Some(4))
    }));
    assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &Layout::new(1, 4, 1),
        1,
        &random_batches(3, 2),
    );
    let builder = sgd_engine(&model, &Layout::new(1, 4, 1));
    let keys = |engine: Engine| {
        engine
            .shards()
            .find(|shard| shard.param().path().contains("k_proj"))
            .unwrap()
            .region()
            .ranges()[0]
            .clone()
    };
    assert_eq!(
        launch(4, Some(1), |world| builder.build(world).map(keys)).unwrap(),
        [0..4, 0..4, 4..8, 4..8]
    );
}

#[test]
fn heads_that_tp_cannot_divide_are_refused_with_the_sizes_that_fit() {
    let model = built(&llama(1, |config| {
        (config.num_attention_heads, config.head_dim) = (6, Some(4))
    }));
    let message = Layout::new(1, 4, 1).check(&model).unwrap_err().to_string();
    assert_eq!(
        message,
        "tp 4 cannot divide the model's 6 heads; use tp 1, 2, 3 or 6"
    );
}

#[test]
fn uneven_stages_and_shards_match() {
    let model = plain_llama(5);
    let by_hand = |sizes: &[usize]| {
        layout(1, 1, 3, |layout| {
            layout.blocks_per_chunk = Some(sizes.into())
        })
    };
    let uneven_shards = (1..=3).map(|zero| layout(3, 1, 1, |layout| layout.zero = zero));
    for layout in [
        Layout::new(1, 1, 2),
        Layout::new(1, 1, 3),
        by_hand(&[3, 1, 1]),
        by_hand(&[0, 5, 0]),
    ]
    .into_iter()
    .chain(uneven_shards)
    {
        assert_as_one_rank(
            |layout| adamw_engine(&model, layout),
            &layout,
            1,
            &random_batches(2, 3),
        );
    }
    assert!(
        by_hand(&[2, 2, 2])
            .check(&model)
            .unwrap_err()
            .to_string()
            .contains("3 numbers that add up to 5")
    );
}

#[test]
fn norm_weights_stay_equal_under_sequence_parallelism() {
    for model in [plain_llama(2), built(&gpt(2, |_| ()))] {
        let layout = layout(1, 4, 1, |layout| layout.sequence_parallel = true);
        assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &layout,
            1,
            &random_batches(10, 2),
        );
    }
}

#[test]
fn clipping_counts_each_value_once() {
    let model = plain_llama(2);
    let steps = assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &Layout::new(1, 2, 2),
        1,
        &random_batches(1, 2),
    );
    let norm_of = |tensors: &ashloom::train::testing::Tensors| {
        tensors
            .values()
            .flatten()
            .map(|&x| f64::from(x).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    assert!(steps.norms[0] > 1.5, "the step must be clipped");
    assert_close(
        steps.norms[0],
        norm_of(&steps.first.gradients),
        1e-6,
        "the norm",
    );
    // After one step, SGD's velocity is the clipped gradient.
    assert_close(
        norm_of(&steps.last.optimizer),
        1.0,
        1e-5,
        "the clipped norm",
    );
}

#[test]
fn the_loss_is_the_sum_over_all_targets_however_they_are_divided() {
    let model = plain_llama(2);
    let mut batch = vec![random_sample(1, 100), random_sample(2, 100)];
    batch[0].targets[10..].fill(None);
    let alone = |sample: &Sample| {
        run_steps(
            &sgd_engine(&model, &Layout::default()),
            1,
            1,
            &[vec![sample.clone()]],
        )
        .losses[0]
            .loss
    };
    let expected = (10.0 * alone(&batch[0]) + 100.0 * alone(&batch[1])) / 110.0;
    for (dp, micro_batch) in [(1, 2), (1, 1), (2, 1)] {
        let steps = assert_as_one_rank(
            |layout| sgd_engine(&model, layout),
            &Layout::new(dp, 1, 1),
            micro_batch,
            &[batch.clone()],
        );
        assert_eq!(steps.losses[0].targets, 110);
        assert_close(steps.losses[0].loss, expected, 1e-6, "the loss");
    }
}

#[test]
fn a_rank_with_every_target_masked_changes_nothing() {
    let model = plain_llama(2);
    let mut batches = random_batches(1, 2);
    batches[0][1].targets.fill(None);
    let steps = assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &Layout::new(2, 1, 2),
        1,
        &batches,
    );
    steps.assert_as(
        &run_steps(
            &sgd_engine(&model, &Layout::default()),
            1,
            1,
            &[batches[0][..1].to_vec()],
        ),
        "without the masked sample",
    );
}

#[test]
fn micro_batches_of_different_lengths_cross_a_pipeline() {
    let model = plain_llama(4);
    let lengths = [4, 12, 2, 8];
    let samples = lengths.map(|len| random_sample(len as u64, len));
    // Padding at the end, with its targets masked, changes nothing in a causal model.
    let padded = samples.iter().cloned().map(|mut sample| {
        sample.inputs.resize(12, 0);
        sample.targets.resize(12, None);
        sample
    });
    let reference = run_steps(
        &sgd_engine(&model, &Layout::default()),
        1,
        4,
        &[padded.collect()],
    );
    for schedule in [
        ScheduleKind::OneFOneB,
        ScheduleKind::Interleaved,
        ScheduleKind::ZeroBubble,
    ] {
        let layout = layout(1, 2, 2, |layout| {
            (layout.schedule, layout.sequence_parallel) = (schedule, true)
        });
        let steps = run_steps(&sgd_engine(&model, &layout), 4, 1, &[samples.to_vec()]);
        assert_match(&steps.first.gradients, &reference.first.gradients, &layout);
    }
}

#[test]
fn recomputation_gives_identical_gradients_under_dropout() {
    let model = built(&gpt(4, |config| {
        (config.attn_pdrop, config.resid_pdrop, config.embd_pdrop) = (0.5, 0.5, 0.5)
    }));
    let run = |recompute, seed| {
        let layout = layout(1, 1, 4, |layout| layout.recompute = recompute);
        run_steps(
            &sgd_engine(&model, &layout).seed(seed),
            4,
            1,
            &random_batches(2, 6),
        )
    };
    assert!(run(true, 1) == run(false, 1));
    let without_dropout = run_steps(
        &sgd_engine(&built(&gpt(4, |_| ())), &Layout::default()).seed(1),
        1,
        6,
        &random_batches(1, 6),
    );
    assert!(
        (run(true, 1).losses[0].loss - without_dropout.losses[0].loss).abs() > 1e-3,
        "dropout must do something"
    );
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let model = built(&LlamaConfig::tiny());
    let builder = adamw_engine(&model, &Layout::default());
    let batch = (0..6).map(|row| random_sample(row, 100)).collect();
    let batch = [Batch::new(batch, 0).unwrap()];
    let run = |threads| {
        let snapshots = launch(1, Some(threads), |world| {
            let mut engine = builder.build(world)?;
            engine.forward_backward(1, &batch)?;
            let norm = engine.gradient_norm()?;
            engine.update(0.01, 1.0 / norm)?;
            Ok::<_, Error>(Snapshot::of(&engine))
        });
        Snapshot::merge(snapshots.unwrap()).unwrap()
    };
    assert!(run(1) == run(3));
}

#[test]
fn any_layout_loads_what_any_other_saved() {
    let layouts = [
        Layout::new(1, 2, 1),
        Layout::default(),
        Layout::new(1, 4, 1),
        Layout::new(1, 1, 2),
        layout(3, 2, 2, |layout| layout.zero = 3),
        layout(4, 1, 1, |layout| {
            (layout.zero, layout.shard_group) = (1, Some(2))
        }),
        Layout::new(3, 2, 1),
    ];
    // The wide MLP is large enough for replicas to divide its writing.
    for model in [
        built(&gpt(2, |config| config.n_inner = Some(1031))),
        plain_llama(2),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let batch = random_batches(1, 12).remove(0);
        let mut saved = None;
        for (index, layout) in layouts.iter().enumerate() {
            let weights = index.checked_sub(1).map_or(Weights::Fresh, |before| {
                Weights::Resume(folder.path().join(before.to_string()).into())
            });
            let builder = adamw_engine(&model, layout)
                .seed(Key::new(index as u64).bits())
                .weights(weights, LoadRules::default());
            let snapshots = launch(layout.ranks(), Some(1), |world| {
                let mut engine = builder.build(world)?;
                let loaded = Snapshot::of(&engine);
                engine.forward_backward(
                    1,
                    &engine.micro_batches(12, 1, |row| Ok::<_, Error>(batch[row].clone()))?,
                )?;
                engine.update(0.01, 1.0)?;
                engine.save(Save::new(folder.path().join(index.to_string())))?;
                Ok::<_, Error>((loaded, Snapshot::of(&engine)))
            });
            let (loaded, updated): (Vec<_>, Vec<_>) = snapshots.unwrap().into_iter().unzip();
            let before = saved.replace(Snapshot::merge(updated).unwrap());
            assert!(
                before.is_none_or(|before| before == Snapshot::merge(loaded).unwrap()),
                "{layout} loaded something else"
            );
        }
    }
}

/// Under GPipe these logits are whole; under 1F1B they come in blocks, each with its gradient.
#[test]
fn a_large_vocabulary_gives_the_same_gradients_in_blocks() {
    let model = built(&llama(2, |config| config.vocab_size = 66_000));
    let mut batch: Vec<_> = (0..4).map(|row| random_sample(row, 150)).collect();
    batch[1].targets[..40].fill(None);
    let steps = |schedule| {
        let layout = layout(1, 1, 2, |layout| layout.schedule = schedule);
        run_steps(
            &sgd_engine(&model, &layout),
            2,
            2,
            std::slice::from_ref(&batch),
        )
    };
    steps(ScheduleKind::OneFOneB).assert_as(&steps(ScheduleKind::Gpipe), "in blocks");
}
