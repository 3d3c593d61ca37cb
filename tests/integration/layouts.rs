//! Drawn models under drawn layouts, against one rank; and proof that the comparison notices a missing collective.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use ashloom::Key;
use ashloom::parallel::Result;
use ashloom::parallel::comm::{Collective, Communicator, Message, Pending};
use ashloom::prelude::*;
use ashloom::train::testing::check_match;
use ashloom_store::balanced;

use crate::common::*;
use crate::custom_model::Weave;

const CASES: u64 = 300;
/// Each feature, with its number of values.
const FEATURES: [(&str, usize); 15] = [
    ("dp", 4),
    ("tp", 4),
    ("pp", 4),
    ("zero", 4),
    ("schedule", 4),
    ("sequence parallel", 2),
    ("recompute", 2),
    ("micro-batch", 3),
    ("dropout", 2),
    ("tied", 2),
    ("odd sizes", 2),
    ("model", 4),
    ("hybrid", 2),
    ("cp", 3),
    ("ep", 3),
];
const EXPERTS: usize = 6;
const SCHEDULES: [ScheduleKind; 4] = [
    ScheduleKind::Gpipe,
    ScheduleKind::OneFOneB,
    ScheduleKind::Interleaved,
    ScheduleKind::ZeroBubble,
];

fn draw(case: u64, name: &str, values: usize) -> usize {
    (Key::new(case).named(name).bits() % values as u64) as usize
}

fn features(case: u64) -> [usize; 15] {
    FEATURES.map(|(name, values)| draw(case, name, values))
}

fn run_case(case: u64) {
    let [
        dp,
        tp,
        pp,
        zero,
        schedule,
        sequence_parallel,
        recompute,
        micro_batch,
        dropout,
        tied,
        odd,
        kind,
        hybrid,
        cp,
        ep,
    ] = features(case);
    let layout = layout(dp + 1, tp + 1, pp + 1, |layout| {
        layout.zero = zero as u8;
        layout.schedule = SCHEDULES[schedule];
        layout.sequence_parallel = sequence_parallel == 1;
        layout.recompute = recompute == 1;
        // Weave mixes tokens by hand, and only the last kind of model has experts.
        layout.cp = if kind == 2 { 1 } else { cp + 1 };
        let data_ranks = layout.dp * layout.cp;
        let mut divisors = (1..=EXPERTS).filter(|&size| data_ranks.is_multiple_of(size));
        if kind == 3 {
            layout.ep = divisors.clone().take(ep + 1).last().unwrap();
        }
        let group = divisors.rfind(|&size| size < data_ranks).unwrap_or(1);
        layout.shard_group = (zero > 0 && hybrid == 1).then_some(group);
    });
    let layers = layout.chunks() + odd * draw(case, "layers", 3);
    let dropout = 0.3 * dropout as f64;
    let (vocab, mlp) = if odd == 1 {
        (VOCAB, [2, 7, 13][draw(case, "mlp", 3)])
    } else {
        (12, 24)
    };
    let model = match kind {
        0 => built(&llama(layers, |config| {
            config.vocab_size = vocab;
            config.intermediate_size = mlp;
            config.hidden_size = 12 + odd;
            config.num_attention_heads = 12;
            config.head_dim = Some(4);
            config.num_key_value_heads = Some([1, 2, 3, 4, 6, 12][draw(case, "kv heads", 6)]);
            config.attention_dropout = dropout;
            config.tie_word_embeddings = tied == 1;
            config.variant.mlp_bias = odd == 1;
        })),
        1 => built(&gpt(layers, |config| {
            config.vocab_size = vocab;
            config.n_inner = Some(mlp);
            config.n_head = 12;
            config.n_embd = 24 + 12 * odd;
            config.attn_pdrop = dropout;
            config.resid_pdrop = dropout;
            config.embd_pdrop = dropout;
            config.tie_word_embeddings = tied == 1;
        })),
        3 => built(&moe(layers, |config| {
            config.vocab_size = vocab;
            config.hidden_size = 12 + odd;
            config.num_attention_heads = 12;
            config.head_dim = Some(4);
            config.num_key_value_heads = Some([1, 3, 4][draw(case, "kv heads", 3)]);
            config.attention_dropout = dropout;
            config.tie_word_embeddings = tied == 1;
            config.variant.moe_intermediate_size = mlp;
            config.variant.experts.num_experts = Some(EXPERTS + odd);
            config.variant.experts.num_experts_per_tok = Some(1 + draw(case, "per token", 3));
            config.variant.experts.router_z_loss_coef = Some(0.05);
            config.variant.norm_topk_prob =
                odd == 0 && config.variant.experts.num_experts_per_tok > Some(1);
        })),
        _ => built(&Weave {
            vocab_size: vocab,
            width: 12 + odd,
            layers,
            heads: 12,
            head_dim: 4,
            dropout,
            z_loss: 0.1,
        }),
    };
    let micro_batches = if layout.schedule == ScheduleKind::Interleaved {
        layout.pp * (1 + draw(case, "rounds", 2))
    } else {
        1 + draw(case, "count", 5)
    };
    let mut batches = random_batches(2, layout.dp * micro_batches * (micro_batch + 1));
    for (row, sample) in batches.iter_mut().flatten().enumerate() {
        sample.targets[..row % 7].fill(None);
    }
    println!("case {case}: {layout:?}");
    assert_as_one_rank(
        |layout| sgd_engine(&model, layout),
        &layout,
        micro_batch + 1,
        &batches,
    );
}

