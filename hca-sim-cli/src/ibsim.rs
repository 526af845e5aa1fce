//! Carries out the `do` lines of an ibsim file.

use anyhow::{Context, Result, bail, ensure};
use hca_sim::Fabric;
use mad_core::wire::Lid;

use crate::control::{Control, Target, counter_named};
use crate::output::warning;

pub(crate) fn apply_do_lines(fabric: &mut Fabric) -> Result<()> {
    for command in fabric.topology().commands().to_vec() {
        let shown = || {
            format!(
                "{}: `do {}`",
                command.location(),
                command.text().escape_debug().to_string().replace("\\\"", "\"")
            )
        };
        if !apply(fabric, command.text()).with_context(shown)? {
            warning!("{} has no counterpart here, and is not applied", shown());
        }
    }
    Ok(())
}

/// `"NODE"`, perhaps `[PORT]`, and the words after them.
struct Operands<'a> {
    node: &'a str,
    port: Option<u8>,
    words: Vec<&'a str>,
}

impl<'a> Operands<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let quoted = text.trim_start().strip_prefix('"').and_then(|text| text.split_once('"'));
        let (node, mut rest) = quoted.context("expected a node's name in double quotes")?;
        let mut port = None;
        if let Some((number, after)) =
            rest.trim_start().strip_prefix('[').and_then(|text| text.split_once(']'))
        {
            port = Some(number.trim().parse().context("expected a port's number in the brackets")?);
            rest = after;
        }
        let words = rest.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        Ok(Self { node, port, words })
    }

    /// The port that is named, or else each that has a cable.
    fn targets(&self, fabric: &Fabric) -> Result<Vec<Target>> {
        let node = &fabric.topology().nodes()[fabric.topology().find(self.node)?];
        let is_cabled = |number: &u8| node.port(*number).is_some_and(|port| port.peer().is_some());
        let ports = self
            .port
            .map_or_else(|| (1..=node.port_count()).filter(is_cabled).collect(), |port| vec![port]);
        Ok(ports.into_iter().map(|port| Target { node: self.node.into(), port }).collect())
    }

    fn apply(&self, fabric: &mut Fabric, control: impl Fn(Target) -> Control) -> Result<()> {
        self.targets(fabric)?
            .into_iter()
            .try_for_each(|target| control(target).apply(fabric).map(drop))
    }
}

fn number<T: TryFrom<u64>>(word: &str) -> Option<T> {
    let value = word
        .strip_prefix("0x")
        .map_or_else(|| word.parse(), |digits| u64::from_str_radix(digits, 16));
    value.ok()?.try_into().ok()
}

/// Says whether the command is one that we have.
fn apply(fabric: &mut Fabric, text: &str) -> Result<bool> {
    let text = text.trim_start();
    let (verb, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len()));
    match verb.to_ascii_lowercase().as_str() {
        "unlink" | "clear" => Operands::parse(rest)?.apply(fabric, Control::LinkDown)?,
        "relink" => Operands::parse(rest)?.apply(fabric, Control::LinkUp)?,
        "error" => return set_error_rate(fabric, &Operands::parse(rest)?),
        "performanceset" => return set_counter(fabric, &Operands::parse(rest)?),
        "baselid" => set_lid(fabric, &Operands::parse(rest)?)?,
        // These concern only ibsim's console.
        "start" | "verbose" | "wait" | "dump" | "route" | "attached" | "help" => {}
        _ => return Ok(false),
    }
    Ok(true)
}

fn set_error_rate(fabric: &mut Fabric, operands: &Operands<'_>) -> Result<bool> {
    let percent = operands
        .words
        .first()
        .and_then(|word| number::<u8>(word))
        .filter(|&percent| percent <= 100);
    let rate = f64::from(percent.context("expected a percentage from 0 to 100")?) / 100.0;
    let is_for_one_attribute = operands.words.len() > 1;
    if !is_for_one_attribute {
        operands.apply(fabric, |target| Control::Drop { target, rate })?;
    }
    Ok(!is_for_one_attribute)
}

fn set_counter(fabric: &mut Fabric, operands: &Operands<'_>) -> Result<bool> {
    let setting = operands.words.concat();
    let parts = setting.split_once('.').and_then(|(_, field)| field.split_once('='));
    let Some((field, Some(value))) = parts.map(|(field, value)| (field, number(value))) else {
        bail!("expected ATTRIBUTE.FIELD=NUMBER, such as PortCounters.PortXmitWait=7");
    };
    let Ok(name) = counter_named(field) else { return Ok(false) };
    operands.apply(fabric, |target| Control::Counter { target, name, value }).map(|()| true)
}

fn set_lid(fabric: &mut Fabric, operands: &Operands<'_>) -> Result<()> {
    let lid = operands.words.first().and_then(|word| number(word)).map(Lid::new);
    let lid = lid.filter(|lid| lid.is_unicast()).context("expected a LID from 1 to 49151")?;
    let lmc = operands.words.get(1).map_or(Some(0), |word| number::<u8>(word));
    let lmc = lmc.filter(|&lmc| lmc <= 7).context("expected an LMC from 0 to 7")?;
    ensure!(lid.get().trailing_zeros() >= lmc.into(), "the LID must be a multiple of 2 to the LMC");
    let first = fabric.find(operands.node)?;
    let port = match operands.port {
        // A switch has one LID, whichever port is named.
        Some(port) if first.number() != 0 => {
            Target { node: operands.node.into(), port }.end_port(fabric)?
        }
        _ => first,
    };
    fabric.set_lid(port, lid, lmc);
    Ok(())
}
