//! An ordered map over a stream, on all cores and in constant memory.
//!
//! The stream is taken in chunks of a fixed size in bytes, and three chunks are in flight at once.
//! While the thread pool transforms chunk `n`, one thread consumes the results of chunk `n - 1` and
//! then reads chunk `n + 1`.

use rayon::prelude::*;

use crate::Result;

/// Each thread's share of one chunk.
const BYTES_PER_THREAD: usize = 512 << 10;
/// Added to each item's size, so that a chunk of tiny items is bounded too.
const ITEM_OVERHEAD_BYTES: usize = 100;
/// Items differ widely in size, so threads take only a few at a time.
const MAX_ITEMS_PER_TASK: usize = 4;

/// Calls `consume(transform(item))` for each item that `next` gives, in the stream's order.
///
/// `bytes_of` tells about how much memory an item takes.
pub(super) fn map_in_order<T: Send, U: Send>(
    mut next: impl FnMut() -> Result<Option<T>> + Send,
    bytes_of: impl Fn(&T) -> usize + Sync,
    transform: impl Fn(T) -> Result<U> + Sync,
    mut consume: impl FnMut(U) -> Result<()> + Send,
) -> Result<()> {
    let mut items: Vec<T> = Vec::new();
    let mut results: Vec<Result<U>> = Vec::new();
    let mut has_ended = false;

    while !(has_ended && items.is_empty() && results.is_empty()) {
        let consume_and_read = || -> Result<Vec<T>> {
            for result in results {
                consume(result?)?;
            }

            let mut chunk = Vec::new();
            let mut chunk_bytes = 0;
            while !has_ended && chunk_bytes < BYTES_PER_THREAD * rayon::current_num_threads() {
                match next()? {
                    Some(item) => {
                        chunk_bytes += bytes_of(&item) + ITEM_OVERHEAD_BYTES;
                        chunk.push(item);
                    }
                    None => has_ended = true,
                }
            }
            Ok(chunk)
        };
        let transform_all = || {
            let tasks = items.into_par_iter().with_max_len(MAX_ITEMS_PER_TASK);
            tasks.map(&transform).collect()
        };

        let (next_items, next_results) = rayon::join(consume_and_read, transform_all);
        items = next_items?;
        results = next_results;
    }
    Ok(())
}