#[test]
fn the_draws_cover_every_pair_of_features() {
    for (a, b) in (0..FEATURES.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let pairs: BTreeSet<_> = (0..CASES)
            .map(features)
            .map(|values| (values[a], values[b]))
            .collect();
        assert_eq!(
            pairs.len(),
            FEATURES[a].1 * FEATURES[b].1,
            "{} with {}",
            FEATURES[a].0,
            FEATURES[b].0
        );
    }
}

#[test]
fn drawn_layouts_match_one_rank() {
    (0..CASES).for_each(run_case);
}

/// A group's name and members, and the number of one of its collectives.
type Site = (String, usize);

/// A transport that leaves out one collective: each rank just keeps its own contribution.
struct Lossy {
    inner: Arc<dyn Communicator>,
    name: String,
    calls: Mutex<usize>,
    left_out: Option<Site>,
    seen: Arc<Mutex<BTreeMap<Site, &'static str>>>,
}

struct Ready(Vec<Tensor<1>>);

impl Pending for Ready {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
    fn finish(self: Box<Self>) -> Result<Vec<Tensor<1>>> {
        Ok(self.0)
    }
}

impl Communicator for Lossy {
    fn rank(&self) -> usize {
        self.inner.rank()
    }
    fn size(&self) -> usize {
        self.inner.size()
    }
    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        let inner = self.inner.subgroup(name, members)?;
        let name = format!("{name} {members:?}");
        Ok(Arc::new(Self {
            inner,
            name,
            calls: Mutex::default(),
            left_out: self.left_out.clone(),
            seen: self.seen.clone(),
        }))
    }
    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        let site = (self.name.clone(), *self.calls.lock().unwrap());
        *self.calls.lock().unwrap() += 1;
        self.seen
            .lock()
            .unwrap()
            .insert(site.clone(), collective.name());
        if self.left_out != Some(site) {
            return self.inner.start(collective, tensors);
        }
        let own = |len| balanced(len, self.size(), self.rank());
        let alone = |(index, tensor): (usize, Tensor<1>)| match &collective {
            Collective::AllGather(lens) => Tensor::zeros([lens[index]], &tensor.device())
                .slice_assign([own(lens[index])], tensor),
            Collective::ReduceScatter => tensor.clone().slice([own(tensor.dims()[0])]),
            _ => tensor,
        };
        Ok(Box::new(Ready(
            tensors.into_iter().enumerate().map(alone).collect(),
        )))
    }
    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        self.inner.send(to, tag, message)
    }
    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        self.inner.receive(from, tag)
    }
    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.inner.exchange(operation, bytes)
    }
}

#[test]
fn removing_any_one_collective_fails_the_comparison() {
    let model = built(&llama(2, |config| config.num_key_value_heads = Some(1)));
    let batches = random_batches(1, 4);
    let reference = run_steps(&sgd_engine(&model, &Layout::default()), 1, 4, &batches);
    let sharded = layout(4, 2, 1, |layout| {
        (layout.zero, layout.shard_group, layout.sequence_parallel) = (2, Some(2), true)
    });
    let mut kinds = BTreeSet::new();
    for layout in [Layout::new(2, 2, 2), sharded] {
        let seen = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let passes = |left_out: Option<Site>| {
            let lossy = |inner| {
                Arc::new(Lossy {
                    inner,
                    name: String::new(),
                    calls: Mutex::default(),
                    left_out: left_out.clone(),
                    seen: seen.clone(),
                }) as _
            };
            let steps = try_steps(
                &sgd_engine(&model, &layout),
                layout.ranks(),
                4 / layout.dp,
                &batches,
                lossy,
            );
            steps.is_ok_and(|steps| {
                check_match(&steps.first.gradients, &reference.first.gradients).is_ok()
            })
        };
        assert!(passes(None));
        let sites = seen.lock().unwrap().clone();
        for (site, operation) in sites {
            assert!(
                !passes(Some(site.clone())),
                "under {layout}, leaving out the {operation} at {site:?} went unnoticed"
            );
            kinds.insert(
                site.0
                    .chars()
                    .take_while(char::is_ascii_alphabetic)
                    .collect::<String>()
                    + " "
                    + operation,
            );
        }
    }
    let expected = [
        "copies all-reduce",
        "replicas all-reduce",
        "shards all-gather",
        "shards reduce-scatter",
        "tensor all-gather",
        "tensor all-reduce",
        "tensor reduce-scatter",
        "tied all-reduce",
    ];
    assert_eq!(Vec::from_iter(kinds), expected);
}
