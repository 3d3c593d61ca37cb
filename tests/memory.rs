//! Memory, counted at the allocator. A binary of its own, since the count is the whole process's.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ashloom::models::Qwen3MoeConfig;
use ashloom::parallel::EngineBuilder;
use ashloom::parallel::{Error, LoadRules, Save, Weights};
use ashloom::prelude::*;
use ashloom::store::Budget;
use ashloom::train::optim::AdamW;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        PEAK.fetch_max(
            LIVE.fetch_add(allocation.size(), Relaxed) + allocation.size(),
            Relaxed,
        );
        // SAFETY: the caller's contract is passed on.
        unsafe { System.alloc(allocation) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, allocation: Allocation) {
        LIVE.fetch_sub(allocation.size(), Relaxed);
        // SAFETY: the caller's contract is passed on.
        unsafe { System.dealloc(pointer, allocation) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Every test holds this from its first allocation to its last.
fn alone() -> MutexGuard<'static, ()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The most MiB that `work` has allocated at once.
fn peak_of(work: impl FnOnce()) -> f64 {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    work();
    (PEAK.load(Relaxed) - before) as f64 / f64::from(1 << 20)
}

/// The peak of all ranks together, from before they start, over two AdamW steps of a Llama over bytes.
fn training_peak(blocks: usize, layout: &Layout, batch: (usize, usize), seq_len: usize) -> f64 {
    let mut llama = LlamaConfig::tiny();
    llama.num_hidden_layers = blocks;
    llama.max_position_embeddings = 8192;
    peak_of(|| train(llama.build().unwrap(), layout, batch, seq_len))
}

fn train(model: Model, layout: &Layout, batch: (usize, usize), seq_len: usize) {
    train_by(
        Engine::builder(model, layout.clone()),
        layout,
        batch,
        seq_len,
    );
}

fn train_by(
    builder: EngineBuilder,
    layout: &Layout,
    (batch, micro_batch): (usize, usize),
    seq_len: usize,
) {
    let builder = builder.training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.1)));
    let sample = Sample::next_token(&(0..=seq_len as u32).map(|at| at % 256).collect::<Vec<_>>());
    launch(layout.ranks(), Some(1), |world| {
        let mut engine = builder.build(world)?;
        let micro_batches =
            engine.micro_batches(batch, micro_batch, |_| Ok::<_, Error>(sample.clone()))?;
        (1..=2).try_for_each(|step| {
            engine
                .forward_backward(step, &micro_batches)
                .and_then(|_| engine.update(1e-3, 1.0))
        })
    })
    .unwrap();
}

#[test]
fn four_zero_3_ranks_together_need_little_more_than_one_unsharded_rank() {
    let _alone = alone();
    let one = training_peak(32, &Layout::default(), (4, 4), 4);
    let four = [0, 1, 2, 3].map(|zero| {
        let mut layout = Layout::new(4, 1, 1);
        layout.zero = zero;
        training_peak(32, &layout, (4, 1), 4) / one
    });
    println!("one rank: {one:.1} MiB; four ranks at ZeRO 0 to 3: {four:.2?} times that");
    assert!(four[3] <= 1.25 && four.is_sorted_by(|a, b| a > b));
}

#[test]
fn recomputation_cuts_activation_memory_at_least_four_times() {
    let _alone = alone();
    let mut recomputing = Layout::default();
    recomputing.recompute = true;
    // Weights and both moments are there throughout. Gradients come as activations go, and are counted with them.
    let resident =
        12.0 * (32 * (4 * 128 * 128 + 3 * 128 * 384) + 2 * 256 * 128) as f64 / f64::from(1 << 20);
    let [kept, recomputed] = [Layout::default(), recomputing]
        .map(|layout| training_peak(32, &layout, (16, 16), 128) - resident);
    println!("activations: {kept:.1} MiB kept, {recomputed:.1} MiB recomputed");
    assert!(kept >= 4.0 * recomputed);
}

#[test]
fn an_exact_run_takes_4_more_bytes_for_each_parameter() {
    let _alone = alone();
    let mut llama = LlamaConfig::tiny();
    llama.num_hidden_layers = 32;
    let parameters = llama.build().unwrap().param_count() as f64;
    // With recomputation, an exact run must let go of what it records in the first forward pass.
    for recompute in [false, true] {
        let mut layout = Layout::default();
        layout.recompute = recompute;
        let builder = Engine::builder(llama.build().unwrap(), layout.clone());
        let [usual, exact] = [builder.clone(), builder.exact()]
            .map(|builder| peak_of(|| train_by(builder, &layout, (2, 1), 128)));
        let further_bytes = (exact - usual) * f64::from(1 << 20) / parameters;
        println!("{layout}: {further_bytes:.2} more bytes for each parameter");
        assert!(further_bytes < 4.1);
    }
}

#[test]
fn a_rank_at_ep_4_holds_a_quarter_of_the_experts_state() {
    let _alone = alone();
    // What 32 more experts add is their weights, gradients and moments.
    let added_per_rank = |layout: Layout| {
        let [fewer, more] = [32, 64].map(|experts| {
            let mut config = Qwen3MoeConfig::moe_tiny();
            config.variant.experts.num_experts = Some(experts);
            peak_of(|| train(config.build().unwrap(), &layout, (4, 1), 4))
        });
        (more - fewer) / layout.ranks() as f64
    };
    let mut spread = Layout::new(4, 1, 1);
    spread.ep = 4;
    let [one, four] = [Layout::default(), spread].map(added_per_rank);
    println!("32 experts a block: {one:.1} MiB on one rank, {four:.1} MiB on each of four");
    assert!(four <= 0.3 * one);
}

