//! The published schedulers, one to a file.

mod blest;
mod daps;
mod ecf;
mod etc;
mod minrtt;
mod otias;
mod qaware;
mod redundant;
mod roundrobin;
mod sos;
mod sttf;

pub use blest::Blest;
pub use daps::Daps;
pub use ecf::Ecf;
pub use etc::Etc;
pub use minrtt::MinRtt;
pub use otias::Otias;
pub use qaware::QAware;
pub use redundant::Redundant;
pub use roundrobin::RoundRobin;
pub use sos::Sos;
pub use sttf::Sttf;
