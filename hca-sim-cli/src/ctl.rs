//! `hca-sim ctl`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::control::Control;
use crate::ipc;
use crate::output::print;
use crate::paths::Socket;

pub(crate) fn send(socket: &Socket, control: &Control) -> Result<()> {
    let words = words(control);
    let fields: Vec<&str> =
        std::iter::once("ctl").chain(words.iter().map(String::as_str)).collect();
    let result = ipc::request(&socket.path()?, &fields)?;
    if result.is_empty() {
        return Ok(());
    }
    let counts: BTreeMap<String, u64> =
        serde_json::from_str(&result).context("the server's answer cannot be read")?;
    let json = serde_json::to_string_pretty(&counts)?;
    print(|output| writeln!(output, "{json}"))
}

fn words(control: &Control) -> Vec<String> {
    let (verb, target, rest) = match control {
        Control::LinkDown(target) => ("link-down", target, vec![]),
        Control::LinkUp(target) => ("link-up", target, vec![]),
        Control::Drop { target, rate } => ("drop", target, vec![rate.to_string()]),
        Control::SendError { target, rate } => ("send-error", target, vec![rate.to_string()]),
        Control::Counter { target, name, value } => {
            ("counter", target, vec![name.name().into(), value.to_string()])
        }
        Control::Stats => return vec!["stats".into()],
        Control::Card { node } => return vec!["card".into(), "--".into(), node.clone()],
    };
    [vec![verb.into(), "--".into(), target.node.clone(), target.port.to_string()], rest].concat()
}
