//! Training on a GPU, against the CPU: through CUDA if it is built, otherwise wgpu, or as `ASHLOOM_TEST_DEVICE` says.
//!
//! Without a device these fail. For wgpu, Mesa's software Vulkan driver will do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ashloom::parallel::{EngineBuilder, Error, FrozenModel, Weights};
use ashloom::prelude::*;
use ashloom::train::objective::{Distillation, Dpo};
use ashloom::train::testing::Snapshot;
use ashloom_core::host::device_reads;

use crate::command::{RUN, Workspace};
use crate::common::*;
use crate::language::weave;
use crate::{exact, linear_attention, objectives};

fn gpu() -> String {
    std::env::var("ASHLOOM_TEST_DEVICE").unwrap_or(
        if cfg!(feature = "cuda") {
            "cuda"
        } else {
            "wgpu"
        }
        .into(),
    )
}

fn on_gpu(engine: EngineBuilder) -> EngineBuilder {
    engine.device(gpu().parse().unwrap()).share_devices()
}

fn with_dropout() -> Arc<Model> {
    built(&gpt(2, |config| {
        (config.resid_pdrop, config.attn_pdrop, config.embd_pdrop) = (0.2, 0.2, 0.2)
    }))
}

#[test]
fn post_training_on_a_gpu_gives_the_cpus_gradients() {
    let model = objectives::with_adapters(&gpt(2, |_| ()));
    let layout = Layout::new(1, 2, 1);
    let lora = objectives::engine_of(&model, &layout);
    let teacher = FrozenModel::Other(built(&llama(3, |_| ())), Weights::Fresh);
    let distillation = lora
        .clone()
        .objective(Arc::new(Distillation::new(2.0, 0.3).unwrap()))
        .frozen_model(teacher);
    let dpo = lora.clone().objective(Arc::new(Dpo::new(0.5).unwrap()));
    for (name, engine, batches) in [
        ("LoRA", lora, random_batches(2, 4)),
        ("distillation", distillation, random_batches(2, 4)),
        ("DPO", dpo, objectives::random_pairs(2, 4)),
    ] {
        let steps = run_steps(&on_gpu(engine.clone()), 2, 2, &batches);
        objectives::assert_alike(&steps, &run_steps(&engine, 2, 2, &batches), name);
    }

    let workspace = objectives::workspace();
    let train = format!(
        "train --model base {} --lora-rank 2 --device {}",
        objectives::ON_PAIRS,
        gpu()
    );
    workspace.expect(0, &format!("{train} --out whole"));
    workspace.expect(0, &format!("{train} --out halves --stop-after 3"));
    workspace.expect(0, &format!("{train} --out halves"));
    assert_eq!(workspace.metrics("whole"), workspace.metrics("halves"));
}

#[test]
fn an_exact_run_on_a_gpu_has_the_same_bits_under_drawn_layouts() {
    let batches = uneven_batches(20);
    let sizes = Layout::default();
    for model in [exact::gpt_with_dropout(), built(&llama(4, |_| ()))] {
        let engine = |layout: &Layout| on_gpu(adamw_engine(&model, layout));
        let first = exact::assert_same_bits(&engine, &sizes, &batches, 0..2);

        let on_cpu = run_steps(&adamw_engine(&model, &sizes), 1, 8, &batches[..1]);
        assert_match(
            &first.first.gradients,
            &on_cpu.first.gradients,
            "against the CPU",
        );
    }
}

#[test]
fn linear_attention_on_a_gpu_gives_the_cpus_gradients() {
    let engine = sgd_engine(
        &linear_attention::model(linear_attention::FUSED),
        &Layout::default(),
    );
    let batches = linear_attention::batches(70);
    run_steps(&on_gpu(engine.clone()), 1, 2, &batches)
        .assert_as(&run_steps(&engine, 1, 2, &batches), "on a GPU");
}

