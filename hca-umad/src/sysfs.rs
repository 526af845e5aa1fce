//! What Linux shows of its ports under `/sys/class`.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, fs, io};

use mad_core::LinkLayer;
use mad_core::driver::{DriverError, PortAttributes, PortEvent, PortEvents, PortTables};
use mad_core::wire::{Gid, Lid, PKey, PortState};

use crate::UmadError;

const UMADS: &str = "/sys/class/infiniband_mad";

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Option<T>) -> io::Result<T> {
    let text = fs::read_to_string(path)?;
    parse(text.trim()).ok_or_else(|| io::Error::other(format!("cannot make sense of {text:?}")))
}

/// Reads `7`, `0x7` or `4: ACTIVE`.
fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let digits = text.split(':').next()?;
    let value =
        digits.strip_prefix("0x").map_or(digits.parse(), |hex| u64::from_str_radix(hex, 16));
    value.ok()?.try_into().ok()
}

/// A port of one of this machine's devices. It prints as [`Umad::open`](crate::Umad::open) takes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    device: String,
    number: u8,
    /// The N of `umadN`.
    index: u32,
}

impl PortName {
    /// The device, such as `mlx5_0`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Its state and addresses now. That needs no permission.
    ///
    /// # Errors
    ///
    /// The card has gone.
    pub fn attributes(&self) -> Result<PortAttributes, UmadError> {
        let link_layer = |text: &str| match text {
            "Ethernet" => Some(LinkLayer::Ethernet),
            _ => Some(LinkLayer::InfiniBand),
        };
        Ok(PortAttributes::new(PortState::new(self.read("state", number)?))
            .with_lid(Lid::new(self.read("lid", number)?))
            .with_lmc(self.read("lid_mask_count", number)?)
            .with_sm_lid(Lid::new(self.read("sm_lid", number)?))
            .with_sm_service_level(self.read("sm_sl", number)?)
            .with_link_layer(self.read("link_layer", link_layer)?))
    }

    fn read<T>(&self, file: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, UmadError> {
        let path = format!("/sys/class/infiniband/{}/ports/{}/{file}", self.device, self.number);
        read(path.as_ref(), parse).map_err(|error| UmadError::at(path, error))
    }

    /// `kind` is `umad` or `issm`.
    pub(crate) fn file(&self, kind: &str) -> PathBuf {
        format!("/dev/infiniband/{kind}{}", self.index).into()
    }

    /// Of the ports that `name` covers, the first that is furthest up. InfiniBand goes before Ethernet.
    pub(crate) fn find(name: &str) -> Result<Self, UmadError> {
        let ports = ports()?;
        let rank = |port: &&Self| {
            let attributes = port.attributes().unwrap_or(PortAttributes::new(PortState::DOWN));
            (attributes.link_layer() == LinkLayer::Ethernet, !attributes.state().get())
        };
        let is_named = |port: &&Self| ["", &port.device, &port.to_string()].contains(&name);
        ports.iter().filter(is_named).min_by_key(rank).cloned().ok_or_else(|| {
            let known = ports.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
            match ports.is_empty() {
                true => UmadError::NoPorts,
                false => UmadError::NoSuchPort { name: name.into(), known },
            }
        })
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// This machine's ports, by device and number.
///
/// # Errors
///
/// [`UmadError::NoModule`].
pub fn ports() -> Result<Vec<PortName>, UmadError> {
    let entries = fs::read_dir(UMADS).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => UmadError::NoModule,
        _ => UmadError::at(UMADS, error),
    })?;
    // A card may go while it is listed.
    let port = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        Some(PortName {
            index: entry.file_name().to_str()?.strip_prefix("umad")?.parse().ok()?,
            device: read(&entry.path().join("ibdev"), |text| Some(text.into())).ok()?,
            number: read(&entry.path().join("port"), number).ok()?,
        })
    };
    let mut ports: Vec<_> = entries.filter_map(port).collect();
    ports.sort();
    Ok(ports)
}

