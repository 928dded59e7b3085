//! The failures that users of bonded links report, each with the behaviour that is right.

mod addresses;
mod floods;
mod hard_links;
mod lost_signals;
mod middleboxes;
mod mtu;
mod opening;
mod outages;
mod resources;
mod wrapping;
