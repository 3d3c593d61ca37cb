//! The groups that one rank belongs to: what PyTorch calls a device mesh and its process groups.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::comm::Group;
use crate::error::Result;
use crate::layout::MeshAxis;
use crate::plan::Plan;

pub(crate) struct Mesh {
    pub world: Group,
    pub tensor: Group,
    pub data: Group,
    pub pipeline: Group,
    /// The data-parallel ranks that divide one copy of the sharded state.
    pub shards: Group,
    /// The data-parallel ranks that store the same shard.
    pub replicas: Group,
    /// All ranks of this stage, if any of its parameters is updated whole.
    pub stage: Option<Group>,
    /// All ranks, for the threads that save in the background.
    pub saves: Group,
    /// The tensor-parallel ranks that hold the same entries of a parameter, by their number.
    pub copies: BTreeMap<usize, Group>,
    /// This rank's counterparts on the stages that share a tied parameter, by the list of those stages.
    pub tied: BTreeMap<Vec<usize>, Group>,
}

impl Mesh {
    /// Creating a group may wait for its other members, so all ranks create theirs in one order.
    pub(crate) fn new(world: Group, plan: &Plan) -> Result<Self> {
        let layout = &plan.layout;
        let at = plan.at;
        let along = |axis| move |index| layout.rank_at(at.with(axis, index));
        let along_tp = along(MeshAxis::Tensor);
        let along_dp = along(MeshAxis::Data);
        let along_pp = along(MeshAxis::Pipeline);

        let pipeline = world.subgroup("pipeline", "", (0..layout.pp).map(along_pp))?;
        pipeline.transport().connect_neighbours()?;
        let tensor = world.subgroup("tensor", "", (0..layout.tp).map(along_tp))?;
        let data = world.subgroup("data", "", (0..layout.dp).map(along_dp))?;

        // Neighbours shard, since they communicate more than replicas do.
        let shard_count = layout.shards();
        let shard_members = run_around(at.dp, shard_count);
        let shards = world.subgroup("shards", "", shard_members.map(along_dp))?;
        let replica_members = (at.dp % shard_count..layout.dp).step_by(shard_count);
        let replicas = world.subgroup("replicas", "", replica_members.map(along_dp))?;

        let mut stage = None;
        if plan
            .placements
            .keys()
            .any(|&param| plan.updates_whole(param))
        {
            let members = run_around(world.rank(), layout.ranks() / layout.pp);
            stage = Some(world.subgroup("stage", "", members)?);
        }
        let saves = world.subgroup("saves", "", 0..world.size())?.unobserved();

        let placements = || plan.placements.values();
        let copy_counts: BTreeSet<_> = placements().map(|placement| placement.copy.size).collect();
        let mut copies = BTreeMap::new();
        for count in copy_counts {
            let members = run_around(at.tp, count).map(along_tp);
            copies.insert(
                count,
                world.subgroup("copies", &count.to_string(), members)?,
            );
        }

        let stage_lists: BTreeSet<_> = placements().map(|placement| &placement.stages).collect();
        let mut tied = BTreeMap::new();
        for stages in stage_lists {
            if stages.len() > 1 {
                let members = stages.iter().copied().map(along_pp);
                let group = world.subgroup("tied", &format!("{stages:?}"), members)?;
                tied.insert(stages.clone(), group);
            }
        }

        Ok(Self {
            world,
            tensor,
            data,
            pipeline,
            shards,
            replicas,
            stage,
            saves,
            copies,
            tied,
        })
    }
}

/// The run of `len` indices that holds `index`, when all indices are divided into such runs.
fn run_around(index: usize, len: usize) -> Range<usize> {
    let start = index / len * len;
    start..start + len
}