#[test]
fn a_gpu_gives_the_cpus_gradients_and_steps_under_parallel_layouts() {
    let llama = built(&llama(2, |_| ()));
    let sparse = built(&moe(2, |_| ()));
    let batches = uneven_batches(2);
    let cases = [
        (&llama, Layout::default()),
        (&with_dropout(), Layout::default()),
        (&sparse, Layout::default()),
        (
            &sparse,
            layout(1, 2, 1, |layout| {
                (layout.cp, layout.ep, layout.sequence_parallel) = (3, 3, true)
            }),
        ),
        (
            &llama,
            layout(2, 2, 2, |layout| {
                (layout.zero, layout.sequence_parallel) = (3, true)
            }),
        ),
        (
            &llama,
            layout(1, 1, 2, |layout| {
                (layout.schedule, layout.recompute) = (ScheduleKind::ZeroBubble, true)
            }),
        ),
    ];
    let gpt_oss = ashloom::registry()
        .resolve(fixture("gpt-oss").to_str().unwrap())
        .unwrap();
    for (model, layout) in cases
        .into_iter()
        .chain([(gpt_oss.model(), Layout::new(1, 2, 1))])
    {
        let on_cpu = run_steps(&sgd_engine(model, &Layout::default()), 1, 8, &batches);
        run_steps(
            &on_gpu(sgd_engine(model, &layout)),
            layout.ranks(),
            2,
            &batches,
        )
        .assert_as(&on_cpu, layout);
    }
}

/// The model's gate is a stock Burn module, whose product CUDA rounds to TF32. That keeps 11 bits, for 0.05% a value.
#[test]
fn a_gpu_gives_the_cpus_gradients_for_a_model_with_plain_burn_operations() {
    let builder = sgd_engine(&built(&weave()), &Layout::default());
    let batches = uneven_batches(2);
    let on_cpu = run_steps(&builder, 1, 8, &batches);
    let steps = run_steps(&on_gpu(builder), 1, 2, &batches);
    if gpu() == "cuda" {
        let off = crate::precision::distance(&steps.first.gradients, &on_cpu.first.gradients);
        assert!(off < 5e-4, "off by {off}");
        crate::precision::assert_each_near(
            &steps.first.gradients,
            &on_cpu.first.gradients,
            2e-3,
            "weave",
        );
    } else {
        steps.assert_as(&on_cpu, "weave");
    }
}

#[test]
fn a_run_moves_between_the_cpu_and_a_gpu() {
    let workspace = Workspace::new();
    let gpu = gpu();
    let flags = "--set optim.name=muon --micro-batch 6";
    workspace.train(&format!("--out cpu {flags}"));
    workspace.train(&format!("--out run {flags} --stop-after 4"));
    let log = workspace.train(&format!(
        "--out run {flags} --device {gpu} --share-devices --dp 2 --zero 1 --stop-after 8 --save-every 1"
    ));
    assert!(
        log.to_lowercase().contains(&format!("through {gpu}")),
        "{log}"
    );
    workspace.train(&format!("--out run {flags}"));
    for (got, expected) in workspace
        .metrics("run")
        .iter()
        .zip(workspace.metrics("cpu"))
    {
        for key in ["loss", "grad_norm", "val_loss"]
            .into_iter()
            .filter(|key| expected[key].is_f64())
        {
            assert_close(
                got[key].as_f64().unwrap(),
                expected[key].as_f64().unwrap(),
                1e-4,
                key,
            );
        }
    }
    let generate = "generate run --prompt line --max-tokens 4 --temperature 0";
    assert_eq!(
        workspace.expect(0, &format!("{generate} --device {gpu}")).0,
        workspace.expect(0, generate).0
    );
    let report = workspace.expect(0, &format!("doctor --device {gpu}")).0;
    assert!(
        report.contains("\nok: ") && report.contains("fast paths in f32: "),
        "{report}"
    );
    workspace.assert_refused(
        &format!("{RUN} --out none --device {gpu}:99"),
        &format!("there is no device {gpu}:99"),
    );
}

#[cfg(feature = "wgpu")]
#[test]
fn bf16_is_refused_on_wgpu() {
    Workspace::new().assert_refused(
        &format!("{RUN} --out none --device wgpu --precision bf16"),
        "has no bf16",
    );
}

#[cfg(feature = "cuda")]
#[test]
fn bf16_gradients_on_cuda_are_near_those_of_f32_on_the_cpu() {
    let batches = uneven_batches(1);
    let split = layout(2, 2, 2, |layout| {
        (layout.zero, layout.sequence_parallel) = (3, true)
    });
    for (model, layout) in [
        (with_dropout(), Layout::default()),
        (built(&llama(2, |_| ())), split),
    ] {
        let exact = run_steps(&sgd_engine(&model, &Layout::default()), 1, 8, &batches);
        let builder = sgd_engine(&model, &layout)
            .device("cuda".parse().unwrap())
            .share_devices();
        crate::precision::assert_bf16_is_near(builder, &layout, &batches, &exact);
    }
}

