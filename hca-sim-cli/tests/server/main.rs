//! The server and the preloaded library, with a C client of our own and no outside tool.

mod commands;
mod do_lines;
mod files;
mod guests;
mod library;
mod misbehaviour;
mod outputs;
mod qemu;
mod rig;
mod signals;
mod wires;
