//! Unmodified programs of libibverbs and librdmacm on simulated hosts, as a plain user.

mod faults;
mod lab;
#[path = "../tools/process.rs"]
#[expect(dead_code, reason = "the tools' tests use the rest")]
mod process;
mod programs;
mod rules;
mod wire;
