//! `mpstack-lab sim`: a scenario on the real core and a virtual clock.

mod calls;
mod command;
mod entrant;
mod fetch;
mod flows;
mod household;
mod html;
mod linux_buffers;
mod meter;
mod piecemeal;
mod player;
mod reordering;
mod setup;
pub(crate) mod small_queues;
mod summary;
mod surroundings;
mod timeline;
mod tunnel;
mod workloads;

pub use command::{Args, parse_schedulers, run};
pub use entrant::Entrant;
pub use meter::Outcome;
pub use player::Playback;
pub use reordering::Delays;
pub use setup::Setup;
pub use summary::{Comparison, Contender, Summary, compare};
pub use timeline::{PathSample, SegmentTrip, Timeline};
