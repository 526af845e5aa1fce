//! Reads the values of a file of vectors, and compares results with them.

use std::format;
use std::vec::Vec;

use mad_core::driver::CompletionStatus;
use mad_core::wire::{Gid, Lid, Rate};
use mad_core::{GlobalRoute, Route};
use serde_json::{Value, json};

use super::mock::hex;
use crate::hw::wqe::DataSegment;

pub(super) fn number(value: &Value) -> u64 {
    match value.as_str() {
        Some(text) => u64::from_str_radix(text.strip_prefix("0x").unwrap(), 16).unwrap(),
        None => value.as_u64().unwrap_or_else(|| panic!("{value} is not a number")),
    }
}

pub(super) fn word(value: &Value) -> u32 {
    number(value) as u32
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether the bytes are as in a pattern, in which `..` is any byte.
pub(super) fn fits(pattern: &Value, bytes: &[u8]) -> bool {
    let pairs = pattern.as_str().unwrap().as_bytes().chunks(2);
    pairs.len() == bytes.len()
        && pairs
            .zip(bytes)
            .all(|(pair, byte)| pair == b".." || pair == format!("{byte:02x}").as_bytes())
}

pub(super) fn route_of(av: &Value) -> Route {
    let rate = match av["static_rate"].as_str().unwrap() {
        "full" => 0,
        "2.5" => 2,
        "5" => 5,
        "10" => 3,
        other => panic!("unknown rate {other}"),
    };
    let route = Route::to(Lid::new(number(&av["dlid"]) as u16))
        .with_service_level(number(&av["sl"]) as u8)
        .with_path_bits(number(&av["path_bits"]) as u8)
        .with_static_rate(Rate::new(rate));
    let (grh, gid) = (&av["grh"], |text| Gid::from_octets(hex(text).try_into().unwrap()));
    if grh.is_null() {
        return route;
    }
    route.with_global(
        GlobalRoute::new(gid(&grh["sgid"]), gid(&grh["dgid"]))
            .with_traffic_class(number(&grh["tclass"]) as u8)
            .with_flow_label(word(&grh["flow_label"]))
            .with_hop_limit(number(&grh["hop_limit"]) as u8),
    )
}

pub(super) fn has_flag(request: &Value, flag: &str) -> bool {
    list(&request["flags"]).iter().any(|given| given == flag)
}

pub(super) fn gather(request: &Value) -> impl Iterator<Item = DataSegment> {
    let segment = |sge: &Value| {
        DataSegment::new(word(&sge["lkey"]), number(&sge["addr"]), word(&sge["length"]))
    };
    list(&request["sges"]).iter().map(segment)
}

pub(super) fn requests_of(step: &Value) -> Vec<Value> {
    let Some(count) = step["repeat"].as_u64() else { return list(&step["wrs"]).to_vec() };
    let nth = |n| {
        let mut request = step["first"].clone();
        request["wr_id"] = json!(number(&request["wr_id"]) + n);
        for sge in request["sges"].as_array_mut().unwrap() {
            sge["addr"] = json!(number(&sge["addr"]) + n * number(&step["addr_step"]));
        }
        request
    };
    (0..count).map(nth).collect()
}

pub(super) fn span(wqe: &Value) -> core::ops::Range<usize> {
    let start = number(&wqe["offset"]) as usize;
    start..start + wqe["bytes"].as_str().unwrap().len() / 2
}

pub(super) fn pairwise<T>(
    expected: &Value,
    actual: &[T],
    agree: impl Fn(&Value, &T) -> bool,
) -> bool {
    list(expected).len() == actual.len()
        && list(expected).iter().zip(actual).all(|(e, a)| agree(e, a))
}

pub(super) fn completion_fits(expected: &Value, actual: &Value) -> bool {
    expected.as_object().unwrap().iter().all(|(name, value)| {
        match (name.as_str(), value.as_str()) {
            // A status is named by the start of its text: "remote_access" for "remote access error".
            ("status", Some(label)) => {
                let text = format!("{}", CompletionStatus::new(number(&actual[name]) as u8));
                let words = text.split(' ').map(str::to_lowercase);
                label
                    .split('_')
                    .zip(words)
                    .all(|(given, word)| word.starts_with(given.trim_end_matches('y')))
            }
            (_, Some(text)) if text.starts_with("0x") => actual[name] == number(value),
            _ => actual[name] == *value,
        }
    })
}
