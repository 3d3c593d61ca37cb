//! Tests a part's claim to be tokenwise, on which generation's cache relies.

use std::cell::RefCell;
use std::ops::Range;

use super::made_up;
use crate::engine::forward::Activations;
use crate::part::Part;
use crate::pass::{InputCache, KvCache, Pass};
use crate::{Error, Model, Result};

const MOST_TOKENS: usize = 4;

/// Fails if `part` gives other results for a text in two pieces than for the whole text.
pub(super) fn probe(real: &Pass, model: &Model, part: &Part, input: &Activations) -> Result<()> {
    let seq_len = MOST_TOKENS.min(model.max_positions());
    if seq_len < 2 {
        return Ok(());
    }
    let whole_input = made_up::input(input, seq_len);
    let read = |positions: Range<usize>, kv_cache: &RefCell<KvCache>| {
        let batch = made_up::batch(real, positions.clone())?;
        let input_cache = InputCache::default();
        let mut pass = made_up::pass(real, &batch, &input_cache);
        pass.cache = Some(kv_cache);

        let input = whole_input.map(|x| x.narrow(1, positions.start, positions.len()));
        let outputs = made_up::outputs(&pass, model, part, input);
        kv_cache.borrow_mut().advance(positions.len());
        outputs
    };

    let expected = read(0..seq_len, &RefCell::default())?;
    let kv_cache = RefCell::default();
    for piece in [0..seq_len - 1, seq_len - 1..seq_len] {
        let actual = read(piece.clone(), &kv_cache)?;
        if made_up::differ(real, &expected, piece, &actual) {
            return Err(Error::Model(format!(
                "in {part}, operations mix the axis `seq`, so generation with a cache would be wrong; \
                 `is_tokenwise` must return false"
            )));
        }
    }
    Ok(())
}
