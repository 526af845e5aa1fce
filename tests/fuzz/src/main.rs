//! libFuzzer on the target that `FUZZ_TARGET` names. `make fuzz` builds and runs it.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let (name, names) = (std::env::var("FUZZ_TARGET"), fuzz::TARGETS.map(|(name, _)| name));
    let found = fuzz::TARGETS.into_iter().find(|(known, _)| name.as_deref() == Ok(known));
    found.unwrap_or_else(|| panic!("set FUZZ_TARGET to one of {names:?}")).1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
