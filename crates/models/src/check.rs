//! A check that every model's configuration needs.

use ashloom_core::{Error, Result};

/// Refuses a size of zero, naming its key.
pub(crate) fn require_positive(sizes: &[(&str, usize)]) -> Result<()> {
    for &(key, size) in sizes {
        if size == 0 {
            return Err(Error::Config(format!("`{key}` is 0; give at least 1")));
        }
    }
    Ok(())
}
