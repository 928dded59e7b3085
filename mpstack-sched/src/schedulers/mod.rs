//! The published schedulers, one to a file.

mod minrtt;
mod sttf;

pub use minrtt::MinRtt;
pub use sttf::Sttf;
