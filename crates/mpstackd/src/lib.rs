//! An edge proxy that bonds several uplinks with Multipath TCP.
