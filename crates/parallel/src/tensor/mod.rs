//! Tensor parallelism: which rank holds which entries of an axis. The collectives follow from that in the layers.

use ashloom_core::engine::{GroupRank, Share};
use ashloom_core::{Axis, Model, Param};
use ashloom_store::{Region, balanced};

use crate::layout::divisors;
use crate::{Error, Layout, Result};

/// Query heads must divide evenly, so that every rank's heads line up with the same pattern of KV heads.
const HEADS: &str = "heads";
const KV_HEADS: &str = "kv_heads";

/// Into how many parts the layout cuts `axis`. With fewer parts than ranks, neighbours hold copies.
pub(crate) fn parts(layout: &Layout, axis: Axis) -> usize {
    let (tp, size) = (layout.tp, axis.size());
    let is_listed = |name| layout.split_axes.iter().any(|listed| listed == name);
    match axis.name() {
        name if !is_listed(name) => 1,
        KV_HEADS if !is_listed(HEADS) => 1,
        KV_HEADS if tp.is_multiple_of(size) => size,
        KV_HEADS if !size.is_multiple_of(tp) => 1,
        _ if size < tp => 1,
        _ => tp,
    }
}

pub(crate) fn share(layout: &Layout, axis: Axis, tp_rank: usize) -> Share {
    let parts = parts(layout, axis);
    let copies = layout.tp / parts;
    Share {
        entries: balanced(axis.size(), parts, tp_rank / copies),
        copy: GroupRank {
            rank: tp_rank % copies,
            size: copies,
        },
    }
}

/// The dimension of `param` that is cut, with its axis.
pub(crate) fn cut_of(layout: &Layout, param: &Param) -> Option<(usize, Axis)> {
    param
        .axes()
        .iter()
        .copied()
        .enumerate()
        .find(|&(_, axis)| parts(layout, axis) > 1)
}

/// The box of `param` that a rank holds, and its place among the ranks that hold the same one.
pub(crate) fn held(layout: &Layout, param: &Param, tp_rank: usize) -> (Region, GroupRank) {
    let region = Region::new(
        param
            .axes()
            .iter()
            .map(|&axis| share(layout, axis, tp_rank).values(axis)),
    );
    let uncut = GroupRank {
        rank: tp_rank,
        size: layout.tp,
    };
    (
        region,
        cut_of(layout, param).map_or(uncut, |(_, axis)| share(layout, axis, tp_rank).copy),
    )
}

pub(crate) fn check(layout: &Layout, model: &Model) -> Result<()> {
    let tp = layout.tp;
    let axes = || model.params().iter().flat_map(Param::axes);
    let usual = Layout::default().split_axes;
    if let Some(name) = layout
        .split_axes
        .iter()
        .find(|&name| !usual.contains(name) && axes().all(|axis| axis.name() != name))
    {
        return Err(Error::Layout(format!(
            "split_axes names `{name}`, but no parameter has that axis; remove it"
        )));
    }
    let splits_heads = layout.split_axes.iter().any(|name| name == HEADS);
    if let Some(heads) =
        axes().find(|axis| splits_heads && axis.name() == HEADS && !axis.size().is_multiple_of(tp))
    {
        let count = heads.size();
        return Err(Error::Layout(format!(
            "tp {tp} cannot divide the model's {count} heads; use tp {}",
            divisors(count)
        )));
    }
    for param in model.params() {
        if let [first, second, ..] = param
            .axes()
            .iter()
            .filter(|&&axis| parts(layout, axis) > 1)
            .collect::<Vec<_>>()[..]
        {
            return Err(Error::Layout(format!(
                "`{}` has two axes that tp would cut, {first} and {second}; rename one, or drop it from split_axes",
                param.path()
            )));
        }
    }
    Ok(())
}
