//! Fills a rank's stores from fresh values, a published model or a checkpoint.
//!
//! A rank reads the region of each tensor that its placement names, and nothing else. But many
//! replicas would all read the same bytes, from every file of a sharded checkpoint. So those divide the
//! reading, and all-gather what they read.

use std::collections::BTreeMap;
use std::mem;

use ashloom_core::{Param, StateSpec, host};
use ashloom_store::{Manifest, Region, balanced};
use burn::Tensor;
use burn::tensor::Device;

use super::names::{AVERAGE, UPDATES, state_name};
use super::reader::WeightReader;
use super::source::{LoadRules, Weights};
use crate::comm::{Collective, Group};
use crate::device::synchronize;
use crate::error::{Error, Result};
use crate::layout::Holders;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::Stores;

/// Up to this many replicas each read for themselves, which needs no communication.
const MOST_READING_ALONE: usize = 8;

pub(crate) fn load(
    weights: &Weights,
    rules: &LoadRules,
    plan: &Plan,
    mesh: &Mesh,
    stores: &Stores,
) -> Result<()> {
    let replicas_of = |holders| mesh.holders[&holders].replicas.clone().unobserved();
    let reads_together =
        |replicas: &Group| replicas.size() > MOST_READING_ALONE && *weights != Weights::Fresh;

    let mut reader = WeightReader::open(&plan.model, weights, rules, plan.seed);
    for replicas in mesh
        .holders
        .keys()
        .copied()
        .map(replicas_of)
        .filter(reads_together)
    {
        reader = replicas.all_or_none("opening the weights", reader, failed_on);
    }
    let mut reader = reader?;

    if let (Weights::Resume(_), Some(checkpoint)) = (weights, reader.checkpoint()) {
        for (param, count) in stored_updates(plan, checkpoint.manifest()) {
            stores.optimizer.set_updates(param, count);
        }
    }

    for &holders in mesh.holders.keys() {
        let wanted = wanted_tensors(plan, holders, stores);
        let mut loader = Loader {
            reader: &mut reader,
            replicas: replicas_of(holders),
            bytes_for_copies: rules.budget.for_copies() as usize,
        };
        let tensors = if reads_together(&loader.replicas) {
            loader.read_together(&wanted)?
        } else {
            loader.read_alone(&wanted)?
        };
        store(&wanted, tensors, stores);
    }
    Ok(())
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
        });
        if stores.optimizer.updates(index) > 0 {
            for spec in plan.state_specs(index) {
                let state = Some(state_name(param, &spec));
                states.push(Wanted {
                    param,
                    state,
                    region: placement.state_region(&spec),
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

struct Loader<'a, 'rules> {
    reader: &'a mut WeightReader<'rules>,
    replicas: Group,
    bytes_for_copies: usize,
}

impl Loader<'_, '_> {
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
        let window_len = if is_on_cpu {
            usize::MAX
        } else {
            self.bytes_for_copies / (2 * size_of::<f32>())
        };

        let mut tensors = Vec::new();
        for wanted in all_wanted {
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
        if window.len() == wanted.region.len() {
            *tensor = values;
        } else {
            let start = window.window().start - wanted.region.window().start;
            let whole = match start {
                0 => host::zeros(wanted.region.len(), self.device()),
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
