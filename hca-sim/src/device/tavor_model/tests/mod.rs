//! The model under a small host that does as Linux does. Its numbers are written out on purpose,
//! so that a wrong constant in the model does not hide itself.

mod breaches;
mod firmware;
mod host;
mod linux;
mod long_messages;
mod management;
mod nonsense;
mod parts;
mod queues;
mod rings;
mod shared;
mod transport;

#[test]
fn the_manual_explains_every_breach() {
    let manual = include_str!("../../../../docs/card-model.md");
    for rule in super::breach::Rule::ALL {
        assert!(manual.contains(&format!("| `{}` |", rule.name())), "{}", rule.name());
    }
}
