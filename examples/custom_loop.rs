//! A training loop of your own, on four ranks: a tiny Llama learns to count.
//!
//! `cargo run --release --example custom_loop`

use std::sync::Arc;

use ashloom::parallel::Error;
use ashloom::prelude::*;
use ashloom::train::optim::AdamW;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

// ANCHOR: loop
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let layout = Layout::new(2, 2, 1);
    let builder = Engine::builder(LlamaConfig::tiny().build()?, layout.clone())
        .training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.0)));

    launch(layout.ranks(), None, |world| {
        let mut engine = builder.build(world)?;
        for step in 1..=40 {
            let counting = |row| (0..=32).map(|at| (step as u32 * 37 + row as u32 * 32 + at) % 256).collect::<Vec<_>>();
            let micro_batches = engine.micro_batches(8, 2, |row| Ok::<_, Error>(Sample::next_token(&counting(row))))?;
            let losses = engine.forward_backward(step, &micro_batches)?;
            let clipping = (1.0 / engine.gradient_norm()?).min(1.0);
            engine.update(3e-3, clipping)?;
            if engine.rank() == 0 && step % 10 == 0 {
                println!("step {step}: loss {:.3}", losses.loss);
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(())
}
// ANCHOR_END: loop
