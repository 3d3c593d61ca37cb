//! Small models, batches, and a few steps of an engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ashloom::Key;
use ashloom::models::Qwen3MoeConfig;
use ashloom::parallel::comm::Communicator;
use ashloom::parallel::{EngineBuilder, Losses};
use ashloom::prelude::*;
use ashloom::train::optim::{AdamW, Optimizer, Sgd};
use ashloom::train::testing::{Snapshot, Tensors, WholeState, check_match};
use ashloom::train::{Error, Result};

pub const VOCAB: usize = 11;
pub const SEQ_LEN: usize = 12;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

/// Weights are large, so that attention is far from uniform.
pub fn llama(layers: usize, edit: impl FnOnce(&mut LlamaConfig)) -> LlamaConfig {
    let mut config = LlamaConfig::tiny();
    config.vocab_size = VOCAB;
    config.hidden_size = 16;
    config.intermediate_size = 22;
    config.num_hidden_layers = layers;
    config.num_key_value_heads = Some(2);
    config.initializer_range = 0.2;
    config.tie_word_embeddings = true;
    edit(&mut config);
    config
}

/// [`llama`]'s sizes, with 2 of 4 experts.
pub fn moe(layers: usize, edit: impl FnOnce(&mut Qwen3MoeConfig)) -> Qwen3MoeConfig {
    let mut config = Qwen3MoeConfig::moe_tiny();
    config.vocab_size = VOCAB;
    config.hidden_size = 16;
    config.intermediate_size = 22;
    config.num_hidden_layers = layers;
    config.num_key_value_heads = Some(2);
    config.initializer_range = 0.2;
    config.variant.moe_intermediate_size = 10;
    config.variant.experts.num_experts = Some(4);
    config.variant.experts.router_aux_loss_coef = Some(0.3);
    edit(&mut config);
    config
}

pub fn gpt(layers: usize, edit: impl FnOnce(&mut Gpt2Config)) -> Gpt2Config {
    let mut config = Gpt2Config::tiny();
    config.vocab_size = VOCAB;
    config.n_embd = 16;
    config.n_inner = Some(22);
    config.n_layer = layers;
    config.n_positions = 128;
    config.initializer_range = 0.2;
    edit(&mut config);
    config
}

pub fn built(config: &impl Architecture) -> Arc<Model> {
    config.build().unwrap().into()
}

pub fn layout(dp: usize, tp: usize, pp: usize, edit: impl FnOnce(&mut Layout)) -> Layout {
    let mut layout = Layout::new(dp, tp, pp);
    edit(&mut layout);
    layout
}

/// `dp * cp` ranks, with one stage and no tensor parallelism.
pub fn data_layout(dp: usize, cp: usize, ep: usize) -> Layout {
    layout(dp, 1, 1, |layout| (layout.cp, layout.ep) = (cp, ep))
}

pub fn random_sample(key: u64, seq_len: usize) -> Sample {
    Sample::next_token(
        &(0..=seq_len as u64)
            .map(|at| (Key::new(key).at(at).bits() % VOCAB as u64) as u32)
            .collect::<Vec<_>>(),
    )
}

pub fn random_batches(steps: usize, batch: usize) -> Vec<Vec<Sample>> {
    (0..steps)
        .map(|step| {
            (0..batch)
                .map(|row| random_sample((step * batch + row) as u64, SEQ_LEN))
                .collect()
        })
        .collect()
}

/// `optimizer` for every parameter, with weight decay on matrices.
pub fn with_decay(
    optimizer: impl Optimizer + 'static,
) -> impl Fn(&Param) -> Option<Training> + Clone {
    let optimizer: Arc<dyn Optimizer> = Arc::new(optimizer);
    move |param| {
        Some(Training::new(
            optimizer.clone(),
            if param.of_one_expert().axes().len() >= 2 {
                0.1
            } else {
                0.0
            },
        ))
    }
}

pub fn sgd_engine(model: &Arc<Model>, layout: &Layout) -> EngineBuilder {
    Engine::builder(model.clone(), layout.clone())
        .seed(7)
        .training(with_decay(Sgd::new(0.9)))
}

pub fn adamw_engine(model: &Arc<Model>, layout: &Layout) -> EngineBuilder {
    sgd_engine(model, layout).training(with_decay(AdamW::default()))
}

/// What a few steps gave. Merging the ranks has also shown that all copies of each value are bit-equal.
#[derive(Debug, PartialEq)]
pub struct Steps {
    pub losses: Vec<Losses>,
    pub norms: Vec<f64>,
    /// The first weights, with the first step's gradients.
    pub first: WholeState,
    pub last: WholeState,
}

