//! Writes weights as transformers does. The index comes last, so a folder with an index is whole.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::json;

use super::names::{INDEX, shard_name};
use crate::budget::sized;
use crate::header::{Header, HeaderItem};
use crate::stream::WriteBehind;
use crate::writer::group_into_files;
use crate::{Budget, Dtype, Error, Location, Region};

const ENCODED_AT_ONCE: usize = 64 << 10;

struct TensorSpec<'a> {
    name: &'a str,
    dtype: Dtype,
    shape: &'a [usize],
}

impl TensorSpec<'_> {
    fn bytes(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }

    fn header_item(&self) -> HeaderItem {
        HeaderItem {
            name: self.name.to_owned(),
            dtype: self.dtype.in_header(),
            shape: self.shape.to_vec(),
        }
    }
}

/// Streams tensors into `folder` as transformers stores them: shards of up to `shard_bytes`, and
/// then their index.
///
/// `tensors` gives each tensor's type and shape by name, and `source` fills a buffer with a small
/// region of the named tensor.
pub fn write_published<E: From<Error>>(
    folder: &Location,
    tensors: &BTreeMap<String, (Dtype, Vec<usize>)>,
    shard_bytes: u64,
    budget: Budget,
    mut source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<(), E> {
    let specs = tensors.iter().map(|(name, (dtype, shape))| TensorSpec {
        name,
        dtype: *dtype,
        shape,
    });
    let shards = group_into_files(specs, TensorSpec::bytes, shard_bytes);
    let shard_count = shards.len();
    folder.create_folder()?;

    let mut buffer = Vec::new();
    let mut encoded = Vec::new();
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for (index, mut shard) in shards.into_iter().enumerate() {
        // Wider types first, so that every tensor is aligned for a reader that maps the file.
        shard.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
        let header = Header::encode(shard.iter().map(TensorSpec::header_item))?;
        let data_bytes: usize = shard.iter().map(TensorSpec::bytes).sum();

        let file_name = shard_name(index + 1, shard_count);
        let file_bytes = (header.len() + data_bytes) as u64;
        let mut file = WriteBehind::create(folder.join(&file_name), file_bytes, budget)?;
        file.write(&header)?;
        for tensor in shard {
            for window in Region::whole(tensor.shape).windows(budget.window_len()) {
                let values = sized(&mut buffer, window.len());
                source(tensor.name, &window, values)?;
                for values in values.chunks(ENCODED_AT_ONCE) {
                    file.write(tensor.dtype.encode(values, &mut encoded))?;
                }
            }
            weight_map.insert(tensor.name, file_name.clone());
        }
        file.finish()?;
        total_size += data_bytes;
    }

    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let text = format!("{index:#}\n");
    folder.join(INDEX).replace(text.as_bytes())?;
    Ok(())
}
