//! Whether a layout suits a model.

use ashloom_core::Model;

use super::stages::Stages;
use super::tensor_parallel;
use crate::error::Result;
use crate::layout::Layout;

impl Layout {
    /// Checks that the layout can run `model`.
    pub fn check(&self, model: &Model) -> Result<()> {
        self.check_sizes()?;
        tensor_parallel::check(self, model)?;
        Stages::new(self, model)?;
        Ok(())
    }
}
