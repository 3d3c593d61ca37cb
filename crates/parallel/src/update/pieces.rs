//! Joins the windows of a parameter into the whole, and cuts the whole into windows again.
//!
//! This undoes and redoes the two cuts of a [`Placement`]: tensor parallelism's cut of one dimension
//! into boxes, and ZeRO's cut of each box into flat windows. Of stacked experts, the whole is
//! those that the ranks in question hold. Nothing here communicates.

use std::collections::BTreeMap;
use std::ops::Range;

use ashloom_core::{Param, host};
use burn::Tensor;

use crate::plan::Placement;

/// A parameter seen as three dimensions, with the one that tensor parallelism cuts in the middle.
struct BoxView {
    whole_shape: [usize; 3],
    /// The part of the middle dimension that one rank holds.
    held: Range<usize>,
}

impl BoxView {
    fn of(param: &Param, placement: &Placement) -> Self {
        let whole = placement.own_experts_of(&param.shape());
        let Some(cut) = &placement.cut else {
            return Self {
                whole_shape: [1, whole.len(), 1],
                held: 0..whole.len(),
            };
        };
        let shape: Vec<usize> = whole.ranges().iter().map(Range::len).collect();
        let before = shape[..cut.dim].iter().product();
        let after = shape[cut.dim + 1..].iter().product();
        Self {
            whole_shape: [before, shape[cut.dim], after],
            held: cut.share.values(cut.axis),
        }
    }

    fn held_shape(&self) -> [usize; 3] {
        let [before, _, after] = self.whole_shape;
        [before, self.held.len(), after]
    }
}

/// The whole of `param`, flat. `windows` must hold each value once, with those of each box in order.
pub(super) fn join<'a>(
    param: &Param,
    windows: impl Iterator<Item = (&'a Placement, Tensor<1>)>,
) -> Tensor<1> {
    // Boxes are known by where they start.
    let mut boxes = BTreeMap::new();
    for (placement, window) in windows.filter(|(_, window)| window.dims() != [0]) {
        let view = BoxView::of(param, placement);
        let (_, windows_of_box) = boxes.entry(view.held.start).or_insert((view, Vec::new()));
        windows_of_box.push(window);
    }

    let mut joined_boxes = Vec::new();
    for (view, windows_of_box) in boxes.into_values() {
        joined_boxes.push(host::join(windows_of_box, 0).reshape(view.held_shape()));
    }
    host::flatten(host::join(joined_boxes, 1))
}

/// Cuts the whole of one parameter into the windows of any ranks.
pub(super) struct Cutter<'a> {
    param: &'a Param,
    whole: Tensor<1>,
    /// The boxes cut so far, flat, by where they start. Many ranks share a box.
    boxes: BTreeMap<usize, Tensor<1>>,
}

impl<'a> Cutter<'a> {
    pub(super) fn new(param: &'a Param, whole: Tensor<1>) -> Self {
        Self {
            param,
            whole,
            boxes: BTreeMap::new(),
        }
    }

    /// The window that `placement` stores. Unless that is the whole it is a copy, since a view would
    /// keep the whole alive.
    pub(super) fn window(&mut self, placement: &Placement) -> Tensor<1> {
        let stored = &placement.stored;
        if [stored.len()] == self.whole.dims() {
            return self.whole.clone();
        }
        let copy = host::zeros(stored.len(), &self.whole.device());
        if stored.is_empty() {
            return copy;
        }

        let BoxView { whole_shape, held } = BoxView::of(self.param, placement);
        let held_values = self.boxes.entry(held.start).or_insert_with(|| {
            let whole = self.whole.clone().reshape(whole_shape);
            host::flatten(whole.narrow(1, held.start, held.len()))
        });
        copy.slice_assign(0..stored.len(), host::window(held_values, stored.window()))
    }
}
