//! The whole stack on simulated fabrics. Each scenario runs unchanged on every driver.

#[macro_use]
extern crate stack_tests;

mod agents;
mod cm;
mod conformance;
mod data;
mod devices;
mod discovery;
mod faults;
mod lab;
mod long_messages;
mod long_messages_under_loss;
mod manual;
mod other_service;
mod power;
mod reconnect;
mod sa;
mod service;
mod sickness;
mod storm;
mod subnet;
mod tavor;
mod two_subnets;
mod waiting;
