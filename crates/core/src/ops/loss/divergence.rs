//! The Kullback-Leibler divergence of a student's distribution from a teacher's, over a vocabulary that tensor
//! parallelism may cut.
//!
//! With `s` and `t` the two sets of logits, each divided by the temperature:
//!
//! ```text
//! KL = Σ softmax(t) · (t − s) − logsumexp(t) + logsumexp(s)
//! ```
//!
//! Each rank computes these three terms on its shard of the vocabulary, so three numbers per token travel.
//! Logits that an output layer has deferred exist only a block of tokens at a time.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{DType, Int};

use super::blocks::{BlockedProjection, Gradients, slice_terms};
use super::{log_sum_exp, target_columns};
use crate::kernels::{Kernels, LogitsBlocks, LogitsSize, Matrix, TokenLogits};
use crate::logits_form::{LazyLogits, Projection};
use crate::ops::exchange;
use crate::{Context, Result, host};

// The rows of the tensor of terms.
const STUDENT_SUM: usize = 0;
const TEACHER_SUM: usize = 1;
const MEAN_GAP: usize = 2;

/// Each token's divergence, `[batch, seq]`. No gradient flows to the teacher.
pub(crate) fn divergence(
    ctx: &Context,
    student: LazyLogits,
    teacher: LazyLogits,
    temperature: f32,
) -> Result<Tensor<2>> {
    let vocab = student.axis();
    let token_shape = student.token_shape();
    let share = ctx.runtime().share(vocab);
    let is_alike = teacher.axis().values() == vocab.values()
        && ctx.runtime().share(teacher.axis()).values(teacher.axis()) == share.values(vocab)
        && teacher.token_shape() == token_shape;
    if !is_alike || token_shape != ctx.token_shape() || ctx.sequence_split {
        return Err(ctx.model_error(format!(
            "a divergence needs logits for every token along one axis, not along {vocab} and {}",
            teacher.axis()
        )));
    }

    let local_terms = match (student, teacher) {
        (LazyLogits::Deferred(student), LazyLogits::Deferred(teacher)) => blocked_terms(
            ctx,
            *student,
            *teacher,
            share.values(vocab).len(),
            temperature,
        )?,
        (student, teacher) => {
            let student = student.compute(ctx)?.tensor / temperature;
            let teacher = teacher.compute(ctx)?.tensor.inner() / temperature;
            whole_terms(student, teacher)
        }
    };

    // Ranks that hold copies of a shard all count it. That cancels: in the difference of the two sums, and in
    // the weights.
    let by_rank = exchange::gather_sequence(ctx, local_terms)?; // [3, ranks, tokens]
    let term = |row: usize| by_rank.clone().narrow(0, row, 1);
    let student_sum = log_sum_exp(term(STUDENT_SUM), 1);
    let teacher_sum = log_sum_exp(term(TEACHER_SUM).inner(), 1);
    let rank_weights = (term(TEACHER_SUM).inner() - teacher_sum.clone()).exp();
    let mean_gap = (term(MEAN_GAP) * rank_weights).sum_dim(1);
    Ok((mean_gap + student_sum - teacher_sum).reshape(token_shape))
}

/// The terms `[3, 1, tokens]` of logits that exist already.
fn whole_terms(student: Tensor<3>, teacher: Tensor<3>) -> Tensor<3> {
    let teacher_sum = log_sum_exp(teacher.clone(), 2);
    let probabilities = (teacher.clone() - teacher_sum.clone()).exp();
    let student_sum = log_sum_exp(student.clone(), 2);
    let mean_gap = ((student.neg() + teacher) * probabilities).sum_dim(2);

    let rows = [student_sum, teacher_sum, mean_gap].map(|term| term.reshape([1, 1, -1]));
    Tensor::cat(rows.into(), 0)
}

/// The terms `[3, 1, tokens]`, with the logits computed in blocks in both passes.
fn blocked_terms(
    ctx: &Context,
    student: Projection,
    teacher: Projection,
    vocab: usize,
    temperature: f32,
) -> Result<Tensor<3>> {
    let [batch, seq, width] = student.input.dims();
    let size = LogitsSize {
        tokens: batch * seq,
        vocab,
        width,
    };
    let mut blocks = ctx
        .kernels()
        .logits_blocks(size, false)
        .unwrap_or(LogitsBlocks {
            tokens: size.block_on_cpu(),
            columns: vocab,
        });
    // Four tensors of a block's size exist at once, where cross-entropy has one.
    blocks.tokens = blocks
        .tokens
        .div_ceil(4)
        .max(blocks.tokens.min(LEAST_BLOCK_TOKENS));

    let (op, student, student_table) = BlockedProjection::begin(ctx, student, blocks)?;
    let (_, teacher, teacher_table) = BlockedProjection::begin(ctx, teacher, blocks)?;
    let pair = BlockedPair {
        kernels: ctx.kernels().clone(),
        student,
        teacher,
        teacher_table,
        no_targets: target_columns(ctx, 0..0, 0),
        temperature,
    };

    let terms = pair.forward(&student_table)?;
    let output = terms.clone().unsqueeze_dim(1);
    Ok(op.finish(output, move |grad_terms| {
        let grads = pair.backward(&terms, &grad_terms.flatten(0, 1))?;
        pair.student.deliver(grads)
    }))
}