/// The entries that have been asked for. Reading one can cost the card a command.
#[derive(Debug, Default)]
struct Entries {
    gids: BTreeMap<u8, Option<Gid>>,
    pkeys: BTreeMap<u16, Option<PKey>>,
}

/// A port's GID and P_Key tables, for the SA client. They follow the port as it is polled.
#[derive(Clone, Debug)]
pub struct Tables {
    port: PortName,
    entries: Arc<Mutex<Entries>>,
}

impl Tables {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_gid(&self, index: u8) -> Option<Gid> {
        let parse = |text: &str| Some(Gid::from_octets(text.parse::<Ipv6Addr>().ok()?.octets()));
        self.port.read(&format!("gids/{index}"), parse).ok()
    }

    fn read_pkey(&self, index: u16) -> Option<PKey> {
        self.port.read(&format!("pkeys/{index}"), number).ok().map(PKey::new)
    }

    pub(crate) fn gid(&self, index: u8) -> Option<Gid> {
        *self.entries().gids.entry(index).or_insert_with(|| self.read_gid(index))
    }

    pub(crate) fn refresh(&self, events: &mut PortEvents) {
        let Entries { gids, pkeys } = &mut *self.entries();
        for (&index, gid) in gids {
            if std::mem::replace(gid, self.read_gid(index)) != *gid {
                events.raise(PortEvent::GidChanged);
            }
        }
        for (&index, pkey) in pkeys {
            if std::mem::replace(pkey, self.read_pkey(index)) != *pkey {
                events.raise(PortEvent::PKeyChanged);
            }
        }
    }
}

impl PortTables for Tables {
    fn gid_at(&mut self, _: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        Ok(self.gid(index))
    }

    fn pkey_at(&mut self, _: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        Ok(*self.entries().pkeys.entry(index).or_insert_with(|| self.read_pkey(index)))
    }
}

/// Finds a port's events by looking at it again and again, as umad reports none.
pub(crate) struct Monitor {
    pub tables: Tables,
    pub attributes: PortAttributes,
    pub events: PortEvents,
    /// It shows a link that fell and came back between two looks.
    link_downs: Option<u64>,
}

impl Monitor {
    pub(crate) fn new(port: PortName) -> Result<Self, UmadError> {
        let (attributes, events) = (port.attributes()?, PortEvents::new());
        let mut tables = Tables { port, entries: Arc::default() };
        let _ = (tables.gid_at(0, 0), tables.pkey_at(0, 0));
        Ok(Self { link_downs: link_downs(&tables.port), tables, attributes, events })
    }

    pub(crate) fn port(&self) -> &PortName {
        &self.tables.port
    }

    pub(crate) fn refresh(&mut self) {
        let Ok(new) = self.port().attributes() else { return };
        let old = std::mem::replace(&mut self.attributes, new);
        let link_downs = link_downs(self.port());
        let before = std::mem::replace(&mut self.link_downs, link_downs);
        let has_bounced = before.zip(link_downs).is_some_and(|(before, now)| now > before);
        let [was_active, is_active] = [old, new].map(|it| it.state() == PortState::ACTIVE);
        let manager = |it: PortAttributes| (it.sm_lid(), it.sm_service_level());
        for (event, has_happened) in [
            (PortEvent::Down, was_active && (has_bounced || !is_active)),
            (PortEvent::LidChanged, (old.lid(), old.lmc()) != (new.lid(), new.lmc())),
            (PortEvent::SmChanged, manager(old) != manager(new)),
            (PortEvent::Active, is_active && (has_bounced || !was_active)),
        ] {
            if has_happened {
                self.events.raise(event);
            }
        }
        self.tables.refresh(&mut self.events);
    }
}

fn link_downs(port: &PortName) -> Option<u64> {
    port.read("counters/link_downed", number).ok()
}
