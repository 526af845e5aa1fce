//! The driver against a mock firmware, and against the bytes that other drivers produce.

mod contexts;
mod data;
mod lifecycle;
mod lying_card;
mod management;
mod mock;
mod rig;
mod schema;
mod vectors;
