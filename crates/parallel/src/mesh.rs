//! The groups that one rank belongs to: what PyTorch calls a device mesh and its process groups.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::comm::Group;
use crate::error::Result;
use crate::layout::{Holders, MeshAxis, Sharding};
use crate::plan::Plan;

pub(crate) struct Mesh {
    pub world: Group,
    pub tensor: Group,
    /// The ranks that divide the batch.
    pub data: Group,
    /// The ranks that divide the positions of the same sequences.
    pub context: Group,
    /// The ranks that divide one copy of the experts.
    pub experts: Group,
    pub pipeline: Group,
    /// The ranks that hold the same parameters, for each kind of holders that the layout has.
    pub holders: BTreeMap<Holders, HolderGroups>,
    /// All ranks, for the threads that save in the background.
    pub saves: Group,
    /// The tensor-parallel ranks that hold the same entries of a parameter, by their number.
    pub copies: BTreeMap<usize, Group>,
    /// This rank's counterparts on the stages that share a tied parameter, by the list of those stages.
    pub tied: BTreeMap<Vec<usize>, Group>,
}

/// The groups within which some parameters are gathered, reduced and updated.
pub(crate) struct HolderGroups {
    /// The data ranks that divide one copy of the sharded state.
    pub shards: Group,
    /// The data ranks that store the same shard.
    pub replicas: Group,
    /// The ranks of [`Plan::stage_members`], if any of the parameters is updated whole.
    pub stage: Option<Group>,
}

impl Mesh {
    /// Creating a group may wait for its other members, so all ranks create theirs in one order.
    pub(crate) fn new(world: Group, plan: &Plan) -> Result<Self> {
        let layout = &plan.layout;
        let at = plan.at;
        let along = |axis| move |index| layout.rank_at(at.with(axis, index));
        let along_tp = along(MeshAxis::Tensor);
        let along_data = along(MeshAxis::Data);
        let along_pp = along(MeshAxis::Pipeline);

        let pipeline = world.subgroup("pipeline", "", (0..layout.pp).map(along_pp))?;
        pipeline.transport().connect_neighbours()?;
        let tensor = world.subgroup("tensor", "", (0..layout.tp).map(along_tp))?;
        let same_positions = (at.data % layout.cp..layout.data_ranks()).step_by(layout.cp);
        let data = world.subgroup("data", "", same_positions.map(along_data))?;
        let context = world.subgroup(
            "context",
            "",
            run_around(at.data, layout.cp).map(along_data),
        )?;
        let experts = world.subgroup(
            "experts",
            "",
            run_around(at.data, layout.ep).map(along_data),
        )?;

        let mut holders = BTreeMap::new();
        for &kind in layout.all_holders() {
            holders.insert(kind, HolderGroups::new(&world, plan, kind)?);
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
            context,
            experts,
            pipeline,
            holders,
            saves,
            copies,
            tied,
        })
    }
}

impl HolderGroups {
    fn new(world: &Group, plan: &Plan, holders: Holders) -> Result<Self> {
        let [shards_name, replicas_name, stage_name] = match holders {
            Holders::All => ["shards", "replicas", "stage"],
            Holders::SameExperts => ["expert_shards", "expert_replicas", "expert_stage"],
        };
        let layout = &plan.layout;
        let Sharding {
            stride,
            shards,
            replicas,
        } = layout.sharding(holders);
        let own_holder = plan.at.data / stride;
        let rank_of_holder = |holder: usize| {
            let data = holder * stride + plan.at.data % stride;
            layout.rank_at(plan.at.with(MeshAxis::Data, data))
        };

        // Neighbours shard, since they communicate more than replicas do.
        let shard_members = run_around(own_holder, shards).map(rank_of_holder);
        let replica_members = (own_holder % shards..shards * replicas)
            .step_by(shards)
            .map(rank_of_holder);
        let mut groups = Self {
            shards: world.subgroup(shards_name, "", shard_members)?,
            replicas: world.subgroup(replicas_name, "", replica_members)?,
            stage: None,
        };

        let mut placements = plan.placements.iter();
        if placements
            .any(|(&param, placement)| placement.holders == holders && plan.updates_whole(param))
        {
            let members = plan
                .stage_members(holders)
                .into_iter()
                .map(|at| layout.rank_at(at));
            groups.stage = Some(world.subgroup(stage_name, "", members)?);
        }
        Ok(groups)
    }
}

/// The run of `len` indices that holds `index`, when all indices are divided into such runs.
fn run_around(index: usize, len: usize) -> Range<usize> {
    let start = index / len * len;
    start..start + len
}
