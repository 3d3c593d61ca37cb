//! What logits consist of. What can be done with them is in `logits.rs`.

use burn::Tensor;

use crate::{Param, Split};

/// Scores over the vocabulary for each token, `[batch, seq, vocab]`. Under tensor parallelism each
/// rank holds a shard of the vocabulary.
///
/// The logits of [`Embedding::logits`](crate::nn::Embedding::logits) are not computed until they
/// are used, so that cross-entropy can take them in blocks of tokens and save none.
#[derive(Clone, Debug)]
pub struct Logits(pub(crate) LazyLogits);

#[derive(Clone, Debug)]
pub(crate) enum LazyLogits {
    Computed(Box<Split>),
    Deferred(Box<Projection>),
}

/// The product `input · tableᵀ`, perhaps under a soft cap.
#[derive(Clone, Debug)]
pub(crate) struct Projection {
    /// `[batch, seq, embed]`.
    pub input: Tensor<3>,
    /// `[vocab, embed]`.
    pub table: Param,
    /// This rank's shard of the table, if that belongs to a frozen model. The context then does not know it.
    pub frozen_values: Option<Tensor<1>>,
    pub soft_cap: Option<f32>,
}
