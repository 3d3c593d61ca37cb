//! Fills a rank's stores from fresh values, a published model or a checkpoint.
//!
//! A rank reads the region of each tensor that its placement names, and nothing else. But many
//! replicas would all read the same bytes, from every file of a sharded checkpoint. So those divide the
//! reading, and all-gather what they read.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use ashloom_core::{Param, StateSpec, host};
use ashloom_store::{Manifest, Region, balanced};
use burn::Tensor;
use burn::tensor::{DType, Device};

use super::names::{AVERAGE, UPDATES, first_value_name, state_name};
use super::reader::WeightReader;
use super::source::{LoadRules, Weights};
use crate::comm::{Collective, Group};
use crate::device::synchronize;
use crate::error::{Error, Result};
use crate::layout::Holders;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::{Stores, WeightStore};

/// Up to this many replicas each read for themselves, which needs no communication.
const MOST_READING_ALONE: usize = 8;

pub(crate) fn load(
    weights: &Weights,
    rules: &LoadRules,
    plan: &Plan,
    mesh: &Mesh,
    stores: &Stores,
) -> Result<()> {
    let mut reader = open(weights, rules, plan, mesh)?;
    if let (Weights::Resume(_), Some(checkpoint)) = (weights.own(), reader.checkpoint()) {
        for (param, count) in stored_updates(plan, checkpoint.manifest()) {
            stores.optimizer.set_updates(param, count);
        }
    }

    for &holders in mesh.holders.keys() {
        let wanted = wanted_tensors(plan, holders, stores);
        let tensors = Loader::new(&mut reader, mesh, holders, rules).read_all(weights, &wanted)?;
        store(&wanted, tensors, stores);
    }
    Ok(())
}

/// Replaces weights in `first_weights` by the first values that the checkpoint of `weights` keeps, if any.
/// Returns the indices of those parameters in the whole model.
pub(crate) fn load_first_values(
    weights: &Weights,
    rules: &LoadRules,
    plan: &Plan,
    mesh: &Mesh,
    first_weights: &WeightStore,
) -> Result<BTreeSet<usize>> {
    let mut reader = open(weights, rules, plan, mesh)?;
    let mut kept = BTreeSet::new();
    if let Some(checkpoint) = reader.checkpoint() {
        let is_kept = |param: &&Param| {
            checkpoint
                .manifest()
                .tensors
                .contains_key(&first_value_name(param))
        };
        kept.extend(plan.model.params().iter().filter(is_kept).map(Param::index));
    }

    for &holders in mesh.holders.keys() {
        let mut wanted = Vec::new();
        for (&index, placement) in &plan.placements {
            if placement.holders == holders && kept.contains(&index) {
                let param = plan.param(index);
                wanted.push(Wanted {
                    param,
                    state: Some(first_value_name(param)),
                    region: placement.stored.clone(),
                    dtype: DType::F32,
                });
            }
        }
        let tensors = Loader::new(&mut reader, mesh, holders, rules).read_all(weights, &wanted)?;
        for (wanted, tensor) in wanted.iter().zip(tensors) {
            first_weights.set_stored(wanted.param.index(), tensor);
        }
    }
    Ok(kept)
}

fn reads_together(replicas: &Group, weights: &Weights) -> bool {
    replicas.size() > MOST_READING_ALONE && *weights != Weights::Fresh
}

fn open(weights: &Weights, rules: &LoadRules, plan: &Plan, mesh: &Mesh) -> Result<WeightReader> {
    let mut reader = WeightReader::open(&plan.model, weights, rules, plan.seed);
    for groups in mesh.holders.values() {
        let replicas = groups.replicas.clone().unobserved();
        if reads_together(&replicas, weights) {
            reader = replicas.all_or_none("opening the weights", reader, failed_on);
        }
    }
    reader
}

fn store(wanted: &[Wanted], tensors: Vec<Tensor<1>>, stores: &Stores) {
    let mut states: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    for (wanted, tensor) in wanted.iter().zip(tensors) {
        let param = wanted.param.index();
        match wanted.state {
            Some(_) => states.entry(param).or_default().push(tensor),
            None => stores.weights.set_stored(param, tensor),
        }
    }
    for (param, state) in states {
        stores.optimizer.set_tensors(param, state);
    }
}

