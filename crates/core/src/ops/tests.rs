//! Every fused operation against its portable definition, on odd shapes and on each instruction set of this machine.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ashloom_kernels::{Cpu, Key};
use burn::Tensor;
use burn::tensor::{DType, Device};

use crate::engine::{
    Activations, Counts, GradientJob, GradientPlacement, GroupRank, InputCache, Pass, Record,
    Runtime, Share, StepInputs, Tape,
};
use crate::host::{self, Values};
use crate::kernels::{CpuKernels, Kernels, PortableKernels, Precision};
use crate::nn::*;
use crate::*;

/// One rank that holds everything, and counts the reads of its weights.
struct Alone(Mutex<Vec<Option<Tensor<1>>>>, Device, AtomicUsize);

impl Runtime for Alone {
    fn device(&self) -> Device {
        self.1.clone()
    }
    fn tp_group(&self) -> GroupRank {
        GroupRank { rank: 0, size: 1 }
    }
    fn share(&self, axis: Axis) -> Share {
        Share {
            entries: 0..axis.size(),
            copy: self.tp_group(),
        }
    }
    fn all_reduce(&self, x: Tensor<1>) -> Result<Tensor<1>> {
        Ok(x)
    }
    fn reduce_scatter(&self, x: Tensor<1>) -> Result<Tensor<1>> {
        Ok(x)
    }
    fn all_gather(&self, x: Tensor<1>) -> Result<Tensor<1>> {
        Ok(x)
    }
    /// With noise, so that no norm or bias is neutral.
    fn value(&self, param: &Param) -> Result<Tensor<1>> {
        self.2.fetch_add(1, Relaxed);
        let value = param.initial_values(0);
        let noise = Key::new(1).named(param.path());
        let values = (0..param.count()).map(|at| value(at) + 0.1 * noise.at(at as u64).normal());
        Ok(host::send_to(host::flat(values.collect()), self.device()))
    }
    fn is_trainable(&self, _: &Param) -> bool {
        true
    }
    fn add_gradient(&self, param: &Param, _: GradientPlacement, job: GradientJob) -> Result<()> {
        let sum = &mut self.0.lock().unwrap()[param.index()];
        *sum = Some(job(sum.take())?);
        Ok(())
    }
}

struct EveryLayer {
    norms: (LayerNorm, RmsNorm, RmsNorm),
    linears: [Linear; 7],
    rotary: Rotary,
    attention: Attention,
    sinks: Option<Param>,
    /// `[heads, 7]`, by the offset modulo 7.
    bias: Option<Param>,
    dropout: Dropout,
}

impl Block for EveryLayer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v, out, gate, up, down] = &self.linears;
        let [q, k, v] = Linear::expand_all([q, k, v], self.norms.0.forward(x.clone(), ctx)?, ctx)?;
        let q = self
            .rotary
            .forward(self.norms.1.forward_within(q, ctx)?, ctx)?;
        let k = self.rotary.forward(k, ctx)?;
        let mut terms = ScoreTerms::new();
        if let Some(sinks) = &self.sinks {
            terms = ScoreTerms::alibi(sinks.count(), ctx).with_sinks(sinks.value(ctx)?);
        }
        if let Some(bias) = &self.bias {
            let columns = (ScoreTerms::offsets(ctx) + 700).remainder_scalar(7);
            terms = terms.with_bias(bias.value::<2>(ctx)?.select(1, columns));
        }
        let attended = self.dropout.forward(
            out.contract(self.attention.forward_with(q, k, v, terms, ctx)?, ctx)?,
            ctx,
        )?;
        let (x, normed) = self.norms.2.forward_residual(x, attended, ctx)?;
        let [gate, up] = Linear::expand_all([gate, up], normed, ctx)?;
        Ok(x + down.contract(
            self.dropout.forward_split(
                swiglu(crate::nn::exact_gelu(gate, ctx)?, gelu(up, ctx)?, ctx)?,
                ctx,
            )?,
            ctx,
        )?)
    }
}

struct Identity;

impl Block for Identity {
    fn forward(&self, x: Tensor<3>, _: &Context) -> Result<Tensor<3>> {
        Ok(x)
    }
}

/// With a soft cap, if given.
struct Plain(Embedding, Option<f32>);