#[test]
fn a_tensor_larger_than_the_budget_crosses_in_windows() {
    let workspace = Workspace::new();
    let run = "train --model model.json --tokenizer bytes --data text.txt --out run --steps 1 --batch 1 --seq-len 4 \
               --set model.vocab_size=150001 --memory-budget 4MiB --lr 0 --set optim.name=sgd";
    workspace.expect(0, &format!("{run} --device {}", gpu()));
    workspace.expect(0, &run.replace("--out run", "--out cpu"));
    assert!(workspace.tensors("run", 1) == workspace.tensors("cpu", 1));
}

#[test]
fn a_step_reads_from_the_device_once() {
    let builder = on_gpu(adamw_engine(&built(&llama(2, |_| ())), &Layout::default()));
    let batch = random_batches(1, 8).remove(0);
    let reads = launch(1, Some(1), |world| {
        let mut engine = builder.build(world)?;
        let micro_batches = engine.micro_batches(8, 2, |row| Ok::<_, Error>(batch[row].clone()))?;
        let before = device_reads();
        engine.forward_backward(1, &micro_batches)?;
        engine.gradient_norm()?;
        engine.update(0.1, 1.0).map(|()| device_reads() - before)
    });
    assert_eq!(reads.unwrap(), [1]);
}

#[test]
fn an_id_outside_its_table_is_an_error() {
    crate::embedding_ids::assert_ids_outside_a_table_are_errors(on_gpu);
}

#[test]
fn a_llama_block_adds_at_most_60_launches_and_memory_is_linear_in_the_length() {
    let workspace = Workspace::new();
    let measure = |layers: usize, seq_len: usize, key: &str| {
        let flags = format!(
            "--model llama-tiny --batch 1 --peak-tflops 1 --device {} --seq-len {seq_len}",
            gpu()
        );
        let report = crate::bench::report(
            &workspace,
            &format!("{flags} --set model.num_hidden_layers={layers}"),
        );
        assert_eq!(report["host_reads_per_step"], 1);
        report[key].as_f64().unwrap()
    };
    let launches =
        (measure(5, 32, "launches_per_step") - measure(1, 32, "launches_per_step")) / 4.0;
    assert!(
        (20.0..=60.0).contains(&launches),
        "a block adds {launches} launches"
    );
    // A single head's scores would add 0.75 MiB to the first difference, and 3 MiB to the second.
    let [short, middle, long] = [256, 512, 1024].map(|seq_len| measure(1, seq_len, "peak_memory"));
    assert!(
        middle > short && long - middle <= 2.05 * (middle - short),
        "peaks of {short}, {middle} and {long} bytes"
    );
}

#[test]
fn launches_do_not_grow_with_the_number_of_experts() {
    let workspace = Workspace::new();
    let launches = |experts: usize| {
        let model = format!(
            "--model moe-tiny --set model.num_hidden_layers=1 --set model.num_experts={experts}"
        );
        let flags = format!(
            "{model} --batch 1 --seq-len 32 --peak-tflops 1 --device {}",
            gpu()
        );
        let report = crate::bench::report(&workspace, &flags);
        // The router's choices are read once for the one layer.
        assert_eq!(report["host_reads_per_step"], 2);
        println!(
            "{experts} experts: {} launches",
            report["launches_per_step"]
        );
        report["launches_per_step"].as_f64().unwrap()
    };
    assert_eq!(launches(32), launches(8));
}

#[test]
fn training_on_the_fused_kernels_follows_the_cpu_and_each_can_be_switched_off() {
    let workspace = Workspace::new();
    let run = "train --model llama-tiny --data text.txt --steps 10 --batch 2 --seq-len 48";
    workspace.expect(0, &format!("{run} --out cpu"));
    let some_off = "--set run.disabled_fast_paths=[\"norm\",\"adamw\",\"loss\"]";
    for (name, flags, in_use) in [
        (
            "fused",
            "",
            " attention norm bias rope activation dropout embedding loss grad_norm adamw\n",
        ),
        (
            "mixed",
            some_off,
            " attention bias rope activation dropout embedding grad_norm\n",
        ),
    ] {
        let (_, log) =
            workspace.expect(0, &format!("{run} --out {name} --device {} {flags}", gpu()));
        assert!(log.contains(in_use) && !log.contains("warning"), "{log}");
        for (got, expected) in workspace.metrics(name).iter().zip(workspace.metrics("cpu")) {
            let off = (got["loss"].as_f64().unwrap() - expected["loss"].as_f64().unwrap()).abs();
            assert!(off <= 1e-4, "{name}: {got} is not {expected}");
        }
    }
}

