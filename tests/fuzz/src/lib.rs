//! Each target takes any bytes, and panics only if the code under test has a bug.

mod card;
mod feeder;
mod link;
mod port;
mod qemu;
mod scenario;
mod soft;
mod topology;
mod umad;
mod wire;

use arbitrary::{Arbitrary, Unstructured};

/// A target's name, and the target.
pub type Target = (&'static str, fn(&[u8]));

/// Every target.
pub const TARGETS: [Target; 15] = [
    ("mads", |input| port::run(port::Focus::Mads, script(input))),
    ("rmpp", |input| port::run(port::Focus::Rmpp, script(input))),
    ("cm", |input| port::run(port::Focus::Cm, script(input))),
    ("topology", topology::run),
    ("state", |input| topology::run_state(script(input))),
    ("scenario", scenario::run),
    ("ibsim", scenario::run_do_lines),
    ("qemu", |input| qemu::run(script(input))),
    ("umad", |input| umad::run(&script(input))),
    ("link", |input| link::run(script(input))),
    ("wire", |input| wire::run(script(input))),
    ("soft", |input| soft::run_infiniband(script(input))),
    ("roce", |input| soft::run_roce(script(input))),
    ("lying-card", |input| card::run(card::Liar::Card, script(input))),
    ("lying-driver", |input| card::run(card::Liar::Driver, script(input))),
];

/// The steps that the input spells out, to its last byte.
fn script<'a, T: Arbitrary<'a>>(input: &'a [u8]) -> Vec<T> {
    let mut rest = Unstructured::new(input);
    std::iter::from_fn(|| if rest.is_empty() { None } else { rest.arbitrary().ok() }).collect()
}

/// Up to three changed bytes.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Edits([Option<(u8, u8)>; 3]);

impl Edits {
    fn apply(self, bytes: &mut [u8]) {
        for (place, value) in self.0.into_iter().flatten() {
            if let Some(byte) = bytes.get_mut(usize::from(place)) {
                *byte = value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_xoshiro::SplitMix64;
    use rand_xoshiro::rand_core::{RngCore, SeedableRng};

    #[test]
    fn each_target_survives_seeded_noise() {
        for (seed, (name, target)) in (0..20).flat_map(|seed| super::TARGETS.map(|it| (seed, it))) {
            let mut input = vec![0; 30 * seed as usize];
            SplitMix64::seed_from_u64(seed).fill_bytes(&mut input);
            let outcome = std::panic::catch_unwind(|| target(&input));
            assert!(outcome.is_ok(), "{name} failed with seed {seed}");
        }
    }
}
