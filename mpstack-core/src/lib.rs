//! TCP and Multipath TCP (RFC 8684) as a state machine without I/O.
