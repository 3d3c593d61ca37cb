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
    /// The keys and the values of each attention call.
    entries: HashMap<Site, [Growing; 2]>,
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
        let select_tokens = |x: &Growing| Growing::new(host::select(x.tokens(), 0, rows));
        let entries = self
            .entries
            .iter()
            .map(|(&site, pair)| (site, pair.each_ref().map(select_tokens)));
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
    pub(crate) fn extend(&mut self, site: Site, [k, v]: [Tensor<3>; 2]) -> [Tensor<3>; 2] {
        let entry = match self.entries.remove(&site) {
            Some([past_k, past_v]) => [past_k.append(k), past_v.append(v)],
            None => [k, v].map(Growing::new),
        };
        let all = entry.each_ref().map(Growing::tokens);
        self.entries.insert(site, entry);
        all
    }
}

/// Sequences with room for further tokens, so that most steps append in place.
#[derive(Debug)]
struct Growing {
    /// `[batch, capacity, kv_heads * head_dim]`.
    buffer: Tensor<3>,
    len: usize,
}

impl Growing {
    /// The room that is left for later tokens when the buffer is copied.
    const SPARE_TOKENS: usize = 32;

    fn new(tokens: Tensor<3>) -> Self {
        Self {
            len: tokens.dims()[1],
            buffer: tokens,
        }
    }

    fn tokens(&self) -> Tensor<3> {
        self.buffer.clone().narrow(1, 0, self.len)
    }

    fn append(self, tokens: Tensor<3>) -> Self {
        let [batch, count, width] = tokens.dims();
        let len = self.len + count;
        if len <= self.buffer.dims()[1] {
            let place = [0..batch, self.len..len, 0..width];
            let buffer = self.buffer.slice_assign(place, tokens);
            return Self { buffer, len };
        }

        let mut pieces = vec![self.tokens(), tokens.clone()];
        // Only the CPU's attention reads the tokens where they lie, and only single steps come in numbers.
        if count == 1 && host::is_cpu(&tokens.device()) {
            let shape = [batch, Self::SPARE_TOKENS, width];
            pieces.push(Tensor::zeros(shape, (&tokens.device(), tokens.dtype())));
        }
        Self {
            buffer: Tensor::cat(pieces, 1),
            len,
        }
    }
}
