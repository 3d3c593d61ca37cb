//! Memory, counted at the allocator. A binary of its own, since the count is the whole process's.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ashloom::parallel::Error;
use ashloom::prelude::*;
use ashloom::train::optim::AdamW;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(allocation.size(), Relaxed) + allocation.size(), Relaxed);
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

/// The most MiB that `work` has allocated at once.
fn peak_of(work: impl FnOnce()) -> f64 {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    work();
    (PEAK.load(Relaxed) - before) as f64 / f64::from(1 << 20)
}

/// The peak of all ranks together, from before they start, over two AdamW steps of a Llama over bytes.
fn training_peak(blocks: usize, layout: &Layout, (batch, micro_batch): (usize, usize), seq_len: usize) -> f64 {
    peak_of(|| {
        let mut llama = LlamaConfig::tiny();
        (llama.num_hidden_layers, llama.max_position_embeddings) = (blocks, 8192);
        let builder = Engine::builder(llama.build().unwrap(), layout.clone())
            .training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.1)));
        let sample = Sample::next_token(&(0..=seq_len as u32).map(|at| at % 256).collect::<Vec<_>>());
        launch(layout.ranks(), Some(1), |world| {
            let mut engine = builder.build(world)?;
            let micro_batches = engine.micro_batches(batch, micro_batch, |_| Ok::<_, Error>(sample.clone()))?;
            (1..=2).try_for_each(|step| {
                engine.forward_backward(step, &micro_batches).and_then(|_| engine.update(1e-3, 1.0))
            })
        })
        .unwrap();
    })
}

#[test]
fn four_zero_3_ranks_together_need_little_more_than_one_unsharded_rank() {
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
    let mut recomputing = Layout::default();
    recomputing.recompute = true;
    // Weights and both moments are there throughout. Gradients come as activations go, and are counted with them.
    let resident = 12.0 * (32 * (4 * 128 * 128 + 3 * 128 * 384) + 2 * 256 * 128) as f64 / f64::from(1 << 20);
    let [kept, recomputed] =
        [Layout::default(), recomputing].map(|layout| training_peak(32, &layout, (16, 16), 128) - resident);
    println!("activations: {kept:.1} MiB kept, {recomputed:.1} MiB recomputed");
    assert!(kept >= 4.0 * recomputed);
}

#[test]
fn memory_grows_linearly_with_the_sequence() {
    let [short, long] = [512, 5120].map(|seq_len| training_peak(1, &Layout::default(), (1, 1), seq_len));
    println!("{short:.1} MiB at 512 tokens, {long:.1} MiB at 5,120");
    assert!(long <= 10.0 * short);
}

#[test]
fn one_f_one_b_keeps_its_memory_as_micro_batches_grow() {
    let mut gpipe = Layout::new(1, 1, 2);
    gpipe.schedule = ScheduleKind::Gpipe;
    let [few, many] = [4, 32].map(|count| training_peak(4, &Layout::new(1, 1, 2), (count, 1), 128));
    assert!(many <= 1.2 * few && training_peak(4, &gpipe, (32, 1), 128) >= 3.0 * many);
}
