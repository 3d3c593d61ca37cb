//! Adds a learned gate to each block of a pretrained Llama.
//!
//! `cargo run --release --example gated_llama -- train --model LLAMA_FOLDER --data README.md --out runs/gated \
//!     --set 'load.initialize=*.gate'`

use ashloom::Result;
use ashloom::models::LlamaBlock;
use ashloom::prelude::*;
use serde::{Deserialize, Serialize};

/// Llama's own configuration. Under Llama's type name, it is what this program makes of a Llama folder.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct GatedLlama(LlamaConfig);

impl Architecture for GatedLlama {
    const MODEL_TYPE: &'static str = "llama";

    fn build(&self) -> Result<Model> {
        let embed = Axis::new("embed", self.0.hidden_size);
        self.0.build_with(|scope, block| Gated {
            block,
            gate: scope.param("gate", &[embed], Init::Constant(1.0)),
        })
    }
}

/// Scales what a block adds to the hidden state.
struct Gated {
    block: LlamaBlock,
    gate: Param,
}

impl Block for Gated {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let added = self.block.forward(x.clone(), ctx)? - x.clone();
        Ok(added * self.gate.value(ctx)? + x)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

#[cfg_attr(not(test), global_allocator)]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    ashloom::cli::main(&Registry::new().with::<GatedLlama>())
}
