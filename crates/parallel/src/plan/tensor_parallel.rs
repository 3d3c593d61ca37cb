//! Tensor parallelism: which rank holds which entries of a named axis.
//!
//! That is all that the engine decides. The all-reduces of Megatron's column- and row-parallel
//! layers follow from it, in `ashloom-core`'s `ops/exchange.rs`.

use ashloom_core::engine::{GroupRank, Share};
use ashloom_core::{Axis, Model, Param};
use ashloom_store::balanced;

use crate::error::{Error, Result};
use crate::layout::{Layout, divisors};

const HEADS: &str = "heads";
const KV_HEADS: &str = "kv_heads";

/// Into how many parts the layout cuts `axis`. With fewer parts than ranks, neighbours hold copies.
pub(crate) fn parts(layout: &Layout, axis: Axis) -> usize {
    let tp = layout.tp;
    let size = axis.size();
    match axis.name() {
        name if !is_split(layout, name) => 1,
        // KV heads must stay with the query heads that read them.
        KV_HEADS if !is_split(layout, HEADS) => 1,
        KV_HEADS if tp.is_multiple_of(size) => size,
        KV_HEADS if !size.is_multiple_of(tp) => 1,
        _ if size < tp => 1,
        _ => tp,
    }
}

/// The entries of `axis` that `tp_rank` holds.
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

/// Whether the layout lists the axis `name` among those to cut.
pub(crate) fn is_split(layout: &Layout, name: &str) -> bool {
    layout.split_axes.iter().any(|listed| listed == name)
}

pub(super) fn check(layout: &Layout, model: &Model) -> Result<()> {
    check_axes_exist(layout, model)?;
    check_heads_divide(layout, model)?;
    for param in model.params() {
        check_one_cut(layout, param)?;
    }
    Ok(())
}

/// A model need not have the default axes, but any other name is taken for a typing mistake.
fn check_axes_exist(layout: &Layout, model: &Model) -> Result<()> {
    let defaults = Layout::default().split_axes;
    for name in &layout.split_axes {
        let mut axes = model.params().iter().flat_map(Param::axes);
        if !defaults.contains(name) && axes.all(|axis| axis.name() != name) {
            return Err(Error::Layout(format!(
                "split_axes names `{name}`, but no parameter has that axis; remove it"
            )));
        }
    }
    Ok(())
}

/// Query heads must divide evenly, so that every rank's heads line up with the same pattern of KV heads.
fn check_heads_divide(layout: &Layout, model: &Model) -> Result<()> {
    if !is_split(layout, HEADS) {
        return Ok(());
    }
    let tp = layout.tp;
    for axis in model.params().iter().flat_map(Param::axes) {
        let count = axis.size();
        if axis.name() == HEADS && !count.is_multiple_of(tp) {
            return Err(Error::Layout(format!(
                "tp {tp} cannot divide the model's {count} heads; use tp {}",
                divisors(count)
            )));
        }
    }
    Ok(())
}

fn check_one_cut(layout: &Layout, param: &Param) -> Result<()> {
    let axes = param.axes().iter();
    let cut_axes: Vec<_> = axes.filter(|&&axis| parts(layout, axis) > 1).collect();
    if let [first, second, ..] = cut_axes[..] {
        return Err(Error::Layout(format!(
            "`{}` has two axes that tp would cut, {first} and {second}; rename one, or drop it from split_axes",
            param.path()
        )));
    }
    Ok(())
}
