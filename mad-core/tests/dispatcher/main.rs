//! The dispatcher's rules, each against a device that does only what the test says.

mod directed_route;
mod embedding;
mod every_send_ends_once;
mod mistakes;
mod mock;
mod receiving;
mod recovery;
mod registration;
mod rig;
mod rmpp;
mod sending;
mod teardown;
