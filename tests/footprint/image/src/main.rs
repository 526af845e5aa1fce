//! An image that links the no_std crates, to be measured and never run.
//!
//! It calls nothing. It lets the address of each function escape, so the compiler must keep all of
//! it and can assume nothing about its arguments.

#![cfg_attr(target_os = "none", no_std, no_main)]

macro_rules! reach {
    ($($function:expr),* $(,)?) => {
        core::hint::black_box::<&[_]>(const { &[$($function as *const ()),*] });
    };
}

#[cfg(target_os = "none")]
mod bare;
mod connections;
mod dispatcher;
mod driver;
mod mad_node;
mod plain_cm;
mod provider;
mod roce;
mod sharing;
mod small_parts;
mod soft;

fn main() {
    if cfg!(feature = "mad-node") {
        return mad_node::reach();
    }
    if cfg!(feature = "roce") {
        return roce::reach();
    }
    dispatcher::reach();
    if cfg!(feature = "plain-cm") {
        plain_cm::reach();
    }
    if cfg!(feature = "rmpp") {
        dispatcher::reach_rmpp();
    }
    if cfg!(feature = "connections") {
        connections::reach();
        sharing::reach();
    }
    if cfg!(feature = "everything") {
        driver::reach();
    }
    if cfg!(feature = "whole-api") {
        small_parts::reach();
        provider::reach();
        soft::reach();
    }
    #[cfg(all(feature = "whole-api", target_os = "none"))]
    include!(env!("WHOLE_API"));
    if cfg!(feature = "planted-panic") {
        reach![byte_of];
    }
}

/// The mistake that the link must find.
fn byte_of(mad: &mad_core::wire::Mad, offset: usize) -> u8 {
    mad.as_bytes()[offset]
}
