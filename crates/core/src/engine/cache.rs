use std::collections::HashMap;

use burn::Tensor;

use crate::context::Site;

/// The keys and values of the tokens that generation has already read.
#[derive(Debug, Default)]
pub struct KvCache {
    len: usize,
    entries: HashMap<Site, [Tensor<3>; 2]>,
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

    /// Appends new keys and values, and returns them all.
    pub(crate) fn extend(&mut self, site: Site, [k, v]: [Tensor<3>; 2]) -> [Tensor<3>; 2] {
        let all = match self.entries.remove(&site) {
            Some([old_k, old_v]) => [
                Tensor::cat(vec![old_k, k], 1),
                Tensor::cat(vec![old_v, v], 1),
            ],
            None => [k, v],
        };
        self.entries.insert(site, all.clone());
        all
    }
}
