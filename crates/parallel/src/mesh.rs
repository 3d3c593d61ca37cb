//! The groups that one rank belongs to.

use std::collections::{BTreeMap, BTreeSet};

use crate::comm::Group;
use crate::layout::Coordinates;
use crate::plan::Plan;
use crate::{Result, tensor};

pub(crate) struct Mesh {
    pub world: Group,
    pub tensor: Group,
    pub data: Group,
    /// The data-parallel ranks that divide one copy of the sharded state.
    pub shards: Group,
    /// The data-parallel ranks that hold the same shard.
    pub replicas: Group,
    pub pipeline: Group,
    /// All ranks, for the threads that save in the background.
    pub saves: Group,
    /// By size: the tensor-parallel ranks that hold the same entries of a parameter.
    pub copies: BTreeMap<usize, Group>,
    /// By list of stages: this rank's counterparts on the stages that share a parameter.
    pub tied: BTreeMap<Vec<usize>, Group>,
}

impl Mesh {
    pub(crate) fn new(world: Group, plan: &Plan) -> Result<Self> {
        let Plan {
            layout,
            model,
            stages,
            ..
        } = plan;
        let at = plan.at;
        let shards = layout.shards();
        let by_tp = |tp| layout.rank_at(Coordinates { tp, ..at });
        let by_dp = |dp| layout.rank_at(Coordinates { dp, ..at });
        let by_stage = |stage| layout.rank_at(Coordinates { stage, ..at });
        let run_around = |index: usize, len: usize| index / len * len..(index / len + 1) * len;

        // Sorted sets, so that all ranks create their groups in one order.
        let copy_counts: BTreeSet<_> = model
            .params()
            .iter()
            .map(|param| tensor::held(layout, param, at.tp).1.size)
            .collect();
        let copies = copy_counts.into_iter().map(|count| {
            Ok((
                count,
                world.subgroup(
                    "copies",
                    &count.to_string(),
                    run_around(at.tp, count).map(by_tp),
                )?,
            ))
        });
        let holder_lists: BTreeSet<_> = model
            .params()
            .iter()
            .map(|param| stages.holders(param))
            .collect();
        let tied = holder_lists
            .into_iter()
            .filter(|holders| holders.contains(&at.stage))
            .map(|holders| {
                Ok((
                    holders.to_vec(),
                    world.subgroup(
                        "tied",
                        &format!("{holders:?}"),
                        holders.iter().copied().map(by_stage),
                    )?,
                ))
            });
        let pipeline = world.subgroup("pipeline", "", (0..layout.pp).map(by_stage))?;
        pipeline.transport().connect_neighbours()?;
        Ok(Self {
            pipeline,
            tensor: world.subgroup("tensor", "", (0..layout.tp).map(by_tp))?,
            data: world.subgroup("data", "", (0..layout.dp).map(by_dp))?,
            shards: world.subgroup("shards", "", run_around(at.dp, shards).map(by_dp))?,
            replicas: world.subgroup(
                "replicas",
                "",
                (at.dp % shards..layout.dp).step_by(shards).map(by_dp),
            )?,
            saves: world.subgroup("saves", "", 0..world.size())?.unobserved(),
            copies: copies.collect::<Result<_>>()?,
            tied: tied.collect::<Result<_>>()?,
            world,
        })
    }
}