/// The number of updates of each trained parameter whose optimizer finds all of its state in the
/// checkpoint. The others start anew.
fn stored_updates(plan: &Plan, manifest: &Manifest) -> BTreeMap<usize, u64> {
    let mut updates = BTreeMap::new();
    for param in plan.model.params() {
        let is_stored = |spec: &StateSpec| {
            let shape = spec.shape.clone().unwrap_or_else(|| param.shape());
            let stored = manifest.tensors.get(&state_name(param, spec));
            // An average that is switched on late starts at the weight.
            stored.map_or(spec.name == AVERAGE, |stored| stored.shape == shape)
        };
        if plan.trains(param.index())
            && plan.state_specs(param.index()).iter().all(is_stored)
            && let Some(counts) = manifest.metadata.get(UPDATES)
            && let Some(count) = counts[param.path()].as_u64()
        {
            updates.insert(param.index(), count);
        }
    }
    updates
}

/// A tensor that this rank stores.
struct Wanted<'a> {
    param: &'a Param,
    /// The name of a tensor of optimizer state; `None` for the weight.
    state: Option<String>,
    region: Region,
    /// The type that the rank keeps it in.
    dtype: DType,
}

/// All weights of these `holders`, and then all their optimizer state.
fn wanted_tensors<'a>(plan: &'a Plan, holders: Holders, stores: &Stores) -> Vec<Wanted<'a>> {
    let mut weights = Vec::new();
    let mut states = Vec::new();
    for (&index, placement) in &plan.placements {
        if placement.holders != holders {
            continue;
        }
        let param = plan.param(index);
        weights.push(Wanted {
            param,
            state: None,
            region: placement.stored.clone(),
            dtype: if plan.narrowed.contains(&index) {
                DType::BF16
            } else {
                DType::F32
            },
        });
        if stores.optimizer.updates(index) > 0 {
            for spec in plan.state_specs(index) {
                let state = Some(state_name(param, &spec));
                states.push(Wanted {
                    param,
                    state,
                    region: placement.state_region(&spec),
                    dtype: DType::F32,
                });
            }
        }
    }
    weights.append(&mut states);
    weights
}

/// A window of one wanted tensor.
struct Piece {
    /// Which of the wanted tensors it belongs to.
    tensor: usize,
    region: Region,
}

struct Loader<'a> {
    reader: &'a mut WeightReader,
    replicas: Group,
    bytes_for_copies: usize,
}

impl<'a> Loader<'a> {
    fn new(reader: &'a mut WeightReader, mesh: &Mesh, holders: Holders, rules: &LoadRules) -> Self {
        Self {
            reader,
            replicas: mesh.holders[&holders].replicas.clone().unobserved(),
            bytes_for_copies: rules.budget.for_copies() as usize,
        }
    }

    fn read_all(mut self, weights: &Weights, wanted: &[Wanted]) -> Result<Vec<Tensor<1>>> {
        if reads_together(&self.replicas, weights) {
            self.read_together(wanted)
        } else {
            self.read_alone(wanted)
        }
    }

    fn device(&self) -> &Device {
        self.replicas.device()
    }

    /// Reads a `region` of a wanted tensor, and puts it on the device.
    fn read(&mut self, wanted: &Wanted, region: &Region) -> Result<Tensor<1>> {
        self.replicas.transport().note_progress();
        let mut values = vec![0.0; region.len()];
        match (&wanted.state, self.reader.checkpoint()) {
            (Some(name), Some(checkpoint)) if checkpoint.manifest().tensors.contains_key(name) => {
                checkpoint.read(name, region, &mut values)?
            }
            _ => self.reader.read(wanted.param, region, &mut values)?,
        }
        Ok(host::send_to(host::flat(values), self.device().clone()))
    }

