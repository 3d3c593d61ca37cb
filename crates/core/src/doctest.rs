//! Runs the examples in the documentation of the layers.
//!
//! A layer needs a [`Context`], which only a running model has. So [`run`] makes an example the one
//! block of a small model, and runs that model on the CPU.

use std::sync::Arc;

use ashloom_kernels::Cpu;
use burn::Tensor;
use burn::tensor::Device;

use crate::engine::{
    Activations, Counts, GradientJob, GradientPlacement, GroupRank, InputCache, Pass, Record,
    Runtime, Share, StepInputs, Tape,
};
use crate::host;
use crate::kernels::{CpuKernels, Precision};
use crate::nn::Embedding;
use crate::{Axis, Batch, Block, Context, Head, Init, Logits, Model, Param, Result, Sample, Scope};

/// Builds a block with `declare`, and calls the forward function that `declare` returns.
///
/// The call is part of a training step on 2 sequences of 4 tokens.
pub fn run<F>(declare: impl FnOnce(&Scope) -> F) -> Result<()>
where
    F: Fn(&Context) -> Result<()> + Send + Sync + 'static,
{
    let vocab = Axis::new("vocab", 8);
    let embed = Axis::new("embed", 2);
    let table = |scope: &Scope| {
        let scope = scope.at("table").shared();
        Embedding::new(&scope, vocab, embed, Init::Constant(0.0))
    };
    let model = Model::builder(vocab.size(), 4, table)
        .block(|scope| Example(declare(scope)))
        .head(|scope| TiedHead(table(scope)))?;

    let batch = Batch::new(vec![Sample::next_token(&[1, 2, 3, 4, 5]); 2], 0)?;
    let inputs = StepInputs {
        batch: &batch,
        counts: Counts::default(),
        seed: 0,
        step: 1,
        epoch: 0.0,
    };
    let kernels = Arc::new(CpuKernels {
        cpu: Cpu::best(),
        precision: Precision::F32,
    });
    let input_cache = InputCache::default();
    let mut pass = Pass::new(
        model.vocab_size(),
        Arc::new(SingleRank),
        kernels,
        inputs,
        &input_cache,
    );
    pass.training = true;

    let tape = &mut Tape::default();
    let embedded = pass.forward(&model, 0, Activations::default(), Record::Nothing, tape)?;
    pass.forward(&model, 1, embedded.output, Record::Nothing, tape)?;
    Ok(())
}

struct Example<F>(F);

impl<F: Fn(&Context) -> Result<()> + Send + Sync + 'static> Block for Example<F> {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        (self.0)(ctx)?;
        Ok(x)
    }
}

struct TiedHead(Embedding);

impl Head for TiedHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.0.logits(x, ctx)
    }
}

/// One rank that holds every parameter at its initial value, and trains none.
struct SingleRank;

impl Runtime for SingleRank {
    fn device(&self) -> Device {
        Device::flex()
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

    fn value(&self, param: &Param) -> Result<Tensor<1>> {
        let values = (0..param.count()).map(param.initial_values(0));
        Ok(host::flat(values.collect()))
    }

    fn is_trainable(&self, _: &Param) -> bool {
        false
    }

    fn add_gradient(&self, _: &Param, _: GradientPlacement, _: GradientJob) -> Result<()> {
        Ok(())
    }
}
