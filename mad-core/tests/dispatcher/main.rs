//! The dispatcher's rules, each against a device that does only what the test says.

mod directed_route;
mod embedding;
mod every_send_ends_once;
mod limits;
mod mistakes;
mod mock;
mod rebuilding;
mod receiving;
mod recovery;
mod registration;
mod reports;
mod rig;
mod rmpp;
mod sa_client;
mod sending;
mod services;
mod teardown;
mod tids;