    fn read_alone(&mut self, all_wanted: &[Wanted]) -> Result<Vec<Tensor<1>>> {
        // On the CPU a tensor is read in place. For a GPU it goes a window at a time, of which the
        // driver stages a second copy.
        let is_on_cpu = host::is_cpu(self.device());

        let mut tensors = Vec::new();
        for wanted in all_wanted {
            let window_len = if is_on_cpu && wanted.dtype == DType::F32 {
                usize::MAX
            } else {
                self.bytes_for_copies / (2 * size_of::<f32>())
            };
            let mut tensor = host::flat(Vec::new());
            for window in wanted.region.windows(window_len) {
                let values = self.read(wanted, &window)?;
                self.fill(&mut tensor, wanted, &window, values)?;
            }
            tensors.push(tensor);
        }
        Ok(tensors)
    }

    /// Each replica reads its share of a batch of pieces, and one all-gather gives all of them the batch.
    fn read_together(&mut self, all_wanted: &[Wanted]) -> Result<Vec<Tensor<1>>> {
        // A batch may exist four times: as shares, packed for the transport, gathered and unpacked.
        let batch_len = self.bytes_for_copies / (4 * size_of::<f32>());

        let replicas = self.replicas.clone();
        let mut tensors = vec![host::flat(Vec::new()); all_wanted.len()];
        for batch in in_batches(all_wanted, batch_len) {
            let shares = self.read_shares(all_wanted, &batch, replicas.rank());
            // If a replica has failed, the others try its shares too. So damage gives all of them the
            // same error, as if they had read alone.
            let shares =
                replicas.all_or_none("reading the weights", shares, |replica, message| {
                    let own_error = self.read_shares(all_wanted, &batch, replica).err();
                    own_error.unwrap_or_else(|| failed_on(replica, message))
                })?;

            let all_gather =
                Collective::AllGather(batch.iter().map(|piece| piece.region.len()).collect());
            let gathered = replicas.start(all_gather, shares)?.finish()?;
            for (Piece { tensor, region }, values) in batch.into_iter().zip(gathered) {
                self.fill(&mut tensors[tensor], &all_wanted[tensor], &region, values)?;
            }
        }
        Ok(tensors)
    }

    fn read_shares(
        &mut self,
        all_wanted: &[Wanted],
        batch: &[Piece],
        replica: usize,
    ) -> Result<Vec<Tensor<1>>> {
        let mut shares = Vec::new();
        for piece in batch {
            let share = balanced(piece.region.len(), self.replicas.size(), replica);
            shares.push(self.read(&all_wanted[piece.tensor], &piece.region.narrow(share))?);
        }
        Ok(shares)
    }

    /// Puts the `values` of `window` into `tensor`, which is empty before its first window.
    fn fill(
        &self,
        tensor: &mut Tensor<1>,
        wanted: &Wanted,
        window: &Region,
        values: Tensor<1>,
    ) -> Result<()> {
        let values = host::cast(values, wanted.dtype);
        if window.len() == wanted.region.len() {
            *tensor = values;
        } else {
            let start = window.window().start - wanted.region.window().start;
            let whole = match start {
                0 => Tensor::zeros([wanted.region.len()], (self.device(), wanted.dtype)),
                // With no other owner, the tensor is written in place.
                _ => mem::replace(tensor, host::flat(Vec::new())),
            };
            *tensor = whole.slice_assign(start..start + window.len(), values);
        }
        // Without this wait, copies on their way to a GPU would pile up.
        synchronize(self.device())
    }
}

/// Cuts the tensors into pieces, and those into batches of at most `batch_len` values.
fn in_batches(all_wanted: &[Wanted], batch_len: usize) -> Vec<Vec<Piece>> {
    let mut batches: Vec<Vec<Piece>> = Vec::new();
    let mut room = 0;
    for (tensor, wanted) in all_wanted.iter().enumerate() {
        for region in wanted.region.windows(batch_len) {
            if region.len() > room {
                batches.push(Vec::new());
                room = batch_len;
            }
            room -= region.len();
            let last = batches.len() - 1;
            batches[last].push(Piece { tensor, region });
        }
    }
    batches
}

fn failed_on(replica: usize, message: String) -> Error {
    Error::Weights(format!("on replica {replica}, {message}"))
}
