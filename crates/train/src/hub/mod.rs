//! Models and tokenizers by their names on the Hugging Face Hub.
//!
//! [`fetch`] fills the cache that Hugging Face's own libraries use, and returns the folder of one
//! commit. That commit is recorded with a run, so that the run means the same files even after the
//! repository's branch has moved on.
//!
//! Names are parsed in every build. Downloading needs the `hub` feature.

#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod name;
#[cfg(feature = "hub")]
mod repository;
#[cfg(feature = "hub")]
mod settings;
mod snapshot;

#[cfg(feature = "hub")]
pub(crate) use download::fetch;
pub(crate) use name::HubName;
pub(crate) use snapshot::Wanted;

#[cfg(not(feature = "hub"))]
pub(crate) fn fetch(name: &HubName, _: Wanted) -> crate::Result<snapshot::Snapshot> {
    Err(crate::Error::Input(format!(
        "`{name}` is no path that exists, and this build cannot download; enable the `hub` \
         feature, or give a folder"
    )))
}
