//! The time of each option of attention, beside plain attention, in alternating steps.
//!
//! `cargo bench --bench attention`

use std::time::Instant;

use ashloom::nn::{Attention, Embedding, Linear, LinearConfig, ScoreTerms};
use ashloom::prelude::*;
use ashloom::train::optim::Sgd;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

type Error = Box<dyn std::error::Error>;

const ROUNDS: usize = 15;
const LENGTH: usize = 2048;
/// So narrow that the projections take next to no time.
const EMBED: Axis = Axis::new("embed", 8);
const HEADS: Axis = Axis::new("heads", 8).of_width(64);
const DISTANCES: usize = 128;
const INIT: Init = Init::Normal(0.3);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Plain,
    SoftCap,
    Alibi,
    LearnedBias,
    Sinks,
    /// With a quarter of the sequence as the prompt.
    BidirectionalPrompt,
    Bidirectional,
    /// Values of two thirds of a key's size, as in DeepSeek-V3.
    NarrowerValues,
}

struct Layer {
    variant: Variant,
    qkv: [Linear; 3],
    output: Linear,
    bias: Param,
    sinks: Param,
}

impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        let attention = match self.variant {
            Variant::SoftCap => Attention::new().with_soft_cap(50.0),
            Variant::BidirectionalPrompt => Attention::new().with_bidirectional_prompt(),
            Variant::Bidirectional => Attention::new().bidirectional(),
            _ => Attention::new(),
        };
        let terms = match self.variant {
            Variant::Alibi => ScoreTerms::alibi(HEADS.size(), ctx),
            Variant::LearnedBias => {
                let distances = ScoreTerms::offsets(ctx)
                    .abs()
                    .clamp_max(DISTANCES as i32 - 1);
                ScoreTerms::new().with_bias(self.bias.value::<2>(ctx)?.select(1, distances))
            }
            Variant::Sinks => ScoreTerms::new().with_sinks(self.sinks.value(ctx)?),
            _ => ScoreTerms::new(),
        };
        let [q, k, v] = Linear::expand_all(self.qkv.each_ref(), x, ctx)?;
        self.output
            .contract(attention.forward_with(q, k, v, terms, ctx)?, ctx)
    }
}

struct TiedHead(Embedding);

impl Head for TiedHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
        self.0.logits(x, ctx)
    }
}

fn engine(variant: Variant) -> Result<Engine, Error> {
    let values = HEADS.of_width(if variant == Variant::NarrowerValues {
        43
    } else {
        64
    });
    let each_head = HEADS.of_width(1);
    let linear = LinearConfig::new(INIT);
    let table =
        |scope: &Scope| Embedding::new(&scope.shared(), Axis::new("vocab", 16), EMBED, INIT);
    let model = Model::builder(16, LENGTH, table)
        .block(|scope| Layer {
            variant,
            qkv: [("q", HEADS), ("k", HEADS), ("v", values)]
                .map(|(name, axis)| linear.init(&scope.at(name), EMBED, axis)),
            output: linear.init(&scope.at("o"), values, EMBED),
            bias: scope.param("bias", &[each_head, Axis::new("distance", DISTANCES)], INIT),
            sinks: scope.param("sinks", &[each_head], INIT),
        })
        .head(|scope| TiedHead(table(scope)))?;

    let sgd = std::sync::Arc::new(Sgd::default());
    let builder = Engine::builder(model, Layout::default())
        .training(|_| Some(Training::new(sgd.clone(), 0.0)));
    Ok(launch(1, None, |world| builder.build(world))?.swap_remove(0))
}

fn main() -> Result<(), Error> {
    let mut sample =
        Sample::next_token(&Vec::from_iter((0..=LENGTH as u32).map(|at| at * at % 13)));
    sample.targets[..LENGTH / 4].fill(None);
    let batch = [ashloom::Batch::new(vec![sample], 0)?];
    let seconds = |engine: &mut Engine| -> Result<f64, Error> {
        let start = Instant::now();
        engine.forward_backward(1, &batch)?;
        Ok(start.elapsed().as_secs_f64())
    };

    let mut plain = engine(Variant::Plain)?;
    for variant in [
        Variant::Plain,
        Variant::SoftCap,
        Variant::Alibi,
        Variant::LearnedBias,
        Variant::Sinks,
        Variant::BidirectionalPrompt,
        Variant::Bidirectional,
        Variant::NarrowerValues,
    ] {
        let mut other = engine(variant)?;
        let mut ratios = Vec::new();
        for _ in 0..ROUNDS {
            ratios.push(seconds(&mut other)? / seconds(&mut plain)?);
        }
        ratios.sort_by(f64::total_cmp);
        println!(
            "{variant:?}: {:.2} times plain attention's time",
            ratios[ROUNDS / 2]
        );
    }
    Ok(())
}