impl Head for Plain {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.1
            .into_iter()
            .try_fold(self.0.logits(x, ctx)?, |logits, cap| {
                logits.soft_cap(cap, ctx)
            })
    }
}

/// A loss that only seems to be the plain one, or with `true` one with a z-loss.
struct Altered(Plain, bool);

impl Head for Altered {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.0.logits(x, ctx)
    }
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
        match self.1 {
            false => Ok(self.0.loss(logits, ctx)?.square()),
            true => logits
                .cross_entropy(ctx)
                .map(|entropy| entropy.loss + entropy.log_sum_exp.square() * 0.1),
        }
    }
}

/// Finishes a model with the plain loss, whose gradient is foreseen, or with one of the two altered ones.
fn with_one_of_three_losses(
    model: ModelBuilder,
    loss: u64,
    plain: impl FnOnce(&Scope) -> Plain,
) -> Model {
    match loss % 3 {
        0 => model.head(plain).unwrap(),
        other => model
            .head(|scope| Altered(plain(scope), other == 2))
            .unwrap(),
    }
}

fn draw(case: u64) -> (Model, Batch) {
    let up_to =
        |name: &str, most: usize| 1 + (Key::new(case).named(name).bits() % most as u64) as usize;
    let vocab = Axis::new("vocab", 1 + up_to("vocab", 90));
    let embed = Axis::new("embed", 4 + up_to("embed", 70));
    let head_dim = 2 + 2 * up_to("head", 40);
    let mlp = Axis::new("mlp", up_to("mlp", 100));
    let kv_heads = Axis::new("kv_heads", up_to("kv", 2)).of_width(head_dim);
    let heads = Axis::new("heads", kv_heads.size() * up_to("group", 3)).of_width(head_dim);
    let seq_len = 1 + up_to("seq", 170);
    let init = Init::Normal(0.15);

    let table = |scope: &Scope| Embedding::new(&scope.shared(), vocab, embed, init);
    let block = |scope: &Scope| {
        let plain = LinearConfig::new(init).with_bias(case.is_multiple_of(2));
        let linear = if case.is_multiple_of(3) {
            plain.input_first()
        } else {
            plain
        };
        let mut index = 0..;
        let shapes = [
            (embed, heads),
            (embed, kv_heads),
            (embed, kv_heads),
            (heads, embed),
            (embed, mlp),
            (embed, mlp),
            (mlp, embed),
        ];
        let dropout = Dropout::new(scope, if case % 4 < 2 { 0.3 } else { 0.0 });
        let attention = Attention::new()
            .with_dropout(dropout)
            .with_window(1 + up_to("window", 2 * seq_len));
        let shorter = Rotary::new(Rotary::frequencies(head_dim - 2, 100.0));
        let (attention, rotary) = match case % 5 {
            2 => (
                attention.with_soft_cap(0.7).with_bidirectional_prompt(),
                shorter.partial(1).interleaved(),
            ),
            3 => (attention.bidirectional(), shorter.partial(0)),
            _ => (attention, Rotary::new(Rotary::frequencies(head_dim, 100.0))),
        };
        let each_head = heads.of_width(1);
        EveryLayer {
            norms: (
                LayerNorm::new(&scope.at("a"), embed, 1e-5),
                RmsNorm::new(&scope.at("b"), Axis::new("head_dim", head_dim), 1e-5),
                RmsNorm::new(&scope.at("c"), embed, 1e-5),
            ),
            linears: shapes.map(|(input, output)| {
                linear.init(&scope.at(index.next().unwrap()), input, output)
            }),
            rotary,
            attention,
            sinks: (case % 5 == 2).then(|| scope.param("sinks", &[each_head], Init::Normal(2.0))),
            bias: (case % 5 == 3).then(|| {
                scope.param(
                    "offsets",
                    &[each_head, Axis::new("offset", 7)],
                    Init::Normal(1.0),
                )
            }),
            dropout,
        }
    };
    let model = Model::builder(vocab.size(), seq_len, table).block(block);
    let model = with_one_of_three_losses(model, case, |scope| {
        Plain(table(scope), (case % 5 == 1).then_some(2.0))
    });
    let sample = |row| {
        let tokens: Vec<_> = (0..=seq_len)
            .map(|at| up_to(&format!("{row} {at}"), vocab.size()) as u32 - 1)
            .collect();
        let mut sample = Sample::next_token(&tokens);
        sample.targets[row % seq_len] = None;
        sample.documents = (row == 1).then(|| {
            (0..seq_len)
                .map(|at| (at / up_to("document", 100)) as u32)
                .collect()
        });
        sample
    };
    (
        model,
        Batch::new((0..up_to("batch", 3)).map(sample).collect(), 5).unwrap(),
    )
}

