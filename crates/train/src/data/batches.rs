//! Work on a stream, on all cores and in constant memory.

use rayon::prelude::*;

use crate::Result;

/// Each thread's share of one batch, in bytes.
const BYTES_PER_THREAD: usize = 512 << 10;

/// Gives `keep` the result of `work` on each item of `next`, in order. `next` also tells an item's size.
///
/// One batch is read, and the one before it kept, while another is worked on.
pub(super) fn map_in_order<T: Send, U: Send>(
    mut next: impl FnMut() -> Result<Option<(T, usize)>> + Send,
    work: impl Fn(T) -> Result<U> + Sync,
    mut keep: impl FnMut(U) -> Result<()> + Send,
) -> Result<()> {
    let (mut items, mut results, mut has_ended) = (Vec::new(), Vec::<Result<U>>::new(), false);
    while !(has_ended && items.is_empty() && results.is_empty()) {
        let read = || -> Result<_> {
            results.drain(..).try_for_each(|result| keep(result?))?;
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while !has_ended && bytes < BYTES_PER_THREAD * rayon::current_num_threads() {
                match next()? {
                    Some((item, size)) => {
                        bytes += size + 100;
                        batch.push(item);
                    }
                    None => has_ended = true,
                }
            }
            Ok(batch)
        };
        let (batch, done) = rayon::join(read, || {
            items.into_par_iter().with_max_len(4).map(&work).collect()
        });
        (items, results) = (batch?, done);
    }
    Ok(())
}
