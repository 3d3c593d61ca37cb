//! Whether a layout suits a model.

use ashloom_core::Model;

use super::stages::Stages;
use super::tensor_parallel;
use crate::error::{Error, Result};
use crate::layout::Layout;

impl Layout {
    /// Checks that the layout can run `model`.
    pub fn check(&self, model: &Model) -> Result<()> {
        self.check_sizes()?;
        tensor_parallel::check(self, model)?;
        check_experts(self, model)?;
        check_context(self, model)?;
        Stages::new(self, model)?;
        Ok(())
    }
}

fn check_experts(layout: &Layout, model: &Model) -> Result<()> {
    let ep = layout.ep;
    let Some(experts) = model.experts() else {
        if ep > 1 {
            return Err(Error::Layout(format!(
                "ep {ep} divides experts, and the model has none; use ep 1"
            )));
        }
        return Ok(());
    };

    if ep > experts {
        let largest = (1..=experts).rfind(|&ep| layout.data_ranks().is_multiple_of(ep));
        return Err(Error::Layout(format!(
            "ep {ep} cannot divide the model's {experts} experts; use ep {}",
            largest.unwrap_or(1)
        )));
    }
    if tensor_parallel::is_split(layout, "experts") {
        return Err(Error::Layout(
            "split_axes names `experts`, which only ep can divide; remove it, and set ep".into(),
        ));
    }
    Ok(())
}

/// A rank sees only its own positions, except within attention.
fn check_context(layout: &Layout, model: &Model) -> Result<()> {
    let cp = layout.cp;
    match model.parts().iter().find(|part| !part.is_tokenwise()) {
        Some(part) if cp > 1 => Err(Error::Layout(format!(
            "cp {cp} cannot split {part}, which may mix tokens outside attention; if it does not, let its \
             `is_tokenwise` return true, and otherwise use dp {} with cp 1",
            layout.data_ranks()
        ))),
        _ => Ok(()),
    }
}
