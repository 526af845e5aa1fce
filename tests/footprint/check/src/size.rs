//! Measures the image for Cortex-M, and holds each figure to its limit.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use crate::api;
use crate::image::{Contents, SMALLEST};

const KIB: u64 = 1024;
const FRAMES_SHOWN: usize = 5;
const DATA_PATH: &[&str] = &[
    "hca_mthca::data",
    "hca_mthca::verbs",
    "provider::objects",
    "provider::table",
    "transport::requester",
    "transport::responder",
];
const AGENTS: &[&str] = &["StackPort<S>::serve", "sma::blocks", "sma::port_info", "mad_core::pma"];

pub(crate) fn report() -> Result<()> {
    // What is inlined, and so each frame, differs from one image to the next.
    let (mut frames, mut endpoint_memory) = (BTreeMap::new(), 0);
    let mut measure = |contents| {
        let bytes = SMALLEST.link(contents)?;
        let image = object::File::parse(&bytes[..])?;
        add_frames(&image, &mut frames)?;
        let size_of = |name| anyhow::Ok(image.symbol_by_name(name).context(name)?.size());
        match contents {
            Contents::MadNode | Contents::CmOnly => forbid(&image, DATA_PATH, "no data QPs")?,
            Contents::RoceStack => forbid(&image, AGENTS, "only Ethernet ports")?,
            Contents::Roce => endpoint_memory = size_of("ENDPOINT")?,
            _ => {}
        }
        anyhow::Ok((code_len(&image), (size_of("SMALL_PORT")?, size_of("CM_SLOT")?)))
    };
    let api = api::list()?;
    let (dispatcher, (small_port, cm_slot)) = measure(Contents::Dispatcher)?;
    let (mad_node, _) = measure(Contents::MadNode)?;
    let (plain_cm, _) = measure(Contents::PlainCm)?;
    let (with_rmpp, _) = measure(Contents::WithRmpp)?;
    let (with_connections, _) = measure(Contents::WithConnections)?;
    let (everything, _) = measure(Contents::Everything)?;
    let (roce, _) = measure(Contents::Roce)?;
    let (roce_stack, _) = measure(Contents::RoceStack)?;
    let (cm_only, _) = measure(Contents::CmOnly)?;
    measure(Contents::WholeApi(&api))?;

    let mut frames: Vec<_> = frames.into_iter().map(|(name, bytes)| (bytes, name)).collect();
    frames.sort_by(|a, b| b.cmp(a));
    let figures = [
        ("Code: dispatcher, SMA and PMA", dispatcher, 24 * KIB),
        ("Code: and RMPP", with_rmpp, 40 * KIB),
        ("Code: and the SA client, CM and Stack", with_connections, 94 * KIB),
        ("Code: and hca-mthca with its verbs", everything, 160 * KIB),
        ("Code: a MAD-only node with hca-mthca", mad_node, 56 * KIB),
        ("Code: a CM without failover, alone", plain_cm - dispatcher, 24 * KIB),
        ("Code: a RoCE endpoint with the CM", roce, 80 * KIB),
        ("Code: the same in a Stack", roce_stack, 84 * KIB),
        ("Code: the same with no QP of its own", cm_only, 52 * KIB),
        ("Memory: that endpoint, with one QP", endpoint_memory, 24 * KIB),
        ("Memory: a slot of the CM", cm_slot, 5 * KIB / 2),
        ("Memory: a small port with SMA and PMA", small_port, 8 * KIB),
        ("Stack: the largest frame", frames.first().context("no frames")?.0, KIB),
    ];

    println!("{SMALLEST}\n\n{:<40}{:>8}{:>8}", "", "bytes", "limit");
    for (what, bytes, limit) in figures {
        println!("{what:<40}{bytes:>8}{limit:>8}");
    }
    println!("\nThe largest frames");
    for (bytes, function) in frames.iter().take(FRAMES_SHOWN) {
        println!("{bytes:>6}  {function}");
    }
    for (what, bytes, limit) in figures {
        ensure!(bytes <= limit, "\"{what}\" is {bytes} bytes, and its limit is {limit}");
    }
    Ok(())
}

fn forbid(image: &object::File<'_>, parts: &[&str], contents: &str) -> Result<()> {
    for symbol in image.symbols() {
        let name = format!("{:#}", rustc_demangle::demangle(symbol.name()?));
        let is_forbidden = parts.iter().any(|part| name.contains(part));
        ensure!(!is_forbidden, "an image with {contents} links {name}");
    }
    Ok(())
}

/// Instructions and constants: what goes into flash.
fn code_len(image: &object::File<'_>) -> u64 {
    use SectionKind::{Data, ReadOnlyData, ReadOnlyString, Text};
    let is_code = |kind| matches!(kind, Text | ReadOnlyData | ReadOnlyString | Data);
    image.sections().filter(|section| is_code(section.kind())).map(|section| section.size()).sum()
}

/// Keeps the largest frame of each function. LLVM writes an address and a ULEB128 size for each.
fn add_frames(image: &object::File<'_>, frames: &mut BTreeMap<String, u64>) -> Result<()> {
    // The low bit of an address says that the code is Thumb.
    let names: BTreeMap<_, _> = image
        .symbols()
        .filter(|symbol| symbol.size() != 0)
        .map(|symbol| (symbol.address() & !1, symbol.name().unwrap_or("?")))
        .collect();
    let mut rest = image.section_by_name(".stack_sizes").context("no stack sizes")?.data()?;
    while let Some((address, tail)) = rest.split_first_chunk() {
        let last = tail.iter().position(|byte| byte & 0x80 == 0).context("a cut stack size")?;
        let (size, tail) = tail.split_at(last + 1);
        let bytes = size.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
        let name = names.get(&u64::from(u32::from_le_bytes(*address) & !1)).unwrap_or(&"?");
        let frame = frames.entry(format!("{:#}", rustc_demangle::demangle(name))).or_default();
        (*frame, rest) = (bytes.max(*frame), tail);
    }
    Ok(())
}
