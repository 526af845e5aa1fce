//! The minimal driver and `hca-soft`, with the bug that [`PLANTED`] names. The `BUGS` of each lists
//! them, each with a case that must catch it.

#![allow(
    unused_parens,
    unexpected_cfgs,
    dead_code,
    clippy::all,
    reason = "the source is generated"
)]

include!(concat!(env!("OUT_DIR"), "/minimal_driver.rs"));
include!(concat!(env!("OUT_DIR"), "/hca_soft.rs"));

thread_local! {
    pub static PLANTED: std::cell::Cell<&'static str> = const { std::cell::Cell::new("") };
}

fn is_planted(bug: &str) -> bool {
    PLANTED.get() == bug
}
