//! An embedding or a head for a vocabulary that has gained tokens.
//!
//! Each new row is the mean of the stored rows, as in transformers' `resize_token_embeddings`, but
//! without its noise. A new token's logit is then the mean of the others, so the model starts out
//! predicting what it did before. Fresh random rows could outweigh every real token.

use ashloom_store::Region;

use crate::error::Result;

/// About how many values are read at a time to find the mean.
const VALUES_AT_ONCE: usize = 256 << 10;

pub(super) struct GrownTable {
    stored_rows: usize,
    /// Computed when a new row is first wanted, so only the ranks that hold one read the whole table.
    mean_row: Option<Vec<f32>>,
}

impl GrownTable {
    pub(super) fn new(stored_rows: usize) -> Self {
        Self {
            stored_rows,
            mean_row: None,
        }
    }

    /// Fills `out` with a region of the grown table of `shape`. `read_stored` reads the stored rows.
    pub(super) fn read(
        &mut self,
        shape: &[usize],
        region: &Region,
        out: &mut [f32],
        mut read_stored: impl FnMut(&Region, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        region.check("a grown table", shape, out.len())?;

        // Rows come first in the region's order, so its stored values precede its new ones.
        let mut ranges = region.ranges().to_vec();
        ranges[0] = ranges[0].start.min(self.stored_rows)..ranges[0].end.min(self.stored_rows);
        let stored_box = Region::new(ranges);
        let window = region.window();
        let stored_window = window.start.min(stored_box.len())..window.end.min(stored_box.len());
        let stored_len = stored_window.len();
        if stored_len > 0 {
            read_stored(&stored_box.narrow(stored_window), &mut out[..stored_len])?;
        }
        if stored_len == out.len() {
            return Ok(());
        }

        let mean_row = match &mut self.mean_row {
            Some(row) => row,
            absent => absent.insert(mean_of_rows(self.stored_rows, shape, read_stored)?),
        };
        let index_of = region.indices_in(shape);
        for (at, value) in out.iter_mut().enumerate().skip(stored_len) {
            *value = mean_row[index_of(at) % mean_row.len()];
        }
        Ok(())
    }
}

/// The sum runs in the order of the rows, so every layout gets the same bits.
fn mean_of_rows(
    rows: usize,
    shape: &[usize],
    mut read_stored: impl FnMut(&Region, &mut [f32]) -> Result<()>,
) -> Result<Vec<f32>> {
    let width: usize = shape[1..].iter().product();
    let stored_shape = [&[rows], &shape[1..]].concat();
    let window_len = VALUES_AT_ONCE.next_multiple_of(width);

    let mut sums = vec![0.0; width];
    let mut buffer = vec![0.0; window_len];
    for window in Region::whole(&stored_shape).windows(window_len) {
        let values = &mut buffer[..window.len()];
        read_stored(&window, values)?;
        for row in values.chunks(width) {
            for (sum, &value) in sums.iter_mut().zip(row) {
                *sum += f64::from(value);
            }
        }
    }
    Ok(sums
        .into_iter()
        .map(|sum| (sum / rows as f64) as f32)
        .collect())
}
