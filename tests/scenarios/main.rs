//! The whole stack on simulated fabrics. Each scenario runs unchanged on every driver.

#[macro_use]
mod lab;

mod agents;
mod cm;
mod conformance;
mod data;
mod discovery;
mod faults;
mod long_messages;
mod sa;
mod storm;
mod subnet;
mod tavor;
