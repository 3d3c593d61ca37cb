//! `ashloom report`.

use std::path::PathBuf;

use clap::Args;

use super::output::print;
use crate::train::{Result, report};

#[derive(Args)]
#[command(after_help = "Example:\n  ashloom report runs/* --to report.html")]
pub(super) struct Report {
    /// Run folders; the runs may be under way
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    to: PathBuf,
}

impl Report {
    pub(super) fn run(self) -> Result<()> {
        report(&self.runs, &self.to)?;
        print(&format!("wrote {}\n", self.to.display()))
    }
}
