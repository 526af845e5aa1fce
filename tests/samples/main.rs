//! Real clusters' dumps and real cards' packets, from the folder that `SAMPLES` names.

mod capture;
mod connections;
mod dumps;

use std::path::PathBuf;

fn sample(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("SAMPLES").expect("run `make interop SAMPLES=DIR`")).join(name)
}
