//! Which device a rank computes on. Everything else uses the answer given here.

mod assign;
mod choice;
mod found;
mod inventory;

pub(crate) use choice::Backend;
pub use choice::DeviceChoice;
pub(crate) use found::{Found, synchronize};
