//! Sharing what is limited among keys, their clients and their devices.
//!
//! Whatever is full takes from whoever holds most, so a party that asks for little always gets it.

mod gate;
mod holdings;
mod owner;
mod quota;
mod table;

pub use gate::Gate;
pub use owner::{Device, Owner, spread};
pub use quota::{Quota, Share};
pub use table::Table;
