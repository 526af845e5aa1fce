//! Reads the operands of the commands.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hca_sim::topology::{LinkRate, LinkSpeed, LinkWidth};
use mad_core::wire::{Guid, Lid};

/// The length of the longest `MODULE#NAME` of an ibsim file.
const MAX_NAME_LEN: usize = 511;
/// A year, in seconds (policy).
const MAX_TIME: f64 = 365.0 * 86_400.0;

#[derive(Clone, Copy)]
pub(crate) enum Change {
    To(u64),
    By(u64),
}

/// A width, a speed, or both.
#[derive(Clone, Copy)]
pub(crate) struct PartialRate(Option<LinkWidth>, Option<LinkSpeed>);

impl PartialRate {
    pub(super) fn or(self, rest: LinkRate) -> LinkRate {
        LinkRate::new(self.0.unwrap_or(rest.width()), self.1.unwrap_or(rest.speed()))
    }
}

pub(super) fn partial_rate(text: &str) -> Result<PartialRate> {
    let parse = |text: String| text.parse::<LinkRate>();
    Ok(match (parse(format!("{text}SDR")), parse(format!("4x{text}"))) {
        (Ok(rate), _) => PartialRate(Some(rate.width()), None),
        (_, Ok(rate)) => PartialRate(None, Some(rate.speed())),
        _ => parse(text.into()).map(|it| PartialRate(Some(it.width()), Some(it.speed())))?,
    })
}

pub(crate) fn fraction(text: &str) -> Result<f64, String> {
    let fraction = text.parse().ok().filter(|rate| (0.0..=1.0).contains(rate));
    fraction.ok_or_else(|| "a rate is a fraction from 0 to 1, such as 0.05 for 5%".into())
}

/// To the server an empty name is the first host, which an unset shell variable must not select.
pub(crate) fn node_name(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "expected a node's description, id, GUID or LID");
    node_name_or_none(text)
}

pub(crate) fn node_name_or_none(text: &str) -> Result<String> {
    ensure!(text.len() <= MAX_NAME_LEN, "a node's name has at most {MAX_NAME_LEN} bytes");
    Ok(text.into())
}

/// In decimal, or in hexadecimal after `0x`.
pub(crate) fn number<T: TryFrom<u64>>(word: &str) -> Result<T> {
    let value =
        word.strip_prefix("0x").map_or_else(|| word.parse(), |it| u64::from_str_radix(it, 16));
    let value = value.ok().and_then(|value| value.try_into().ok());
    value.with_context(|| format!("expected a whole number of at most {} bits", 8 * size_of::<T>()))
}

pub(super) fn change(word: &str) -> Result<Change> {
    word.strip_prefix('+')
        .map_or_else(|| number(word).map(Change::To), |it| number(it).map(Change::By))
}

pub(super) fn base_lid(word: &str) -> Result<Lid> {
    let lid = number(word).ok().map(Lid::new).filter(|&lid| lid <= Lid::LAST_UNICAST);
    lid.context("expected a LID from 1 to 49151, or 0")
}

pub(super) fn guid(word: &str) -> Result<Guid> {
    let digits = word.strip_prefix("0x").unwrap_or(word).replace(':', "");
    let guid = u64::from_str_radix(&digits, 16).ok().filter(|&guid| guid != 0);
    guid.map(Guid::new).context("expected a GUID of up to 16 hexadecimal digits, other than 0")
}

/// A number that is not negative, times the unit that follows it.
fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (_, scale) =
        units.iter().find(|(unit, _)| unit.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits
        .parse::<f64>()
        .ok()
        .map(|value| value * scale)
        .filter(|value| (0.0..1e19).contains(value))
}

pub(crate) fn time(text: &str) -> Result<Duration> {
    let units = [("", 1.0), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let seconds = quantity(text, &units).filter(|&seconds| seconds <= MAX_TIME);
    seconds
        .map(Duration::from_secs_f64)
        .context("expected a time of up to a year, such as 500ms, 2.5s, 10m or 1h")
}

pub(super) fn bit_rate(text: &str) -> Result<u64> {
    let plain = ["b/s", "bps", "bit/s"].iter().find_map(|it| text.strip_suffix(it)).unwrap_or(text);
    let bits = quantity(plain, &[("", 1.0), ("k", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12)]);
    let bits = bits.filter(|&bits| bits == 0.0 || bits >= 1000.0);
    bits.map(|bits| bits as u64)
        .context("expected 0, or bits a second from 1k, such as 40G or 500M")
}
