//! Untrusted bytes as text that is safe on a terminal.

/// Whether a character could move the cursor, break the line or reorder what is around it.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

/// The text, with `substitute` for each unsafe character and each byte that is not UTF-8.
pub(super) fn printable_with(bytes: &[u8], substitute: char) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.extend(chunk.valid().chars().map(|c| if is_unsafe(c) { substitute } else { c }));
        text.extend(chunk.invalid().iter().map(|_| substitute));
    }
    text
}

/// The text, with U+FFFD for whatever is not safe to print.
pub fn printable(bytes: &[u8]) -> String {
    printable_with(bytes, char::REPLACEMENT_CHARACTER)
}

/// The start of the text, for quoting in a message.
pub(super) fn excerpt(bytes: &[u8]) -> String {
    const LENGTH: usize = 100;
    let start = bytes.iter().take(LENGTH).map(|&byte| if byte == b'\t' { b' ' } else { byte });
    printable(&start.collect::<Vec<u8>>()) + if bytes.len() > LENGTH { "..." } else { "" }
}

/// The value of one to sixteen hexadecimal digits.
pub(super) fn hexadecimal(digits: &[u8]) -> Option<u64> {
    if !(1..=16).contains(&digits.len()) {
        return None;
    }
    digits
        .iter()
        .try_fold(0, |value, &digit| Some(value << 4 | u64::from(char::from(digit).to_digit(16)?)))
}

/// Two hexadecimal digits for each byte.
pub(super) fn hexadecimal_digits(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
