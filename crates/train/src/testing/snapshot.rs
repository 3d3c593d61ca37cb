//! Copies of what each rank holds, joined into whole tensors.

use std::collections::BTreeMap;

use ashloom_core::host::Values;
use ashloom_parallel::{Engine, Shard};
use burn::Tensor;

use super::compare::Tensors;
use crate::error::{Error, Result};

/// A copy of what one rank holds, to be merged with those of all others.
#[derive(Clone, Debug)]
pub struct Snapshot {
    weights: Vec<Piece>,
    gradients: Vec<Piece>,
    optimizer: Vec<Piece>,
}

/// One rank's part of one tensor.
#[derive(Clone, Debug)]
struct Piece {
    name: String,
    whole_len: usize,
    /// Each value with its index in the whole.
    values: Vec<(usize, f32)>,
}

impl Piece {
    /// `tensor` holds the same region as the weight of `shard`.
    fn sharded(name: String, tensor: Tensor<1>, shard: &Shard) -> Self {
        let param = shard.param();
        let indices = (0..shard.region().len()).map(shard.region().indices_in(&param.shape()));
        let values = indices.zip(Values::of(tensor).iter().copied()).collect();
        Self {
            name,
            whole_len: param.count(),
            values,
        }
    }

    /// `tensor` is state with a shape of its own, of which a rank has all that belongs to its experts.
    fn shaped(name: String, tensor: Tensor<1>, shard: &Shard, shape: &[usize]) -> Self {
        let whole_len: usize = shape.iter().product();
        let start = match shard.param().experts() {
            Some(experts) => shard.region().ranges()[0].start * whole_len / experts,
            None => 0,
        };
        let values = (start..).zip(Values::of(tensor).iter().copied()).collect();
        Self {
            name,
            whole_len,
            values,
        }
    }
}

/// A whole model's tensors, from [`Snapshot::merge`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WholeState {
    /// By path.
    pub weights: Tensors,
    /// By path, for the parameters that have one.
    pub gradients: Tensors,
    /// The optimizers' state, as `path/name`.
    pub optimizer: Tensors,
}

impl Snapshot {
    /// Copies this rank's weights, gradients and optimizer state.
    pub fn of(engine: &Engine) -> Self {
        let mut weights = Vec::new();
        let mut gradients = Vec::new();
        let mut optimizer = Vec::new();
        for shard in engine.shards() {
            let path = shard.param().path();
            weights.push(Piece::sharded(path.to_owned(), shard.weight(), shard));
            if let Some(gradient) = shard.gradient() {
                gradients.push(Piece::sharded(path.to_owned(), gradient, shard));
            }
            for (spec, tensor) in shard.state() {
                let name = format!("{path}/{}", spec.name);
                optimizer.push(match spec.shape {
                    Some(shape) => Piece::shaped(name, tensor, shard, &shape),
                    None => Piece::sharded(name, tensor, shard),
                });
            }
        }
        Self {
            weights,
            gradients,
            optimizer,
        }
    }

    /// Joins all ranks' snapshots. Where several hold the same value, their bits must be equal.
    pub fn merge(snapshots: impl IntoIterator<Item = Self>) -> Result<WholeState> {
        let all: Vec<_> = snapshots.into_iter().collect();
        Ok(WholeState {
            weights: join("value", all.iter().flat_map(|rank| &rank.weights))?,
            gradients: join("gradient", all.iter().flat_map(|rank| &rank.gradients))?,
            optimizer: join(
                "optimizer state",
                all.iter().flat_map(|rank| &rank.optimizer),
            )?,
        })
    }
}

/// `what` says in messages which kind of tensor the pieces are of.
fn join<'a>(what: &str, pieces: impl Iterator<Item = &'a Piece>) -> Result<Tensors> {
    let mut filled: BTreeMap<&str, Vec<Option<f32>>> = BTreeMap::new();
    for Piece {
        name,
        whole_len,
        values,
    } in pieces
    {
        let whole = filled.entry(name).or_insert_with(|| vec![None; *whole_len]);
        for &(at, value) in values {
            let earlier = whole[at].replace(value);
            if earlier.is_some_and(|earlier| earlier.to_bits() != value.to_bits()) {
                return Err(Error::Mismatch(format!(
                    "ranks disagree on the {what} of `{name}`"
                )));
            }
        }
    }

    let mut tensors = Tensors::new();
    for (name, values) in filled {
        let Some(values) = values.into_iter().collect() else {
            return Err(Error::Mismatch(format!(
                "no rank holds part of the {what} of `{name}`"
            )));
        };
        tensors.insert(name.to_owned(), values);
    }
    Ok(tensors)
}
