//! A pair of answers as one sample, so that no micro-batch or rank ever parts them.
//!
//! ```text
//! inputs      prompt chosen  prompt rejected  padding
//! documents   0      0       1      1         2 3 4 …
//! ```

use ashloom_core::{Batch, Sample, host};
use ashloom_parallel::Engine;

use super::data_source::DataSource;
use crate::Result;

/// The field of a pair that is 1 from the second prompt on.
pub(crate) const IS_REJECTED: &str = "ashloom.is_rejected";

/// The sample of a `prompt` with a `chosen` and a `rejected` answer, for [`Answers`](crate::objective::Answers).
///
/// The prompt with either answer is cut to `seq_len` tokens, and the sample has twice that many positions. Only
/// the answers' tokens are targets. `None` if either answer is left with no target.
///
/// # Example
/// ```
/// # use ashloom_train::data::preference_pair;
/// let pair = preference_pair(&[1, 2], &[3], &[4], 4).unwrap();
/// assert_eq!(pair.inputs, [1, 2, 1, 2, 0, 0, 0, 0]);
/// assert_eq!(pair.targets[..4], [None, Some(3), None, Some(4)]);
/// ```
pub fn preference_pair(
    prompt: &[u32],
    chosen: &[u32],
    rejected: &[u32],
    seq_len: usize,
) -> Option<Sample> {
    let mut inputs = Vec::new();
    let mut targets = Vec::new();
    let mut documents = Vec::new();
    for (document, answer) in [(0, chosen), (1, rejected)] {
        let tokens: Vec<u32> = prompt.iter().chain(answer).copied().take(seq_len).collect();
        // Nothing predicts the first token.
        if tokens.len() <= prompt.len().max(1) {
            return None;
        }
        for next in 1..tokens.len() {
            inputs.push(tokens[next - 1]);
            targets.push((next >= prompt.len()).then_some(tokens[next]));
            documents.push(document);
        }
    }

    // Each position of padding is a document of its own, so that no position grows past the model's.
    let len = 2 * seq_len;
    documents.extend((2..).take(len - inputs.len()));
    inputs.resize(len, 0);
    targets.resize(len, None);

    let mut sample = Sample::new(inputs, targets);
    let is_rejected = documents.iter().map(|&document| f32::from(document > 0));
    sample
        .fields
        .insert(IS_REJECTED.into(), is_rejected.collect());
    sample.documents = Some(documents);
    Some(sample)
}

/// Whether the samples of `data` are pairs. A sample that cannot be read is reported when it is trained on.
pub(super) fn holds_pairs(data: &dyn DataSource) -> bool {
    data.sample(0)
        .is_ok_and(|sample| sample.fields.contains_key(IS_REJECTED))
}

/// Cuts off the padding that all pairs of a micro-batch have, which changes no loss. Other batches stay as they are.
///
/// A model of a program's own keeps its padding, since it may have a loss that counts every token.
pub(crate) fn trim_pairs(micro_batches: Vec<Batch>, engine: &Engine) -> Result<Vec<Batch>> {
    let is_pair = |batch: &Batch| batch.samples()[0].fields.contains_key(IS_REJECTED);
    if engine.model().has_own_code() || !micro_batches.iter().all(is_pair) {
        return Ok(micro_batches);
    }

    // A GPU prepares its kernels anew for each length that it meets.
    let granularity = if host::is_cpu(&engine.device()) {
        4
    } else {
        64
    };
    let unit = granularity * engine.layout().tp * engine.layout().cp;
    let mut trimmed = Vec::new();
    for batch in micro_batches {
        let longest = batch
            .samples()
            .iter()
            .map(Sample::len_without_padding)
            .fold(1, usize::max);
        let len = longest.next_multiple_of(unit).min(batch.seq_len());
        let samples = batch
            .samples()
            .iter()
            .map(|sample| truncated(sample.clone(), len));
        trimmed.push(Batch::new(samples.collect(), batch.rows().start)?);
    }
    Ok(trimmed)
}

/// The tokens in a global batch of pairs, of which this rank has read `samples`. How much padding is run depends on
/// the micro-batches, so none is counted. Collective.
pub(crate) fn tokens_without_padding(samples: &[Sample], engine: &Engine) -> Result<u64> {
    let own: usize = samples.iter().map(Sample::len_without_padding).sum();
    let of_all_ranks: usize = engine.exchange("counting tokens", own)?.iter().sum();
    let readers_of_a_sample = engine.layout().ranks() / engine.layout().dp;
    Ok((of_all_ranks / readers_of_a_sample) as u64)
}

fn truncated(mut sample: Sample, len: usize) -> Sample {
    for values in sample.fields.values_mut() {
        values.truncate(values.len() / sample.inputs.len() * len);
    }
    sample.inputs.truncate(len);
    sample.targets.truncate(len);
    if let Some(documents) = &mut sample.documents {
        documents.truncate(len);
    }
    sample
}

#[test]
fn only_the_answers_are_targets() {
    let sample = preference_pair(&[1, 2, 3], &[4, 5], &[6], 5).unwrap();
    assert_eq!(sample.inputs, [1, 2, 3, 4, 1, 2, 3, 0, 0, 0]);
    let targets: Vec<_> = sample
        .targets
        .iter()
        .map(|target| target.unwrap_or(0))
        .collect();
    assert_eq!(targets, [0, 0, 4, 5, 0, 0, 6, 0, 0, 0]);
    assert_eq!(sample.documents.unwrap(), [0, 0, 0, 0, 1, 1, 1, 2, 3, 4]);

    assert!(preference_pair(&[1, 2, 3], &[4, 5], &[6], 3).is_none());
    assert!(preference_pair(&[], &[4, 5], &[6], 5).is_none());
}
