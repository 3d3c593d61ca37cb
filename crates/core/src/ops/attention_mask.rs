//! Which keys each query sees.
//!
//! No mask tensor exists. Each query sees one contiguous run of keys around its own token, so the
//! two ends of that run describe causality, prefixes, windows and documents at once.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use crate::{Context, Sample};

/// Which later tokens of its document a token sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mask {
    /// None.
    #[default]
    Causal,
    /// All.
    Bidirectional,
    /// Those up to the first position that has a target.
    Prefix,
}

impl Mask {
    /// The position up to which all tokens of `document` see each other.
    fn shared_until(self, sample: &Sample, document: Range<usize>) -> usize {
        match self {
            Self::Causal => document.start,
            Self::Bidirectional => document.end - 1,
            Self::Prefix => {
                let first_target = document
                    .clone()
                    .find(|&position| sample.targets[position].is_some());
                first_target.unwrap_or(document.end - 1)
            }
        }
    }
}

/// The first key that each query sees, and then the last, `[2, batch, queries]` flattened.
pub(super) fn visible_keys(
    ctx: &Context,
    mask: Mask,
    window: Option<usize>,
    keys: usize,
) -> Tensor<1, Int> {
    ctx.int_input(
        format!("keys of {mask:?} within {window:?}"),
        move |inputs| {
            let queries = inputs.batch.seq_len();
            let cached_keys = keys - queries;
            let reach = window.unwrap_or(keys).min(keys) - 1;

            let mut first_keys = Vec::new();
            let mut last_keys = Vec::new();
            let document_starts = inputs.batch.document_starts();
            for (sample, starts) in inputs
                .batch
                .samples()
                .iter()
                .zip(document_starts.chunks(queries))
            {
                for of_document in starts.chunk_by(|a, b| a == b) {
                    let start = of_document[0] as usize;
                    let document = start..start + of_document.len();
                    let shared_until = cached_keys + mask.shared_until(sample, document.clone());
                    for query in document {
                        // A text with cached keys is one document, which starts at the first of them.
                        let own_key = cached_keys + query;
                        first_keys.push(own_key.saturating_sub(reach).max(start) as i32);
                        last_keys.push(shared_until.clamp(own_key, own_key + reach) as i32);
                    }
                }
            }
            first_keys.extend(last_keys);
            first_keys
        },
    )
}
