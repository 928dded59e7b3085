//! The real core on the simulated network. `MPSTACK_SIM_LOG=1` shows every packet of a test.

mod basics;
mod closing;
mod costly_links;
mod datagrams;
mod estimates;
mod extensions;
mod fairness;
mod families;
mod faults;
mod guessing;
mod household;
mod options;
mod paths;
mod random;
mod schedulers;
mod simulator;
mod support;
