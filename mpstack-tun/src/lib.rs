//! The Linux host side of mpstack: TUN device, routes, NAT and link events.
