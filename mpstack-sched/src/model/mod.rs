//! Estimates and mechanisms that several schedulers share.

mod growth;
mod order;
mod unblock;

pub(crate) use growth::Window;
pub(crate) use order::{ranked, retag};
pub(crate) use unblock::Unblocker;