struct Sparse(Moe);

impl Block for Sparse {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        Ok(x.clone() + self.0.forward(x, ctx)?)
    }
}

/// An expert layer on the batch of [`draw`]. Some experts get no token, or only one.
fn draw_sparse(case: u64) -> (Model, Batch) {
    let up_to =
        |name: &str, most: usize| 1 + (Key::new(case).named(name).bits() % most as u64) as usize;
    let (dense, batch) = draw(case);
    let vocab = Axis::new("vocab", dense.vocab_size());
    let embed = Axis::new("embed", 4 + up_to("embed", 70));
    let mlp = Axis::new("mlp", up_to("mlp", 100));
    let count = 1 + up_to("experts", 40);
    let init = Init::Normal(0.15);

    let table = |scope: &Scope| Embedding::new(&scope.shared(), vocab, embed, init);
    let block = |scope: &Scope| {
        let experts = Experts::new(scope, count, up_to("per_token", count.min(5)));
        let router = RouterConfig::softmax(Init::Normal(1.0)).with_balance_loss(0.1);
        Sparse(MoeConfig::new(init, router).init(scope, embed, experts, mlp))
    };
    let model = Model::builder(vocab.size(), batch.seq_len(), table)
        .block(block)
        .head(|scope| Plain(table(scope), None));
    (model.unwrap(), batch)
}

/// The loss, then each parameter's gradient; and how often weights were read.
fn results(
    model: &Model,
    batch: &Batch,
    kernels: Arc<dyn Kernels>,
    device: Device,
) -> (Vec<Vec<f32>>, usize) {
    let runtime = Arc::new(Alone(
        Mutex::new(vec![None; model.params().len()]),
        device,
        AtomicUsize::new(0),
    ));
    let inputs = StepInputs {
        batch,
        epoch: 0.0,
        counts: Counts {
            scored_sequences: 0,
            targets: 3,
            sequences: 2,
            ..Counts::default()
        },
        seed: 3,
        step: 4,
    };
    let input_cache = InputCache::default();
    let pass = Pass {
        training: true,
        backward_follows: true,
        ..Pass::new(
            model.vocab_size(),
            runtime.clone(),
            kernels,
            inputs,
            &input_cache,
        )
    };
    let mut x = Activations::default();
    let mut tape = Tape::default();
    let mut terms = Vec::new();
    for part in 0..3 {
        let result = pass
            .forward(model, part, x, Record::ParamsAndInput, &mut tape)
            .unwrap();
        x = result.output;
        terms = result.terms;
    }
    tape.backward(Vec::new(), |_| Ok(())).unwrap();
    let gradients = runtime
        .0
        .lock()
        .unwrap()
        .clone()
        .into_iter()
        .map(Option::unwrap);
    let values = [terms.remove(0).sum]
        .into_iter()
        .chain(gradients)
        .map(|tensor| Values::of(tensor).to_vec());
    (values.collect(), runtime.2.load(Relaxed))
}

fn norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}

fn on_cpu(cpu: Cpu) -> Arc<dyn Kernels> {
    Arc::new(CpuKernels {
        cpu,
        precision: Precision::F32,
    })
}

/// Compares `kernels` on `device` with the portable definitions on the CPU, in `f32`, for each tensor.
fn assert_agreement(case: u64, kernels: Arc<dyn Kernels>, device: Device, tolerance: f32) {
    assert_agreement_on(draw, case, kernels, device, tolerance);
}