/// A product of fewer tokens than this spends its time reading the table.
const LEAST_BLOCK_TOKENS: usize = if cfg!(test) { 1 } else { 128 };

struct BlockedPair {
    kernels: Arc<dyn Kernels>,
    student: BlockedProjection,
    teacher: BlockedProjection,
    teacher_table: Matrix,
    /// -1 for each token. With no target, the kernels of cross-entropy give a log-sum-exp and a softmax.
    no_targets: Tensor<1, Int>,
    temperature: f32,
}

impl BlockedPair {
    /// `[3, tokens]`.
    fn forward(&self, student_table: &Matrix) -> Result<Tensor<2>> {
        let mut all_terms = Vec::new();
        for tokens in self.student.token_blocks() {
            let student = self.cooled(
                self.student.logits(student_table, &tokens, DType::F32)?,
                &tokens,
            );
            let teacher = self.teacher_logits(&tokens)?;
            let student_sum = self.kernels.loss_terms(student.clone())?.narrow(0, 0, 1);
            let teacher_sum = self.kernels.loss_terms(teacher.clone())?.narrow(0, 0, 1);

            let negative_gaps = student.logits - teacher.logits.clone();
            let probabilities =
                self.softmax_times(teacher, teacher_sum.clone(), teacher_sum.ones_like())?;
            let mean_gap = (probabilities * negative_gaps)
                .sum_dim(1)
                .neg()
                .reshape([1, -1]);
            all_terms.push(Tensor::cat(vec![student_sum, teacher_sum, mean_gap], 0));
        }
        Ok(host::join(all_terms, 1))
    }

    /// The student's logits get `softmax(s)` times the gradient of their sum, less `softmax(t)` times that of
    /// the mean gap.
    fn backward(&self, terms: &Tensor<2>, grad_terms: &Tensor<2>) -> Result<Gradients> {
        let table = self.student.padded_table(self.student.handle.values()?);
        let mut grads = Gradients::default();
        for tokens in self.student.token_blocks() {
            let term = |row: usize| slice_terms(terms, &tokens).narrow(0, row, 1);
            let grad =
                |row: usize| slice_terms(grad_terms, &tokens).narrow(0, row, 1) / self.temperature;

            let logits = self.student.logits(&table, &tokens, DType::F32)?;
            let slope = self.student.cap_slope(&logits);
            let student = self.softmax_times(
                self.cooled(logits, &tokens),
                term(STUDENT_SUM),
                grad(STUDENT_SUM),
            )?;
            let teacher = self.softmax_times(
                self.teacher_logits(&tokens)?,
                term(TEACHER_SUM),
                grad(MEAN_GAP),
            )?;
            self.student
                .accumulate(&table, &tokens, student - teacher, slope, &mut grads)?;
        }
        Ok(grads)
    }

    fn teacher_logits(&self, tokens: &Range<usize>) -> Result<TokenLogits> {
        let logits = self
            .teacher
            .logits(&self.teacher_table, tokens, DType::F32)?;
        Ok(self.cooled(logits, tokens))
    }

    /// One block's `logits`, divided by the temperature.
    fn cooled(&self, mut logits: Tensor<2>, tokens: &Range<usize>) -> TokenLogits {
        if self.temperature != 1.0 {
            logits = logits / self.temperature;
        }
        TokenLogits {
            logits,
            vocab: self.student.vocab,
            targets: self
                .no_targets
                .clone()
                .narrow(0, tokens.start, tokens.len()),
        }
    }

    /// Each token's softmax times its factor. `log_sum_exp` and `factors` are `[1, tokens]`.
    fn softmax_times(
        &self,
        logits: TokenLogits,
        log_sum_exp: Tensor<2>,
        factors: Tensor<2>,
    ) -> Result<Tensor<2>> {
        let with_zeros = |row: Tensor<2>| host::place(row, 0, 0..1, 2);
        self.kernels
            .loss_terms_backward(logits, with_zeros(log_sum_exp), with_zeros(factors))
    }
}
