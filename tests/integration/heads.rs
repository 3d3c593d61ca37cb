//! Heads of one's own on a pretrained model: a classifier, a reward model, and several tokens ahead.
//!
//! Each loss is computed again here, from the logits and hidden states that transformers recorded.

use std::sync::Arc;

use ashloom::Result;
use ashloom::burn::tensor::activation::log_sigmoid;
use ashloom::models::DeepseekV3Config;
use ashloom::parallel::{EngineBuilder, LoadRules, Weights};
use ashloom::prelude::*;

use crate::common::*;
use crate::reference::{Reference, recorded};

const FIXTURE: &str = "deepseek-v3";
const EMBED: Axis = Axis::new("embed", 16);
const FIXTURE_VOCAB: usize = 37;

fn pretrained() -> Model {
    let config = std::fs::read(fixture(FIXTURE).join("config.json")).unwrap();
    serde_json::from_slice::<DeepseekV3Config>(&config)
        .unwrap()
        .build()
        .unwrap()
}

fn engine(model: &Arc<Model>, layout: &Layout) -> EngineBuilder {
    let mut rules = LoadRules::default();
    if model
        .params()
        .iter()
        .any(|param| param.path() == "score.weight")
    {
        rules.initialize = vec!["score.weight".into()];
    }
    sgd_engine(model, layout).weights(Weights::Published(fixture(FIXTURE).into()), rules)
}

/// The first step under several layouts, which must all agree with one rank.
fn first_step(model: Model, batch: Vec<Sample>) -> Steps {
    let model = Arc::new(model);
    let batches = [batch];
    let everything = layout(1, 2, 2, |layout| {
        (layout.cp, layout.sequence_parallel, layout.zero) = (2, true, 3)
    });
    assert_as_one_rank(|layout| engine(&model, layout), &everything, 1, &batches);
    assert_as_one_rank(
        |layout| engine(&model, layout),
        &Layout::new(2, 1, 1),
        1,
        &batches,
    )
}

fn cross_entropy(logits: &[f32], target: usize) -> f64 {
    logits
        .iter()
        .map(|&logit| f64::from(logit).exp())
        .sum::<f64>()
        .ln()
        - f64::from(logits[target])
}

/// `weight · x` for the last hidden state of the first sequence at `position`.
fn scores_at(position: usize, weight: &[f32]) -> Vec<f32> {
    let x = &recorded(FIXTURE)["hidden/2"][position * EMBED.size()..][..EMBED.size()];
    weight
        .chunks(EMBED.size())
        .map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum())
        .collect()
}

fn first_sample() -> Sample {
    Reference::of(FIXTURE).batches()[0][0].clone()
}

struct Scores {
    score: nn::Linear,
    is_reward: bool,
}

fn with_scores(count: usize, is_reward: bool) -> Model {
    let linear = nn::LinearConfig::new(Init::Normal(0.1));
    let head = |scope: &Scope| Scores {
        score: linear.init(&scope.at("score"), EMBED, Axis::new("labels", count)),
        is_reward,
    };
    pretrained().without_head().head(head).unwrap()
}

impl Head for Scores {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        Ok(self.score.expand(x, ctx)?.into())
    }

    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
        if !self.is_reward {
            return Ok(logits.cross_entropy(ctx)?.loss);
        }
        // ANCHOR: reward
        let rewards = logits.into_split(ctx)?.into_whole(ctx)?; // [batch, seq, 1]
        let signs = ctx.field("sign").unwrap_or_else(|| rewards.zeros_like());
        let margins = ctx.sum_over_sequence(rewards * signs)?; // [batch, 1]
        ctx.add_sequence_loss("preference", -log_sigmoid(margins).flatten(0, 1), 1.0);
        Ok(ctx.target_mask().zeros_like())
        // ANCHOR_END: reward
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

fn labelled(position: usize, label: u32) -> Sample {
    let mut sample = first_sample();
    sample.targets.fill(None);
    sample.targets[position] = Some(label);
    sample
}

#[test]
fn a_classifier_trains_on_the_hidden_states_and_drops_the_old_head() {
    let steps = first_step(with_scores(3, false), vec![labelled(4, 2), labelled(11, 0)]);
    assert!(!steps.first.weights.contains_key("lm_head.weight"));
    let weight = &steps.first.weights["score.weight"];
    let expected =
        (cross_entropy(&scores_at(4, weight), 2) + cross_entropy(&scores_at(11, weight), 0)) / 2.0;
    assert_close(steps.losses[0].loss, expected, 1e-5, "the loss");
}

#[test]
fn a_target_that_is_no_class_is_refused() {
    let builder = engine(&with_scores(3, false).into(), &Layout::new(1, 2, 1));
    let error = try_steps(&builder, 2, 1, &[vec![labelled(4, 3)]], |world| world).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("in the head, cross-entropy along `labels` (3) was given a target of 3"),
        "{error}"
    );
}

#[test]
fn a_reward_model_compares_two_positions_of_a_sequence() {
    let mut sample = labelled(11, 0);
    let mut signs = vec![0.0; SEQ_LEN];
    signs[2] = 1.0;
    signs[11] = -1.0;
    sample.fields.insert("sign".into(), signs);

    let steps = first_step(with_scores(1, true), vec![sample; 2]);
    let weight = &steps.first.weights["score.weight"];
    let margin = f64::from(scores_at(2, weight)[0] - scores_at(11, weight)[0]);
    assert_close(
        steps.losses[0].terms["preference"],
        (-margin).exp().ln_1p(),
        1e-5,
        "the loss",
    );
    assert!(
        steps.first.gradients["model.embed_tokens.weight"]
            .iter()
            .any(|&grad| grad != 0.0)
    );
}

// ANCHOR: ahead
struct AlsoTwoAhead {
    head: Box<dyn Head>,
    shift: nn::Linear,
}

impl Head for AlsoTwoAhead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        if ctx.is_training() {
            let further = self.head.logits(self.shift.forward(x.clone(), ctx)?, ctx)?;
            let loss = further.cross_entropy_ahead(1, ctx)?.loss;
            ctx.add_loss("two_ahead", loss.sum(), Per::Target, 0.3);
        }
        self.head.logits(x, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: ahead

#[test]
fn a_further_head_predicts_two_tokens_ahead_within_each_document() {
    let identity = nn::LinearConfig::new(Init::ByIndex(|index, _| f32::from(index[0] == index[1])));
    let wrap = |scope: &Scope, head| AlsoTwoAhead {
        head,
        shift: identity.init(&scope.at("score"), EMBED, EMBED),
    };

    let expected = recorded(FIXTURE);
    let mut batch = Reference::of(FIXTURE).batches().swap_remove(0);
    let mut sum = 0.0;
    for (row, sample) in batch.iter_mut().enumerate() {
        let documents = &expected["documents"][row * SEQ_LEN..][..SEQ_LEN];
        sample.documents = Some(documents.iter().map(|&id| id as u32).collect());
        for at in (0..SEQ_LEN - 1).filter(|&at| documents[at] == documents[at + 1]) {
            let logits = &expected["documents/logits"][(row * SEQ_LEN + at) * FIXTURE_VOCAB..]
                [..FIXTURE_VOCAB];
            sum +=
                sample.targets[at + 1].map_or(0.0, |target| cross_entropy(logits, target as usize));
        }
    }

    let losses = first_step(pretrained().wrap_head(wrap).unwrap(), batch)
        .losses
        .swap_remove(0);
    assert_close(
        losses.terms["two_ahead"],
        sum / losses.targets as f64,
        1e-5,
        "the loss",
    );
}
