//! Compare Multipath TCP schedulers in simulation and on emulated links.
