//! An engine's methods for saving. The work is that of its `Saver`.

use super::parts::Engine;
use crate::checkpoint::{Save, SaveReport};
use crate::error::{Error, Result};

impl Engine {
    /// Streams the weights and optimizer state into a checkpoint, and waits until it is committed.
    ///
    /// If any rank fails, or holds a value that is not finite, every rank gets an error and nothing
    /// is committed.
    pub fn save(&mut self, save: Save) -> Result<SaveReport> {
        self.start_save(save)?;
        let report = self.finish_save()?;
        report.ok_or_else(|| Error::Misuse("the save vanished".into()))
    }

    /// Starts [`Engine::save`] in the background, of the state as it is now.
    ///
    /// Forward and backward passes go on freely. An update waits only while what is unwritten exceeds
    /// the budget. Dropping the engine before [`Engine::finish_save`] abandons the save.
    #[doc(alias = "async_save")]
    pub fn start_save(&mut self, save: Save) -> Result<()> {
        self.check_intact()?;
        self.saver.start(save, &self.plan, &self.mesh, &self.stores)
    }

    /// Whether [`Engine::finish_save`] would have to wait.
    pub fn is_saving(&self) -> bool {
        self.saver.is_writing()
    }

    /// Waits for the save that was started, if any, and gives its result. Ranks may call this at
    /// different times.
    pub fn finish_save(&mut self) -> Result<Option<SaveReport>> {
        self.saver.finish()
    }
}