pub fn run_steps(
    builder: &EngineBuilder,
    ranks: usize,
    micro_batch: usize,
    batches: &[Vec<Sample>],
) -> Steps {
    try_steps(builder, ranks, micro_batch, batches, |world| world).unwrap()
}

/// Steps at a learning rate of 0.01, clipped to 1, over the transport that `wrap` returns.
pub fn try_steps(
    builder: &EngineBuilder,
    ranks: usize,
    micro_batch: usize,
    batches: &[Vec<Sample>],
    wrap: impl Fn(Arc<dyn Communicator>) -> Arc<dyn Communicator> + Sync,
) -> Result<Steps> {
    let results = launch(ranks, Some(1), |world| {
        let mut engine = builder.build(wrap(world))?;
        let mut scalars = Vec::new();
        let mut first = None;
        for (step, batch) in (1..).zip(batches) {
            let micro_batches = engine.micro_batches(batch.len(), micro_batch, |row| {
                Ok::<_, Error>(batch[row].clone())
            })?;
            let losses = engine.forward_backward(step, &micro_batches)?;
            let norm = engine.gradient_norm()?;
            first.get_or_insert_with(|| Snapshot::of(&engine));
            engine.update(0.01, (1.0 / (norm + 1e-6)).min(1.0))?;
            scalars.push((losses, norm));
        }
        Ok::<_, Error>((scalars, (first.unwrap(), Snapshot::of(&engine))))
    })?;
    let (mut scalars, (first, last)): (Vec<_>, (Vec<_>, Vec<_>)) = results.into_iter().unzip();
    assert!(
        scalars.iter().all(|of_rank| *of_rank == scalars[0]),
        "ranks report different numbers"
    );
    let (losses, norms) = scalars.swap_remove(0).into_iter().unzip();
    Ok(Steps {
        losses,
        norms,
        first: Snapshot::merge(first)?,
        last: Snapshot::merge(last)?,
    })
}

#[track_caller]
pub fn assert_close(got: f64, expected: f64, relative: f64, what: impl std::fmt::Display) {
    assert!(
        (got - expected).abs() <= relative * expected.abs(),
        "{what}: {got} is not {expected}"
    );
}

#[track_caller]
pub fn assert_match(got: &Tensors, reference: &Tensors, what: impl std::fmt::Display) {
    assert!(!reference.is_empty(), "{what}: nothing to compare");
    check_match(got, reference).unwrap_or_else(|error| panic!("{what}: {error}"));
}

impl Steps {
    /// Fresh weights must be bit-equal, and all else the same up to rounding.
    #[track_caller]
    pub fn assert_as(&self, reference: &Self, what: impl std::fmt::Display) {
        assert!(
            self.first.weights == reference.first.weights,
            "{what}: the first weights differ"
        );
        assert_match(
            &self.first.gradients,
            &reference.first.gradients,
            format_args!("{what}, gradients"),
        );
        assert_match(
            &self.last.optimizer,
            &reference.last.optimizer,
            format_args!("{what}, optimizer state"),
        );
        for (got, expected) in self.losses.iter().zip(&reference.losses) {
            assert_close(got.loss, expected.loss, 1e-5, format_args!("{what}, loss"));
            assert!(
                got.targets == expected.targets && got.terms.keys().eq(expected.terms.keys()),
                "{what}"
            );
            got.terms.iter().for_each(|(name, &term)| {
                assert_close(
                    term,
                    expected.terms[name],
                    1e-5,
                    format_args!("{what}, {name}"),
                )
            });
        }
        self.norms
            .iter()
            .zip(&reference.norms)
            .for_each(|(&got, &expected)| {
                assert_close(got, expected, 1e-4, format_args!("{what}, norm"))
            });
    }
}

/// Runs `batches` under `layout` and as one batch on one rank, compares them, and returns the first.
#[track_caller]
pub fn assert_as_one_rank(
    engine: impl Fn(&Layout) -> EngineBuilder,
    layout: &Layout,
    micro_batch: usize,
    batches: &[Vec<Sample>],
) -> Steps {
    let steps = run_steps(&engine(layout), layout.ranks(), micro_batch, batches);
    steps.assert_as(
        &run_steps(&engine(&Layout::default()), 1, batches[0].len(), batches),
        layout,
    );
    steps
}

/// With masked targets and documents that differ from one micro-batch to the next.
pub fn uneven_batches(steps: usize) -> Vec<Vec<Sample>> {
    let mut batches = random_batches(steps, 8);
    for (index, sample) in batches.iter_mut().flatten().enumerate() {
        sample.targets[..index % 7].fill(None);
        sample.documents = Some(
            (0..SEQ_LEN)
                .map(|at| (at / (3 + index % 5)) as u32)
                .collect(),
        );
    }
    batches
}
