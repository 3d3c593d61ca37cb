//! Choosing the next token from the logits.

use crate::error::{Error, Result};

/// How tokens are chosen.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Chooses among this many likeliest tokens only.
    pub top_k: Option<usize>,
    /// Chooses among the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f64,
    /// Fixes the draws.
    pub seed: u64,
    /// Whether the prompt is a user's message, to be put through the model's chat template.
    pub chat: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: 200,
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
            chat: false,
        }
    }
}

/// A token that may be chosen.
#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f64,
}

impl Sampling {
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |problem: &str| Err(Error::Input(problem.into()));
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return refuse("the temperature must be a number of at least 0");
        }
        if self.top_k == Some(0) {
            return refuse("top-k must be at least 1");
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return refuse("top-p must be above 0 and at most 1");
        }
        Ok(())
    }

    /// `draw` is uniform in `[0, 1)`.
    pub(super) fn choose(&self, logits: &[f32], draw: f64) -> u32 {
        let top_k = if self.temperature == 0.0 {
            1
        } else {
            self.top_k.unwrap_or(usize::MAX)
        };
        let candidates = likeliest(logits, top_k);
        let best = candidates[0];
        if candidates.len() == 1 {
            return best.token;
        }

        // The running sum of the softmax, not normalized.
        let mut total = 0.0;
        let mut cumulative = Vec::with_capacity(candidates.len());
        for candidate in &candidates {
            total += ((candidate.logit - best.logit) / self.temperature).exp();
            cumulative.push(total);
        }

        // The nucleus ends with the candidate that brings the sum to `top_p`.
        let last = cumulative.partition_point(|&sum| sum < self.top_p * total);
        let chosen = cumulative[..last].partition_point(|&sum| sum <= draw * cumulative[last]);
        candidates[chosen].token
    }
}

/// At most `count` tokens, the likeliest first. Of equally likely ones the lower id comes first.
fn likeliest(logits: &[f32], count: usize) -> Vec<Candidate> {
    let candidate = |(token, &logit): (u32, &f32)| Candidate {
        token,
        logit: logit.into(),
    };
    let candidates = (0..).zip(logits).map(candidate);
    if count == 1 {
        let likelier =
            |best: Candidate, next: Candidate| if next.logit > best.logit { next } else { best };
        return Vec::from_iter(candidates.reduce(likelier));
    }

    let order =
        |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));
    let mut candidates: Vec<_> = candidates.collect();
    let count = count.min(candidates.len());
    candidates.select_nth_unstable_by(count - 1, order);
    candidates.truncate(count);
    candidates.sort_unstable_by(order);
    candidates
}

#[test]
fn draws_follow_the_tempered_and_truncated_distribution() {
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let counts = |temperature, top_k, top_p| {
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            ..Sampling::default()
        };
        let mut counts = [0; 4];
        for draw in 0..1000 {
            let token = sampling.choose(&logits, (f64::from(draw) + 0.5) / 1000.0);
            counts[token as usize] += 1;
        }
        counts
    };
    assert_eq!(counts(1.0, None, 1.0), [100, 400, 200, 300]);
    assert_eq!(counts(0.0, None, 1.0), [0, 1000, 0, 0]);
    assert_eq!(counts(0.5, None, 1.0), [33, 533, 134, 300]);
    assert_eq!(counts(1.0, Some(2), 1.0), [0, 571, 0, 429]);
    assert_eq!(counts(1.0, None, 0.8), [0, 444, 222, 334]);
}
