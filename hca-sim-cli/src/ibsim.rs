//! Carries out the `do` lines of an ibsim file.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use hca_sim::__private::printable;
use hca_sim::Fabric;
use mad_core::wire::{Guid, Lid};

use crate::control::{Change, Control, ErrorKind, Node, Ports, Target, number};

/// A word stands for the first of these that starts with it.
const VERBS: [&str; 17] = [
    "dump",
    "route",
    "link",
    "unlink",
    "clear",
    "guid",
    "error",
    "baselid",
    "start",
    "verbose",
    "wait",
    "attached",
    "x",
    "help",
    "quit",
    "relink",
    "performanceset",
];
/// Of all files of commands together (policy), as is their depth.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILE_DEPTH: usize = 16;

/// Says whether one was `Quit`. `warn` hears of each line that is not applied.
pub fn apply_do_lines(fabric: &mut Fabric, warn: fn(&str)) -> Result<bool> {
    let commands = fabric.topology().commands().to_vec();
    let mut console = Console { fabric, warn, bytes_left: MAX_FILE_BYTES, has_quit: false };
    for command in commands {
        console.apply_line(&command.location().to_string(), 0, command.text())?;
    }
    Ok(console.has_quit)
}

struct Console<'a> {
    fabric: &'a mut Fabric,
    warn: fn(&str),
    bytes_left: u64,
    has_quit: bool,
}

impl Console<'_> {
    fn read(&mut self, name: &str, depth: usize) -> Result<String> {
        ensure!(depth < MAX_FILE_DEPTH, "nested deeper than the limit of {MAX_FILE_DEPTH}");
        // A pipe or a terminal could block for ever.
        ensure!(std::fs::metadata(name)?.is_file(), "it is not a regular file");
        let mut file = File::open(name)?.take(self.bytes_left + 1);
        let text = io::read_to_string(DecodeReaderBytes::new(&mut file));
        let left = file.limit().checked_sub(1);
        self.bytes_left = left.context("the files of commands exceed the limit of 1 MiB")?;
        Ok(text?)
    }

    fn apply_line(&mut self, place: &str, depth: usize, text: &str) -> Result<()> {
        let shown = || {
            let prefix = if depth == 0 { "do " } else { "" };
            format!("{place}: `{prefix}{}`", printable(text.as_bytes()))
        };
        if self.has_quit {
            return Ok(());
        }
        if let Some(name) = text.trim_start().strip_prefix('!').map(str::trim) {
            let lines = self.read(name, depth).with_context(shown)?;
            let name = printable(name.as_bytes());
            return (1..).zip(lines.lines()).try_for_each(|(number, line)| {
                self.apply_line(&format!("{name}: line {number}"), depth + 1, line)
            });
        }
        match translate(self.fabric, text).with_context(shown)?.as_deref() {
            Some([Control::Stop]) => self.has_quit = true,
            Some(controls) => {
                let apply = |control: &Control| control.apply(self.fabric).map(drop);
                controls.iter().try_for_each(apply).with_context(shown)?;
            }
            None => (self.warn)(&format!("{} is no command of ibsim, and is skipped", shown())),
        }
        Ok(())
    }
}

/// Reads `"NODE"` and perhaps `[PORT]`, and gives what follows.
fn ports(text: &str) -> Result<(Ports, &str)> {
    let quoted = text.trim_start().strip_prefix('"').and_then(|text| text.split_once('"'));
    let (node, rest) = quoted.context("expected a node's name in double quotes")?;
    let bracketed = rest.trim_start().strip_prefix('[').and_then(|text| text.split_once(']'));
    let port = bracketed.map(|(port, _)| number(port.trim())).transpose();
    let port = port.ok().context("expected a port's number in the brackets")?;
    Ok((Ports { node: node.into(), port }, bracketed.map_or(rest, |(_, after)| after)))
}

/// The port that is named; on a switch, which has one address whichever is named, port 0.
fn end_port(fabric: &Fabric, Ports { node, port }: &Ports) -> Result<Target> {
    let first = fabric.find(node)?.number();
    Ok(Target { node: node.clone(), port: port.filter(|_| first != 0).unwrap_or(first) })
}

