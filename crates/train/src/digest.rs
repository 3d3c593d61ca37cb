//! A digest of tensors' names and values, which does not depend on the files or the layout that hold them.

use ashloom_store::Region;
use xxhash_rust::xxh3::Xxh3;

use crate::Result;

pub(crate) const VALUES_PER_READ: usize = 64 << 10;

/// The digest of the tensors that have these hashes, in any order.
pub(crate) fn digest_of<'a>(hashes: impl Iterator<Item = &'a u64>) -> String {
    format!("{:016x}", hashes.copied().fold(0, u64::wrapping_add))
}

/// The hash of a tensor's name and its values in `f32`, which `read` gives a window at a time.
pub(crate) fn tensor_hash(
    name: &str,
    shape: &[usize],
    mut read: impl FnMut(&Region, &mut [f32]) -> Result<()>,
) -> Result<u64> {
    let mut hasher = Xxh3::new();
    hasher.update(name.as_bytes());

    let mut values = Vec::new();
    let mut bytes = Vec::new();
    for window in Region::whole(shape).windows(VALUES_PER_READ) {
        values.resize(window.len(), 0.0);
        read(&window, &mut values)?;
        bytes.clear();
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        hasher.update(&bytes);
    }
    Ok(hasher.digest())
}
