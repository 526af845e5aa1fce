//! INIT_HCA: the driver's plan for the tables in DDR.
//!
//! The model keeps its contexts elsewhere, so a bad plan would do it no harm. It is refused
//! because it would corrupt a real card.

use std::ops::Range;

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, quad, word};
use super::cq::CompletionQueues;
use super::doorbell::Doorbells;
use super::eq::EventQueues;
use super::hca::Hca;
use super::memory::Memory;
use super::multicast::Groups;
use super::qp::QueuePairs;
use super::query::{CQS, EQS, EXTENDED_QP_ENTRY_LEN, QPS, REGIONS, Resource, SRQS};
use super::region::Regions;
use super::srq::SharedQueues;

/// The parts of DDR that have been given to tables.
struct Layout<'a> {
    memory: &'a Memory,
    taken: Vec<(&'static str, Range<u64>)>,
}

impl Layout<'_> {
    fn place(&mut self, name: &'static str, base: u64, len: u64) -> Result<(), Breach> {
        let refuse = |why: &str| Rule::BadParameter.broken(format!("the {name} table {why}"));
        // The low bits of some bases hold the table's size.
        let start = self.memory.ddr_offset(base & !0x1f, len);
        let start = start.ok_or_else(|| refuse("is not in DDR below the firmware"))?;
        let overlaps =
            |(_, other): &&(_, Range<u64>)| other.start < start + len && start < other.end;
        if let Some((other, _)) = self.taken.iter().find(overlaps) {
            return Err(refuse(&format!("overlaps the {other} table")));
        }
        self.taken.push((name, start..start + len));
        Ok(())
    }

    fn place_contexts(
        &mut self,
        name: &'static str,
        resource: &Resource,
        base: u64,
        log_len: u8,
    ) -> Result<(), Breach> {
        if log_len > resource.log_max {
            return Err(Rule::BadParameter.broken(format!("the {name} table is over the limit")));
        }
        self.place(name, base, u64::from(resource.entry_len) << log_len)
    }
}

pub(super) fn build(inbox: &[u8; 0x140], memory: &Memory) -> Result<(Hca, Regions), Breach> {
    let [log_qps, log_srqs, log_cqs, log_eqs, log_regions] =
        [0x37, 0x4f, 0x57, 0x87, 0xfb].map(|at| inbox[at] & 0x1f);
    let hash_len = bits(word(inbox, 0xd4), 16, 0);
    let groups = Groups::new(inbox[0xd3], inbox[0xdb], hash_len)?;

    let mut layout = Layout { memory, taken: Vec::new() };
    layout.place_contexts("QP", &QPS, quad(inbox, 0x30), log_qps)?;
    if log_srqs > 0 {
        layout.place_contexts("SRQ", &SRQS, quad(inbox, 0x48), log_srqs)?;
    }
    layout.place_contexts("CQ", &CQS, quad(inbox, 0x50), log_cqs)?;
    layout.place_contexts("EQ", &EQS, quad(inbox, 0x80), log_eqs)?;
    layout.place_contexts("MPT", &REGIONS, quad(inbox, 0xf0), log_regions)?;
    let extended_len = u64::from(EXTENDED_QP_ENTRY_LEN) << log_qps;
    layout.place("extended QP", quad(inbox, 0x60), extended_len)?;
    // The card is not told where this one ends.
    layout.place("MTT", quad(inbox, 0x100), 1)?;
    if groups.table_len() > 0 {
        layout.place("multicast", quad(inbox, 0xc0), groups.table_len())?;
    }

    let hca = Hca {
        eqs: EventQueues::new(log_eqs),
        cqs: CompletionQueues::new(log_cqs),
        qps: QueuePairs::new(log_qps),
        srqs: SharedQueues::new(log_srqs),
        checks_vector_port: bit(word(inbox, 0x14), 0),
        is_host_big_endian: bit(word(inbox, 0x14), 1),
        groups,
        doorbells: Doorbells::new(inbox[0x12b])?,
        ..Hca::default()
    };
    Ok((hca, Regions::new(log_regions, 1 << REGIONS.log_reserved)))
}
