//! The KV cache of generation.

use std::collections::HashMap;

use burn::Tensor;

use super::site::Site;
use crate::host;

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

    /// The cache of a batch whose texts start as these `rows` of this cache's `batch` do. A row may be named many times.
    pub fn select(&self, batch: usize, rows: &[usize]) -> Self {
        // The first dimension of a state may be `batch * heads`.
        let select = |x: &Tensor<3>| {
            let [outer, middle, inner] = x.dims();
            let by_row = x.clone().reshape([batch, outer / batch * middle, inner]);
            host::select(by_row, 0, rows).reshape([outer / batch * rows.len(), middle, inner])
        };
        let entries = self
            .entries
            .iter()
            .map(|(&site, pair)| (site, pair.each_ref().map(select)));
        let states = self
            .states
            .iter()
            .map(|(&site, state)| (site, select(state)));
        Self {
            len: self.len,
            entries: entries.collect(),
            states: states.collect(),
        }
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
