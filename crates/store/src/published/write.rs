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
    let shards = group_into_files(specs_of(tensors), TensorSpec::bytes, shard_bytes);
    let shard_count = shards.len();
    folder.create_folder()?;

    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.into_iter().enumerate() {
        let file_name = shard_name(index + 1, shard_count);
        weight_map.extend(shard.iter().map(|tensor| (tensor.name, file_name.clone())));
        write_file(folder.join(&file_name), shard, budget, &mut source)?;
    }

    let total_size: usize = specs_of(tensors).map(|tensor| tensor.bytes()).sum();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let text = format!("{index:#}\n");
    folder.join(INDEX).replace(text.as_bytes())?;
    Ok(())
}

/// [`write_published`] for one safetensors `file` with no index, in a folder that exists.
pub fn write_single_file<E: From<Error>>(
    file: Location,
    tensors: &BTreeMap<String, (Dtype, Vec<usize>)>,
    budget: Budget,
    source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<(), E> {
    write_file(file, specs_of(tensors).collect(), budget, source)
}

fn specs_of(
    tensors: &BTreeMap<String, (Dtype, Vec<usize>)>,
) -> impl Iterator<Item = TensorSpec<'_>> {
    tensors.iter().map(|(name, (dtype, shape))| TensorSpec {
        name,
        dtype: *dtype,
        shape,
    })
}

fn write_file<E: From<Error>>(
    location: Location,
    mut tensors: Vec<TensorSpec>,
    budget: Budget,
    mut source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<(), E> {
    // Wider types first, so that every tensor is aligned for a reader that maps the file.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
    let header = Header::encode(tensors.iter().map(TensorSpec::header_item))?;
    let data_bytes: usize = tensors.iter().map(TensorSpec::bytes).sum();

    let mut file = WriteBehind::create(location, (header.len() + data_bytes) as u64, budget)?;
    file.write(&header)?;
    let mut buffer = Vec::new();
    let mut encoded = Vec::new();
    for tensor in tensors {
        for window in Region::whole(tensor.shape).windows(budget.window_len()) {
            let values = sized(&mut buffer, window.len());
            source(tensor.name, &window, values)?;
            for values in values.chunks(ENCODED_AT_ONCE) {
                file.write(tensor.dtype.encode(values, &mut encoded))?;
            }
        }
    }
    file.finish()?;
    Ok(())
}
