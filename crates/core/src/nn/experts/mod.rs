//! Mixtures of experts.
//!
//! [`Moe`] is the usual layer, ready made. It is built from parts that a layer of your own can use too:
//!
//! 1. A [`Router`], or any tensor code, chooses each token's [`Experts`]. The result is a [`Routing`].
//! 2. [`Routing::dispatch`] takes the tokens to their experts, on whichever rank those are.
//! 3. [`Dispatched`] applies [`ExpertLinear`] layers, and gives each token the weighted sum of its results.
//!
//! No token is dropped, so the result depends on no capacity, and on no other token.

mod balance;
mod dispatched;
mod linear;
mod moe;
mod router;
mod routing;

pub use balance::BalancingBias;
pub use dispatched::Dispatched;
pub use linear::{ExpertLinear, Experts};
pub use moe::{Moe, MoeConfig};
pub use router::{Router, RouterConfig};
pub use routing::Routing;
