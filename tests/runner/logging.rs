//! What `defmt` puts on its wire.

use mad_core::cm::CmError;
use mad_core::{Event, SendDone, SendFailure, SendId, runner};

fn has(value: &impl defmt::Format, bytes: &[u8]) -> bool {
    value.format(defmt::export::make_formatter());
    defmt::export::fetch_bytes().windows(bytes.len()).any(|window| window == bytes)
}

#[test]
fn errors_give_their_text_and_events_their_fields() {
    let error = runner::Error::Cm(CmError::ServiceTaken);
    assert!(has(&error, error.to_string().as_bytes()));

    let (tid, failure) = (0x1234_5678_9abc_u64, SendFailure::TimedOut);
    let event = Event::SendDone(SendDone::new(SendId::new(1), 0, tid, 0, Err(failure)));
    assert!(has(&event, &tid.to_le_bytes()) && has(&event, failure.to_string().as_bytes()));
}
