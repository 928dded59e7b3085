//! Link models and a virtual-clock network that runs the mpstack core.
