//! The SA client and the connection manager.

use core::hint::black_box;

use mad_core::cm::{CmEvent, CmSlot, Listen};
use mad_core::sa::{SaEvent, SaSlot};
use mad_core::wire::PathRecord;

use crate::dispatcher::Port;

pub(crate) type SaSlots = &'static mut [SaSlot];
pub(crate) type CmSlots = &'static mut [CmSlot];
type SaClient = mad_core::sa::SaClient<SaSlots>;
type Cm = mad_core::cm::Cm<CmSlots>;

pub(crate) fn reach() {
    reach![
        SaClient::new,
        SaClient::capacity,
        SaClient::slots_in_use,
        SaClient::attach,
        SaClient::poll,
        SaClient::detach,
        SaClient::agent,
        SaClient::set_sa_key,
        SaClient::next_deadline,
        SaClient::next_event,
        SaClient::get::<PathRecord>,
        SaClient::get_table::<PathRecord>,
        SaClient::join,
        SaClient::register_service,
        SaClient::subscribe,
        SaClient::cancel,
        SaEvent::record::<PathRecord>,
        read_table,
        Cm::new,
        Cm::without_failover,
        Cm::capacity,
        Cm::slots_in_use,
        Cm::attach as fn(_, &'static mut Port, _) -> _,
        Cm::poll as fn(_, _, &'static mut Port, _, _) -> _,
        Cm::next_deadline,
        Cm::next_event,
        Cm::connection,
        listen,
        Cm::is_armed,
        CmEvent::ip_addresses,
        SaClient::set_context,
        Cm::detach,
        Cm::connect,
        Cm::accept,
        Cm::reject,
        Cm::disconnect,
        Cm::destroy,
        Cm::migrate,
        Cm::check_paths,
        Cm::send_req,
        Cm::send_mra,
        Cm::send_rep,
        Cm::send_rtu,
        Cm::send_dreq,
        Cm::send_drep,
        Cm::send_lap,
        Cm::send_apr,
        Cm::send_sidr_req,
        Cm::send_sidr_rep,
        Cm::notify_established,
        Cm::notify_migrated,
    ];
}

fn read_table(event: &SaEvent, port: &mut Port) {
    if let Ok(records) = SaEvent::table::<PathRecord, _>(event, port) {
        records.for_each(|record| _ = black_box(record));
    }
}

fn listen(cm: &mut Cm, listen: Listen) {
    _ = black_box((Cm::listen(cm, listen), Cm::listen_sidr(cm, listen)));
}