/// `None` if there is no such command.
fn translate(fabric: &Fabric, text: &str) -> Result<Option<Vec<Control>>> {
    let text = text.trim_start();
    let (word, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let word = word.to_ascii_lowercase();
    let verb = match VERBS.into_iter().find(|verb| !word.is_empty() && verb.starts_with(&word)) {
        None if text.is_empty() || text.starts_with(['#', '?']) => return Ok(Some(Vec::new())),
        // These concern ibsim's console, or clients, of which there are none yet.
        Some("start" | "verbose" | "wait" | "dump" | "route" | "attached" | "x" | "help") => {
            return Ok(Some(Vec::new()));
        }
        None => return Ok(None),
        Some("quit") => return Ok(Some(vec![Control::Stop])),
        Some(verb) => verb,
    };
    let (ports, rest) = ports(rest)?;
    let words: Vec<_> = rest.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
    let operand = |index: usize| words.get(index).map(|word| number::<u64>(word).ok());
    Ok(Some(vec![match verb {
        "unlink" => Control::LinkDown(ports),
        "relink" => Control::LinkUp(ports),
        "clear" => return clear(fabric, &ports).map(Some),
        "link" => {
            let (Ports { node: peer, port: peer_port }, _) = self::ports(rest)?;
            let (port, peer_port) =
                ports.port.zip(peer_port).context("expected a port after each node")?;
            Control::Link { target: Target { node: ports.node, port }, peer, peer_port }
        }
        "guid" => {
            let guid =
                operand(0).flatten().map(Guid::new).context("expected a GUID, such as 0x100")?;
            let port =
                ports.port.and(Some(end_port(fabric, &ports)?.port)).filter(|&port| port != 0);
            Control::Guid { node: Node { node: ports.node }, guid, port }
        }
        "error" => {
            let percent = operand(0).flatten().filter(|&percent| percent <= 100);
            let rate = percent.context("expected a percentage from 0 to 100")? as f64 / 100.0;
            let attribute =
                words.get(1).map(|word| number::<u16>(word)).transpose()?.filter(|&id| id != 0);
            return error(fabric, ports, rate, attribute).map(Some);
        }
        "baselid" => {
            let lid = operand(0).flatten().and_then(|lid| lid.try_into().ok()).map(Lid::new);
            let lid =
                lid.filter(|lid| lid.is_unicast()).context("expected a LID from 1 to 49151")?;
            let lmc = operand(1).unwrap_or(Some(0)).filter(|&lmc| lmc <= 7);
            let lmc = lmc.context("expected an LMC from 0 to 7")? as u8;
            let target = end_port(fabric, &ports)?;
            // To ibsim, 0 is no change.
            let old = fabric.port_info(target.end_port(fabric)?).lmc();
            Control::Lid { target, lid, lmc: if lmc == 0 { old } else { lmc } }
        }
        _ => {
            let setting = words.concat();
            let parts = setting.split_once('.').and_then(|(_, field)| field.split_once('='));
            let Some((field, Ok(value))) = parts.map(|(field, value)| (field, number(value)))
            else {
                bail!("expected ATTRIBUTE.FIELD=NUMBER, such as PortCounters.PortXmitWait=7");
            };
            // ibsim spells two names its own way.
            let name = field.to_ascii_lowercase().replace("malformedpacket", "malformedpkt");
            let name = name.replace("waitcounters", "wait").parse()?;
            Control::Counter { ports, name, value: Change::To(value) }
        }
    }]))
}

/// Pulls the cables, and has the end ports among those that are named forget their LIDs.
fn clear(fabric: &Fabric, Ports { node: name, port }: &Ports) -> Result<Vec<Control>> {
    let first = fabric.find(name)?;
    let (node, is_switch) = (&fabric.topology().nodes()[first.node()], first.number() == 0);
    let mut controls = Vec::new();
    for port in port.map_or(u8::from(!is_switch)..=node.port_count(), |port| port..=port) {
        if node.port(port).is_none_or(|port| port.peer().is_some()) {
            controls.push(Control::LinkDown(Ports { node: name.clone(), port: Some(port) }));
        }
        if !is_switch || port == 0 {
            let target = Target { node: name.clone(), port };
            controls.push(Control::Lid { target, lid: Lid::UNASSIGNED, lmc: 0 });
        }
    }
    Ok(controls)
}

/// A port has one such rate, for all packets or for one attribute, so each kind ends the other.
fn error(
    fabric: &Fabric,
    Ports { node, port }: Ports,
    rate: f64,
    attribute: Option<u16>,
) -> Result<Vec<Control>> {
    let found = &fabric.topology().nodes()[fabric.find(&node)?.node()];
    let has_cable = port.is_none_or(|port| found.port(port).is_some_and(|it| it.peer().is_some()));
    let [damaged, ignored] =
        if has_cable && attribute.is_none() { [rate, 0.0] } else { [0.0, rate] };
    let ports = || Ports { node: node.clone(), port };
    let errors = Control::Errors { ports: ports(), rate: damaged, kind: ErrorKind::Physical };
    let ignore = Control::Ignore { ports: ports(), rate: ignored, attribute };
    Ok([ignore].into_iter().chain(has_cable.then_some(errors)).collect())
}
