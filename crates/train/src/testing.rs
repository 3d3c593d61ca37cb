//! Checks that a model computes under any layout what it computes on one rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::host::Values;
use ashloom_core::{Key, Model, Sample};
use ashloom_parallel::{Engine, Layout, Training, launch_threads};

use crate::optim::Sgd;
use crate::{Error, Result};

/// Whole tensors, flat, by name.
pub type Tensors = BTreeMap<String, Vec<f32>>;

/// Runs a step of `model` on random tokens under each layout, and reports the first parameter whose gradient differs
/// from the one-rank run's. Use a small configuration: every gradient is gathered.
pub fn check_layouts(model: impl Into<Arc<Model>>, layouts: &[Layout]) -> Result<()> {
    let model = model.into();
    for layout in layouts {
        layout.check(&model)?;
        let seq_len = (8usize.next_multiple_of(layout.tp))
            .min(model.max_positions() / layout.tp * layout.tp)
            .max(1);
        let token = |row: usize, at: usize| {
            (Key::new(row as u64).at(at as u64).bits() % model.vocab_size() as u64) as u32
        };
        let sample =
            |row| Sample::next_token(&(0..=seq_len).map(|at| token(row, at)).collect::<Vec<_>>());
        check_layout_on(
            model.clone(),
            layout,
            &(0..2 * layout.dp * layout.pp)
                .map(sample)
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

/// [`check_layouts`] for one layout on a global batch of your own, such as one with fields or documents.
pub fn check_layout_on(
    model: impl Into<Arc<Model>>,
    layout: &Layout,
    batch: &[Sample],
) -> Result<()> {
    let model = model.into();
    let gradients = |layout: Layout, micro_batch| {
        let builder = Engine::builder(model.clone(), layout.clone())
            .training(|_| Some(Training::new(Arc::new(Sgd::default()), 0.0)));
        builder.check()?;
        let snapshots = launch_threads(layout.ranks(), None, |world| {
            let mut engine = builder.build(world)?;
            let micro_batches = engine.micro_batches(batch.len(), micro_batch, |row| {
                Ok::<_, Error>(batch[row].clone())
            })?;
            engine.forward_backward(1, &micro_batches)?;
            Ok::<_, Error>(Snapshot::of(&engine))
        });
        Snapshot::merge(snapshots?).map(|whole| whole.gradients)
    };
    let reference = gradients(Layout::default(), batch.len())?;
    // The gradient of an early parameter passes through all later ones, so the last one that differs is nearest the fault.
    let order = model.params().iter().rev().map(|param| param.path());
    let mismatch =
        gradients(layout.clone(), 1).and_then(|got| match_in_order(&got, &reference, order));
    mismatch.map_err(|error| {
        if let Error::Mismatch(what) = error {
            Error::Mismatch(format!("under {layout}, {what}"))
        } else {
            error
        }
    })
}

/// Checks that `‖got − reference‖ ≤ 1e-4 ‖reference‖ + 1e-7 (the norm of all of reference)` for every tensor.
pub fn check_match(got: &Tensors, reference: &Tensors) -> Result<()> {
    match_in_order(
        got,
        reference,
        reference.keys().chain(got.keys()).map(String::as_str),
    )
}

fn match_in_order<'a>(
    got: &Tensors,
    reference: &Tensors,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values
            .map(|value| f64::from(value).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    let global = norm(&mut reference.values().flatten().copied());
    for name in names {
        let pair = got
            .get(name)
            .zip(reference.get(name))
            .filter(|(got, reference)| got.len() == reference.len());
        let (got, reference) = pair.ok_or_else(|| {
            Error::Mismatch(format!(
                "`{name}` is missing on one side, or of another size"
            ))
        })?;
        let (distance, size) = (
            norm(&mut got.iter().zip(reference).map(|(a, b)| a - b)),
            norm(&mut reference.iter().copied()),
        );
        if distance.is_nan() || distance > 1e-4 * size + 1e-7 * global {
            return Err(Error::Mismatch(format!(
                "`{name}` is {distance:.3e} away from the reference, whose norm is {size:.3e}"
            )));
        }
    }
    Ok(())
}

/// A copy of what one rank holds, to be merged with those of all others.
#[derive(Clone, Debug)]
pub struct Snapshot([Vec<Piece>; 3]);

#[derive(Clone, Debug)]
struct Piece {
    name: String,
    whole_len: usize,
    /// Each value with its index in the whole.
    values: Vec<(usize, f32)>,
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
        let [mut weights, mut gradients, mut optimizer] = [const { Vec::new() }; 3];
        for shard in engine.shards() {
            let (path, index) = (
                shard.param().path(),
                shard.region().indices_in(&shard.param().shape()),
            );
            let piece = |name: String, tensor, is_whole: bool| {
                let values = Values::of(tensor);
                let whole_len = if is_whole {
                    values.len()
                } else {
                    shard.param().count()
                };
                Piece {
                    name,
                    whole_len,
                    values: values
                        .iter()
                        .enumerate()
                        .map(|(at, &value)| (if is_whole { at } else { index(at) }, value))
                        .collect(),
                }
            };
            weights.push(piece(path.to_owned(), shard.weight(), false));
            gradients.extend(
                shard
                    .gradient()
                    .map(|gradient| piece(path.to_owned(), gradient, false)),
            );
            optimizer.extend(shard.state().map(|(spec, tensor)| {
                piece(
                    format!("{path}/{}", spec.name),
                    tensor,
                    spec.shape.is_some(),
                )
            }));
        }
        Self([weights, gradients, optimizer])
    }

    /// Joins all ranks' snapshots. Where several hold the same value, their bits must be equal.
    pub fn merge(snapshots: impl IntoIterator<Item = Self>) -> Result<WholeState> {
        let snapshots: Vec<_> = snapshots.into_iter().collect();
        let whole = |kind: usize, what: &str| {
            let mut tensors = BTreeMap::<&str, Vec<Option<f32>>>::new();
            for Piece {
                name,
                whole_len,
                values,
            } in snapshots.iter().flat_map(|snapshot| &snapshot.0[kind])
            {
                let whole = tensors
                    .entry(name)
                    .or_insert_with(|| vec![None; *whole_len]);
                if values.iter().any(|&(at, value)| {
                    whole[at]
                        .replace(value)
                        .is_some_and(|other| other.to_bits() != value.to_bits())
                }) {
                    return Err(Error::Mismatch(format!(
                        "ranks disagree on the {what} of `{name}`"
                    )));
                }
            }
            let complete =
                |(name, values): (&str, Vec<Option<f32>>)| match values.into_iter().collect() {
                    Some(values) => Ok((name.to_owned(), values)),
                    None => Err(Error::Mismatch(format!(
                        "no rank holds part of the {what} of `{name}`"
                    ))),
                };
            tensors
                .into_iter()
                .map(complete)
                .collect::<Result<Tensors>>()
        };
        Ok(WholeState {
            weights: whole(0, "value")?,
            gradients: whole(1, "gradient")?,
            optimizer: whole(2, "optimizer state")?,
        })
    }
}
