//! The tag store against a model, the schedulers against their papers, and all of them in a
//! small transport.

mod backlog;
mod choosing;
mod frozen;
mod in_order;
mod lowest_rtt;
mod planning;
mod simple;
mod streams;
mod transport;