fn assert_agreement_on(
    draw: fn(u64) -> (Model, Batch),
    case: u64,
    kernels: Arc<dyn Kernels>,
    device: Device,
    tolerance: f32,
) {
    let (model, batch) = draw(case);
    let expected = results(
        &model,
        &batch,
        Arc::new(PortableKernels(DType::F32)),
        Device::flex(),
    )
    .0;
    let got = results(&model, &batch, kernels.clone(), device).0;
    let global = norm(expected[1..].iter().flatten().copied());
    let names = ["loss"]
        .into_iter()
        .chain(model.params().iter().map(Param::path));
    for ((got, expected), name) in got.iter().zip(&expected).zip(names) {
        let distance = norm(got.iter().zip(expected).map(|(a, b)| a - b));
        let allowed = tolerance * (norm(expected.iter().copied()) + 1e-3 * global);
        assert!(
            distance <= allowed,
            "case {case}, {kernels:?}: `{name}` is off by {distance}, over {allowed}"
        );
    }
}

#[test]
fn fused_layers_match_their_portable_definitions() {
    for case in 0..40 {
        for cpu in Cpu::available() {
            assert_agreement(case, on_cpu(cpu), Device::flex(), 1e-4);
        }
    }
}

#[test]
fn expert_layers_match_their_portable_definitions() {
    for case in 0..20 {
        for cpu in Cpu::available() {
            assert_agreement_on(draw_sparse, case, on_cpu(cpu), Device::flex(), 1e-4);
        }
    }
}

#[test]
fn only_the_plain_loss_needs_its_table_just_once() {
    let reads = |loss| {
        let table = |scope: &Scope| {
            Embedding::new(
                &scope.shared(),
                Axis::new("vocab", 100),
                Axis::new("embed", 8),
                Init::Normal(0.1),
            )
        };
        let model = Model::builder(100, 64, table).block(|_| Identity);
        let model = with_one_of_three_losses(model, loss, |scope| Plain(table(scope), None));
        let mut sample = Sample::next_token(&Vec::from_iter(0..65));
        sample.targets[3] = None;
        results(
            &model,
            &Batch::new(vec![sample], 0).unwrap(),
            on_cpu(Cpu::best()),
            Device::flex(),
        )
        .1
    };
    assert_eq!([1, 2].map(reads), [reads(0) + 1; 2]);
}

#[cfg(feature = "gpu")]
mod gpu_tests {
    use super::*;
    use crate::kernels::gpu_tests::{device, fastest, half_dtype};

    #[test]
    fn fused_layers_match_their_portable_definitions() {
        for case in 0..4 {
            assert_agreement(
                case,
                Arc::new(fastest(&device(), DType::F32)),
                device(),
                1e-4,
            );
        }
    }

    #[test]
    fn the_portable_definitions_match_the_cpus() {
        assert_agreement(1, Arc::new(PortableKernels(DType::F32)), device(), 1e-4);
    }

    /// A gradient passes some tens of roundings, each by up to 0.4% in bf16 and 0.05% in f16.
    #[test]
    fn layers_with_16_bit_activations_are_near_those_in_f32() {
        let dtype = half_dtype(&device());
        let tolerance = if dtype == DType::BF16 { 8e-2 } else { 1e-2 };
        for case in 0..3 {
            assert_agreement(
                case,
                Arc::new(fastest(&device(), dtype)),
                device(),
                tolerance,
            );
        }
    }
}

#[test]
fn fused_adamw_matches_its_portable_definition() {
    let param = draw(0).0.params()[0].clone();
    let random = |name: &str| {
        host::flat(
            (0..40_001)
                .map(|at| Key::new(at).named(name).uniform() as f32)
                .collect(),
        )
    };
    let step = |kernels| {
        let mut update = Update::new(
            param.clone(),
            random("w"),
            Gradient::new(random("g") - 0.5, 0.7, kernels),
        );
        update.state = vec![random("m") - 0.5, random("v")];
        update.count = 3;
        update.lr = 0.1;
        update.weight_decay = 0.2;
        let (weight, state) = update.adamw([0.9, 0.95], 1e-3).unwrap();
        [vec![weight], state]
            .concat()
            .into_iter()
            .flat_map(|tensor| Values::of(tensor).to_vec())
            .collect::<Vec<_>>()
    };
    let expected = step(Arc::new(PortableKernels(DType::F32)));
    for cpu in Cpu::available() {
        assert!(
            step(on_cpu(cpu))
                .iter()
                .zip(&expected)
                .all(|(a, b)| (a - b).abs() < 1e-6),
            "{}",
            cpu.name()
        );
    }
}
