use std::collections::BTreeMap;

use serde_json::json;

use super::INDEX;
use crate::header::Header;
use crate::stream::WriteBehind;
use crate::writer::{in_files, sized};
use crate::{Budget, Dtype, Error, Location, Region};

/// Streams tensors into `folder` as transformers stores them: shards of up to `shard_bytes`, and then their index.
///
/// `tensors` gives each one's type and shape by name, and `source` fills a buffer with a small region of one.
pub fn write_published<E: From<Error>>(
    folder: &Location,
    tensors: &BTreeMap<String, (Dtype, Vec<usize>)>,
    shard_bytes: u64,
    budget: Budget,
    mut source: impl FnMut(&str, &Region, &mut [f32]) -> Result<(), E>,
) -> Result<(), E> {
    let bytes_of = |(_, (dtype, shape)): &(&String, &(Dtype, Vec<usize>))| {
        dtype.size() * shape.iter().product::<usize>()
    };
    let (mut values, mut scratch, mut weight_map) = (Vec::new(), Vec::new(), BTreeMap::new());
    let mut shards = in_files(tensors.iter(), bytes_of, shard_bytes);
    let count = shards.len();
    folder.create_folder()?;
    for (number, shard) in (1..).zip(&mut shards) {
        // Wider types first, so that every tensor is aligned for a reader that maps the file.
        shard.sort_by_key(|(_, (dtype, _))| std::cmp::Reverse(dtype.size()));
        let header =
            Header::encode(shard.iter().map(|(name, (dtype, shape))| {
                (name.to_string(), dtype.in_header(), shape.clone())
            }))?;
        let file_name = format!("model-{number:05}-of-{count:05}.safetensors");
        let len = header.len() + shard.iter().map(bytes_of).sum::<usize>();
        let mut file = WriteBehind::create(folder.join(&file_name), len as u64, budget)?;
        file.write(&header)?;
        for (name, (dtype, shape)) in shard.iter().copied() {
            for window in Region::whole(shape).windows(budget.chunk() / size_of::<f32>()) {
                source(name, &window, sized(&mut values, window.len()))?;
                values[..window.len()]
                    .chunks(64 << 10)
                    .try_for_each(|values| file.write(dtype.encode(values, &mut scratch)))?;
            }
            weight_map.insert(name, file_name.clone());
        }
        file.finish()?;
    }
    let total_size: usize = tensors.iter().map(|tensor| bytes_of(&tensor)).sum();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    Ok(folder
        .join(INDEX)
        .replace(format!("{index:#}\n").as_bytes())?)
}
