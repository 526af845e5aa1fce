//! One queue pair before a scripted peer, which sends what no sound peer would.

mod paths;
mod requester;
mod responder;
mod rig;