#[test]
fn a_rank_at_cp_4_holds_a_quarter_of_the_activations() {
    let _alone = alone();
    // The peak on a very short sequence is that of the weights, gradients and moments.
    let activations_per_rank = |layout: Layout| {
        let [short, long] = [4, 4096].map(|seq_len| training_peak(4, &layout, (1, 1), seq_len));
        (long - short) / layout.ranks() as f64
    };
    let mut split = Layout::default();
    split.cp = 4;
    let [one, four] = [Layout::default(), split].map(activations_per_rank);
    println!("4,096 tokens: {one:.1} MiB on one rank, {four:.1} MiB on each of four");
    assert!(four <= 0.3 * one);
}

#[test]
fn memory_grows_linearly_with_the_sequence() {
    let _alone = alone();
    let [short, long] =
        [512, 5120].map(|seq_len| training_peak(1, &Layout::default(), (1, 1), seq_len));
    println!("{short:.1} MiB at 512 tokens, {long:.1} MiB at 5,120");
    assert!(long <= 10.0 * short);
}

#[test]
fn one_f_one_b_keeps_its_memory_as_micro_batches_grow() {
    let _alone = alone();
    let mut gpipe = Layout::new(1, 1, 2);
    gpipe.schedule = ScheduleKind::Gpipe;
    let [few, many] = [4, 32].map(|count| training_peak(4, &Layout::new(1, 1, 2), (count, 1), 128));
    assert!(many <= 1.2 * few && training_peak(4, &gpipe, (32, 1), 128) >= 3.0 * many);
}

#[test]
fn one_tensor_of_256_mib_is_saved_loaded_and_converted_within_4_mib() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let mut llama = LlamaConfig::tiny();
    let budget = "4MiB".parse::<Budget>().unwrap();
    llama.vocab_size = 1 << 19;
    llama.num_hidden_layers = 1;
    llama.tie_word_embeddings = true;
    llama.intermediate_size = 4;
    let source = ModelSource::fresh(&llama).unwrap();
    let path = |name: &str| folder.path().join(name);
    let builder = Engine::builder(source.model().clone(), Layout::default());

    let save = Save::new(path("saved"))
        .budget(budget)
        .metadata([("model".to_owned(), source.config().clone())]);
    let mut engine = launch(1, None, |world| builder.build(world))
        .unwrap()
        .remove(0);
    let mut peaks = vec![(
        "save".to_owned(),
        peak_of(|| assert!(engine.save(save).unwrap().bytes > 256 << 20)),
    )];
    drop(engine);

    let mut rules = LoadRules::default();
    rules.budget = budget;
    let loader = builder.weights(Weights::Checkpoint(path("saved").into()), rules);
    let weights = (4 * source.model().param_count()) as f64 / f64::from(1 << 20);
    peaks.push((
        "load".to_owned(),
        peak_of(|| drop(launch(1, None, |world| loader.build(world)).unwrap())) - weights,
    ));
    for command in [
        "reshard saved --to cut --tp 2",
        "reshard cut --to cut-finer --tp 4 --dp 16",
        "verify cut-finer",
        "export cut-finer --to exported --dtype bf16",
        "import exported --to imported",
    ] {
        let is_folder =
            |word: &str| word == "saved" || word.starts_with("cut") || word.ends_with("ported");
        let words = format!("ashloom checkpoint {command} --memory-budget 4MiB");
        let arguments = words.split(' ').map(|word| {
            if is_folder(word) {
                path(word)
            } else {
                word.into()
            }
        });
        let run = || {
            assert_eq!(
                ashloom::cli::run(&ashloom::registry(), arguments),
                std::process::ExitCode::SUCCESS
            )
        };
        peaks.push((command.to_owned(), peak_of(run)));
    }
    println!("{peaks:.2?}");
    assert!(peaks.iter().all(|(_, peak)| *peak <= 4.0));
}

#[test]
fn background_saves_stay_within_the_budget_and_leave_nothing_behind() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let budget = "4MiB".parse::<Budget>().unwrap();
    let builder = Engine::builder(LlamaConfig::tiny().build().unwrap(), Layout::default());
    let builder = builder.training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.1)));
    let mut engine = launch(1, None, |world| builder.build(world))
        .unwrap()
        .remove(0);
    let batch = engine
        .micro_batches(1, 1, |_| Ok::<_, Error>(Sample::next_token(&[1, 2])))
        .unwrap();
    let step = |engine: &mut Engine| {
        engine
            .forward_backward(1, &batch)
            .and_then(|_| engine.update(1e-3, 1.0))
            .unwrap()
    };
    step(&mut engine);
    let without_saving = peak_of(|| step(&mut engine));
    let mut live = Vec::with_capacity(50);
    for _ in 0..50 {
        let path = folder.path().join("saved");
        // The state has 10 MiB, so a copy of it would show.
        let peak = peak_of(|| {
            engine.start_save(Save::new(&path).budget(budget)).unwrap();
            step(&mut engine);
            assert!(engine.finish_save().unwrap().unwrap().peak_memory <= budget.bytes());
        });
        assert!(
            peak <= without_saving + 4.0,
            "{peak} against {without_saving}"
        );
        std::fs::remove_dir_all(path).unwrap();
        live.push(LIVE.load(Relaxed));
    }
    assert!(live[49] <= live[1] + (16 << 10), "{live:?}");
}