/// A block that counts how often its code runs, and may do what no graph can hold.
struct Watched<B>(B, Arc<AtomicUsize>, fn(Tensor<3>, &Context) -> Tensor<3>);

impl<B: Block> Block for Watched<B> {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        self.1.fetch_add(1, Relaxed);
        self.0.forward(self.2(x, ctx), ctx)
    }
}

fn watched(extra: fn(Tensor<3>, &Context) -> Tensor<3>) -> (Arc<Model>, Arc<AtomicUsize>) {
    let calls = Arc::<AtomicUsize>::default();
    let config = llama(4, |config| config.attention_dropout = 0.2);
    (
        config
            .build_with(|_, block| Watched(block, calls.clone(), extra))
            .unwrap()
            .into(),
        calls,
    )
}

#[test]
fn graphs_give_the_same_steps_without_running_the_model_again() {
    let batches = uneven_batches(3);
    let layouts = [
        layout(1, 1, 1, |layout| layout.recompute = true),
        layout(2, 1, 2, |layout| layout.zero = 2),
        layout(1, 1, 2, |layout| {
            layout.schedule = ScheduleKind::Interleaved
        }),
    ];
    for layout in layouts {
        let (model, calls) = watched(|x, _| x);
        if gpu() == "cuda" && layout.ranks() > 1 {
            let refusal = on_gpu(sgd_engine(&model, &layout))
                .graphs()
                .check()
                .unwrap_err();
            assert!(refusal.to_string().contains("mpirun"), "{refusal}");
            continue;
        }
        let train = |builder: EngineBuilder| {
            let ranks = launch(layout.ranks(), Some(1), |world| {
                let mut engine = builder.build(world)?;
                let mut losses = Vec::new();
                let mut counts = Vec::new();
                for (step, batch) in (1..).zip(&batches) {
                    let micro_batches =
                        engine.micro_batches(8, 2, |row| Ok::<_, Error>(batch[row].clone()))?;
                    losses.push(engine.forward_backward(step, &micro_batches)?.loss);
                    engine.update(0.3 / step as f64, 1.0)?;
                    counts.push(calls.load(Relaxed));
                }
                Ok::<_, Error>(((losses, counts), Snapshot::of(&engine)))
            });
            let (mut numbers, snapshots): (Vec<_>, Vec<_>) = ranks.unwrap().into_iter().unzip();
            (numbers.swap_remove(0), Snapshot::merge(snapshots).unwrap())
        };
        let ((losses, counts), state) = train(on_gpu(sgd_engine(&model, &layout)).graphs());
        assert!(
            counts[0] > 0 && counts == [counts[0]; 3],
            "{layout}: {counts:?}"
        );
        let ((expected_losses, counts), expected) = train(on_gpu(sgd_engine(&model, &layout)));
        assert!(counts[2] > counts[1]);
        losses
            .iter()
            .zip(expected_losses)
            .for_each(|(&got, expected)| assert_close(got, expected, 1e-6, &layout));
        assert_match(&state.optimizer, &expected.optimizer, &layout);
        assert_match(&state.weights, &expected.weights, &layout);
    }
}

#[test]
fn what_graphs_cannot_capture_is_refused_by_name() {
    let engine = |extra| on_gpu(sgd_engine(&watched(extra).0, &Layout::default()));
    let steps = |builder| try_steps(&builder, 1, 2, &random_batches(2, 2), |world| world);
    let refusal = |extra| steps(engine(extra).graphs()).unwrap_err().to_string();
    assert!(refusal(|x, ctx| x * ctx.step() as f32).contains("ctx.step()"));
    let constant: fn(Tensor<3>, &Context) -> _ =
        |x, ctx| x * Tensor::from_floats([[[2.0]]], &ctx.device());
    if gpu() == "cuda" {
        // CUDA records the upload.
        steps(engine(constant).graphs())
            .unwrap()
            .assert_as(&steps(engine(constant)).unwrap(), "a constant");
    } else {
        assert!(refusal(constant).contains("from_data"));
    }
    let workspace = Workspace::new();
    for (flags, expected) in [
        ("--tp 2", "tensor parallelism"),
        ("--zero 3", "ZeRO 3"),
        ("--schedule zero-bubble", "zero-bubble"),
    ] {
        workspace.assert_refused(
            &format!("{RUN} --out run --device {} --graphs {flags}", gpu()),
            expected,
        );
    }
}
