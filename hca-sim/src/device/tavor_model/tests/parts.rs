//! Parts of the card on their own, with no bring-up.

use super::super::breach::Rule;
use super::super::command::{CommandRegister, Status};
use super::super::doorbell::Doorbells;

#[test]
fn the_command_register_is_busy_from_the_go_bit_until_the_command_ends() {
    let mut register = CommandRegister::default();
    assert!(register.write(5, 0x1234 << 16).unwrap().is_none());
    let command = register.write(6, 0b11 << 22 | 0x2031).unwrap().unwrap();
    assert_eq!((command.opcode, command.op_modifier, command.event_token), (0x31, 2, Some(0x1234)));
    assert_eq!(register.write(0, 1).err().map(|breach| breach.rule), Some(Rule::CommandWhileBusy));
    register.finish(Status::NO_REPLY, 7 << 32 | 8);
    assert_eq!([3, 4, 6].map(|index| register.read(index)), [7, 8, 0x3040_2031]);
    assert!(register.write(0, 1).unwrap().is_none());
}

#[test]
fn halves_of_doorbells_pair_up_within_their_own_page() {
    let mut doorbells = Doorbells::new(1).unwrap();
    let mut write = |offset, word: u32| doorbells.write(offset, &word.to_be_bytes()).unwrap();
    assert!(write(0x2010, 1).is_none() && write(0x4020, 2).is_none());
    let doorbell = write(0x2014, 3).unwrap();
    assert_eq!((doorbell.offset, doorbell.words), (0x10, [1, 3]));
    assert!(doorbell.check_page(1).is_ok() && doorbell.check_page(2).is_err());
}
