//! The log-probabilities of some tokens at some positions. The output layer runs at those positions alone.

use burn::Tensor;
use burn::tensor::TensorData;

use super::forward::{Activations, run_checks};
use crate::kernels::TokenLogits;
use crate::pass::Pass;
use crate::{Model, Result, host};

/// The most positions whose logits exist at one time.
const BLOCK_POSITIONS: usize = 256;

/// A token whose log-probability is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    /// The position that predicts the token, as an index into `[batch, seq]` flattened.
    pub position: usize,
    /// The token's id.
    pub token: u32,
}

impl Pass<'_> {
    /// Runs the head, and returns the log-probability of each of the `guesses`.
    pub fn log_probs(
        &self,
        model: &Model,
        input: Activations,
        guesses: &[Guess],
    ) -> Result<Vec<f32>> {
        let (ctx, logits) = self.run_head(model, input)?;
        if logits.axis().values() != model.vocab_size() {
            return Err(ctx.model_error(format!(
                "scoring text needs a logit for every id, not logits along {}",
                logits.axis()
            )));
        }

        let mut blocks = Vec::new();
        for block in guesses.chunks(BLOCK_POSITIONS) {
            let positions: Vec<usize> = block.iter().map(|guess| guess.position).collect();
            let tokens: Vec<i32> = block
                .iter()
                .map(|guess| guess.token.cast_signed())
                .collect();

            let shard = logits.clone().of_tokens(&positions).compute(&ctx)?;
            let terms = self.kernels.loss_terms(TokenLogits {
                logits: shard.into_whole(&ctx)?.flatten(0, 1), // [positions, vocab]
                vocab: model.vocab_size(),
                targets: Tensor::from_data(TensorData::new(tokens, [block.len()]), &ctx.device()),
            })?;
            let log_sum_exp = terms.clone().narrow(0, 0, 1);
            let token_logit = terms.narrow(0, 1, 1);
            blocks.push(host::flatten(token_logit - log_sum_exp));
        }
        run_checks(&ctx)?;
        host::read_all(blocks)
    }
}
