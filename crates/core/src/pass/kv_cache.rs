//! The KV cache of generation.

use std::collections::HashMap;

use burn::Tensor;

use super::site::Site;

/// The keys and values of the tokens that generation has already read, and the states that those
/// tokens have left in recurrent layers.
#[derive(Debug, Default)]
pub struct KvCache {
    len: usize,
    /// The keys and the values of each attention call, `[batch, len, kv_heads * head_dim]`.
    entries: HashMap<Site, [Tensor<3>; 2]>,
    /// The state of each call of a convolution or of the delta rule, whose size is fixed.
    states: HashMap<Site, Tensor<3>>,
}

impl KvCache {
    /// The number of tokens read.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token was read.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Notes that all parts have read `tokens` more.
    pub fn advance(&mut self, tokens: usize) {
        self.len += tokens;
    }

    pub(crate) fn take_state(&mut self, site: Site) -> Option<Tensor<3>> {
        self.states.remove(&site)
    }

    pub(crate) fn set_state(&mut self, site: Site, state: Tensor<3>) {
        self.states.insert(site, state);
    }

    /// Appends new keys and values, and returns those of all tokens so far.
    pub(crate) fn extend(&mut self, site: Site, [mut k, mut v]: [Tensor<3>; 2]) -> [Tensor<3>; 2] {
        if let Some([past_k, past_v]) = self.entries.remove(&site) {
            k = Tensor::cat(vec![past_k, k], 1);
            v = Tensor::cat(vec![past_v, v], 1);
        }
        self.entries.insert(site, [k.clone(), v.clone()]);
        [k, v]
    }
}
