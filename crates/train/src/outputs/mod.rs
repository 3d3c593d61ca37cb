//! The one place that decides whether a path may be written or removed.
//!
//! Ashloom replaces only what it can prove that it wrote, and never an input of the same command.
//! Every command asks its [`Guard`] before any work starts, and gets either leave to go on or an
//! error that names the file.
//!
//! | output | what proves that it is Ashloom's | module |
//! |---|---|---|
//! | a checkpoint | its manifest, which lists its files | `model_folder` |
//! | an export | its index, which lists its files | `model_folder` |
//! | a run folder | the first line of its `config.toml`, or its checkpoints | `run_folder` |
//! | a trace | its first event | `guard` |
//! | a report, or the scores of examples | its first bytes | `guard` |
//! | token files | an index that fits the `.bin` | the caller, `data::prepare` |

mod guard;
pub(crate) mod model_folder;
mod own;
mod paths;
pub(crate) mod run_folder;

pub(crate) use guard::{Guard, is_trace, starts_with};
pub(crate) use own::{model_files_in, run_files_in};
pub(crate) use paths::real_path;
