//! What the SA says of the paths of protected connections. Each distinct path is asked for once,
//! however many connections have it.

use crate::cm::CmSlot;
use crate::cm::map::{Cell, Cells, Map, Value, entry};
use crate::cm::path::{Link, Path, Ports, has_lid, lid_with};
use crate::cm::table::at;
use crate::driver::PortAttributes;
use crate::sa::Query;
use crate::slots::{Linked, Links, List, PORTS};
use crate::wire::{Gid, Lid, Mad, Method, PKey, PathRecord, PortState, ServiceId, Status};
use crate::{Capacity, Instant};

/// After any change the SA may still be sweeping, so the pause between queries starts at this and
/// doubles. It stays short while there is no clear answer (policy).
const FIRST_PAUSE_NANOS: u64 = 100_000_000;
const UNCLEAR_DOUBLINGS: u8 = 2;
const MAX_DOUBLINGS: u8 = 30;

#[derive(Clone, Copy)]
pub(super) enum PathStatus {
    /// It has these LIDs. It is confirmed once two answers in a row have said so.
    Up {
        path: Path,
        is_confirmed: bool,
    },
    Down,
    /// Something has changed, and the SA is being asked.
    Pending,
    Unknown,
}

impl PathStatus {
    pub(super) fn path(&self) -> Option<&Path> {
        if let Self::Up { path, .. } = self { Some(path) } else { None }
    }
}

/// One of a connection's paths.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub path: Path,
    /// Answers to earlier queries do not count.
    since: Instant,
    /// Until there is one that does, the path is not taken to work.
    is_suspect: bool,
}

impl Watch {
    pub(super) fn new(path: &Path, now: Instant) -> Self {
        Self { path: *path, since: now, is_suspect: false }
    }

    pub(super) fn suspect(&mut self, now: Instant) {
        (self.since, self.is_suspect) = (now, true);
    }

    fn key(&self) -> Option<Key> {
        let Path { record, port, link, .. } = &self.path;
        matches!(link, Link::InfiniBand { .. }).then(|| Key {
            port: *port,
            source: record.source_gid(),
            destination: record.destination_gid(),
            lid: record.destination_lid(),
            pkey: record.pkey(),
            service: record.service(),
        })
    }

    /// The SA's record, made fit to take the path's place. The path bits stay the user's.
    fn refreshed(&self, fresh: &PathRecord, lmc: u8) -> Option<Path> {
        let old = &self.path.record;
        let source = lid_with(fresh.source_lid(), lmc, self.path.route().path_bits().into());
        let mut path = self.path;
        if (source, fresh.destination_lid()) != (old.source_lid(), old.destination_lid()) {
            (path.record, path.link) = (*fresh, Link::InfiniBand { lmc });
            path.record.set_source_lid(source).set_mtu(old.mtu()).set_service(old.service());
        }
        (fresh.mtu() >= old.mtu()).then_some(path)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cm) struct Key {
    port: u8,
    source: Gid,
    destination: Gid,
    /// The DLID that the path had at first.
    lid: Lid,
    pkey: PKey,
    service: ServiceId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Path,
    NoPath,
    Unclear,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Queued,
    /// With the send's context.
    Sent(u64),
}

#[derive(Clone, Copy)]
pub(in crate::cm) struct CachedPath {
    watchers: List,
    links: Links,
    stage: Stage,
    /// The last path that the SA gave, with the DLID to use.
    record: PathRecord,
    /// The base LID of the other port, once that is known.
    base: Option<Lid>,
    /// The SA gives a base LID and no LMC. So a query for another LID of that port, with the base
    /// LID, checks whose it is.
    checking: Option<(Lid, Lid)>,
    answer: Option<Answer>,
    /// When the query for that answer went, and when the open one did.
    answer_asked_at: Instant,
    asked_at: Instant,
    answered_at: Instant,
    doublings: u8,
    is_outdated: bool,
}

impl Value for CachedPath {
    type Key = Key;
    const PER_SLOT: u32 = 2;

    fn cells(slot: &mut CmSlot) -> &mut [Cell<Self>] {
        &mut slot.path_cells
    }
}

impl CachedPath {
    fn new(key: &Key, now: Instant) -> Self {
        Self {
            watchers: List::EMPTY,
            links: Links::NONE,
            stage: Stage::Idle,
            record: *PathRecord::default().set_destination_lid(key.lid),
            base: None,
            checking: None,
            answer: None,
            answer_asked_at: now,
            asked_at: now,
            answered_at: now,
            doublings: 0,
            is_outdated: false,
        }
    }

    /// Reads the SA's answer; `None` if it takes another query.
    fn read(&mut self, key: &Key, port: &PortAttributes, mad: &Mad) -> Option<(Answer, bool)> {
        let mut fresh: PathRecord = mad.attribute();
        let is_ours = mad.status() == Status::OK
            && (fresh.source_gid(), fresh.destination_gid()) == (key.source, key.destination);
        let is_absent = matches!(mad.status(), Status::SA_NO_RECORDS | Status::SA_INVALID_GID);
        let (old, given) = (self.record.destination_lid(), fresh.destination_lid());
        match self.checking.take() {
            // It is another port's or nobody's, so the base LID it is.
            Some((_, base)) if !is_ours && (is_absent || mad.status() == Status::OK) => {
                self.record.set_destination_lid(base);
                (self.base, self.answer) = (Some(base), Some(Answer::Unclear));
                return None;
            }
            _ if is_absent => return Some((Answer::NoPath, false)),
            // In mid-sweep the SA can still give the LID that our port had.
            _ if !is_ours || !has_lid(port, fresh.source_lid()) || !given.is_unicast() => {
                return Some((Answer::Unclear, false));
            }
            Some((lid, base)) => {
                fresh.set_destination_lid(lid);
                self.base = Some(base);
            }
            None if self.base == Some(given) => _ = fresh.set_destination_lid(old),
            None => {
                let largest_lmc = given.get().trailing_zeros().min(7) as u8;
                let path_bits = old.get().wrapping_sub(self.base.unwrap_or(given).get());
                if path_bits != 0 && path_bits.unbounded_shr(largest_lmc.into()) == 0 {
                    self.checking = Some((lid_with(given, largest_lmc, path_bits), given));
                    return None;
                }
                self.base = Some(given);
            }
        }
        let is_first = self.record.source_lid() == Lid::UNASSIGNED;
        let has_moved = fresh.destination_lid() != old
            || !is_first && fresh.source_lid() != self.record.source_lid();
        self.record = fresh;
        Some((Answer::Path, has_moved))
    }

    fn note(&mut self, answer: Answer, has_moved: bool, now: Instant) {
        self.doublings = match self.answer {
            _ if has_moved || self.is_outdated => 0,
            None if answer == Answer::Path => MAX_DOUBLINGS,
            last if last == Some(answer) => self.doublings.saturating_add(1),
            _ => 0,
        };
        (self.answer, self.is_outdated, self.checking) = (Some(answer), false, None);
        (self.stage, self.answer_asked_at, self.answered_at) = (Stage::Idle, self.asked_at, now);
    }
}

impl Linked for Cells<'_, CachedPath> {
    fn links(&mut self, index: u32, _: usize) -> Option<&mut Links> {
        Some(&mut self.value(index)?.links)
    }
}

/// Ties a watch to its cached path. Its number is twice its slot's, plus 0 or 1.
#[derive(Clone, Copy)]
pub(in crate::cm) struct Watcher {
    cell: Option<u32>,
    links: Links,
}

impl Watcher {
    pub(in crate::cm) const NONE: Self = Self { cell: None, links: Links::NONE };
}

struct Watchers<'a>(&'a mut [CmSlot]);

fn watcher(slots: &mut [CmSlot], number: u32) -> Option<&mut Watcher> {
    at(slots, number / 2)?.watchers.get_mut(number as usize % 2)
}

impl Linked for Watchers<'_> {
    fn links(&mut self, index: u32, _: usize) -> Option<&mut Links> {
        Some(&mut watcher(self.0, index)?.links)
    }
}

pub(in crate::cm) struct PathCache {
    paths: Map<CachedPath>,
    pub len: u32,
    /// For each port, the paths to ask for, and how many more queries may be open. These have
    /// sends of their own, so that a silent SA holds up no peer.
    ports: [(List, u32); PORTS],
    serial: u32,
}

impl PathCache {
    pub(in crate::cm) const fn new(seed: u64) -> Self {
        Self { paths: Map::new(seed), len: 0, ports: [(List::EMPTY, 0); PORTS], serial: 0 }
    }

    fn port(&mut self, port: u8) -> Option<&mut (List, u32)> {
        self.ports.get_mut(usize::from(port))
    }

    pub(in crate::cm) fn attach(&mut self, port: u8, capacity: Capacity) -> Option<()> {
        self.port(port)?.1 = (capacity.sends() / 8).max(1) as u32;
        Some(())
    }

    /// Counts a send that the port has taken (-1) or ended (1).
    pub(super) fn add_credit(&mut self, port: u8, change: i32) {
        if let Some((_, credit)) = self.port(port) {
            *credit = credit.wrapping_add_signed(change);
        }
    }

    /// Ties a slot to the paths that its connection watches.
    #[inline(never)]
    pub(super) fn update(&mut self, slots: &mut [CmSlot], index: u32, now: Instant) -> Option<()> {
        let slot = at(slots, index)?;
        let is_protected = slot.policy.interval != 0 && slot.connection.is_established();
        let keys = slot.policy.watches.each_ref().map(|it| it.filter(|_| is_protected)?.key());
        for (number, key) in (index.wrapping_mul(2)..u32::MAX).zip(keys) {
            let cell = watcher(slots, number)?.cell;
            if cell.and_then(|cell| Some(&entry::<CachedPath>(slots, cell)?.0)) != key.as_ref() {
                cell.and_then(|cell| self.untie(slots, number, cell));
                watcher(slots, number)?.cell =
                    key.and_then(|key| self.tie(slots, number, key, now));
            }
        }
        Some(())
    }

    fn tie(&mut self, slots: &mut [CmSlot], number: u32, key: Key, now: Instant) -> Option<u32> {
        let cell = self.paths.find(slots, &key).or_else(|| {
            self.len = self.len.wrapping_add(1);
            self.paths.insert(slots, key, CachedPath::new(&key, now))
        })?;
        let mut watchers = entry::<CachedPath>(slots, cell)?.1.watchers;
        watchers.push_back(&mut Watchers(slots), number);
        entry::<CachedPath>(slots, cell)?.1.watchers = watchers;
        Some(cell)
    }

    fn untie(&mut self, slots: &mut [CmSlot], number: u32, cell: u32) -> Option<()> {
        let (key, cached) = entry::<CachedPath>(slots, cell)?;
        let (port, stage, mut watchers) = (key.port, cached.stage, cached.watchers);
        watchers.remove(&mut Watchers(slots), number);
        entry::<CachedPath>(slots, cell)?.1.watchers = watchers;
        watchers.is_empty().then_some(())?;
        if stage == Stage::Queued {
            self.port(port)?.0.remove(&mut Cells::<CachedPath>::of(slots), cell);
        }
        self.len = self.len.wrapping_sub(1);
        self.paths.remove(slots, cell)
    }

    fn enqueue(&mut self, slots: &mut [CmSlot], cell: u32) -> Option<()> {
        let (key, cached) = entry::<CachedPath>(slots, cell)?;
        cached.stage = Stage::Queued;
        self.port(key.port)?.0.push_back(&mut Cells::<CachedPath>::of(slots), cell);
        Some(())
    }

    /// The status of a slot's watch, and when to look again. If the SA is being asked, its answer
    /// wakes the slot.
    #[inline(never)]
    pub(super) fn look_up(
        &mut self,
        slots: &mut [CmSlot],
        (index, which): (u32, usize),
        ports: &Ports,
        now: Instant,
    ) -> Option<(PathStatus, Option<Instant>)> {
        let slot = at(slots, index)?;
        let interval = Some(slot.policy.interval).filter(|&interval| interval != 0)?;
        let (watch, cell) = ((*slot.policy.watches.get(which)?)?, slot.watchers.get(which)?.cell);
        let port = ports.get(usize::from(watch.path.port))?;
        let Some(port) = port.filter(|port| port.state() == PortState::ACTIVE) else {
            return Some((PathStatus::Down, None));
        };
        let as_it_was = PathStatus::Up { path: watch.path, is_confirmed: false };
        let Some(cell) = cell else { return Some((as_it_was, None)) };
        let (_, cached) = entry::<CachedPath>(slots, cell)?;
        let answer = cached.answer.filter(|_| cached.answer_asked_at >= watch.since);
        let doublings = cached.doublings.min(match answer {
            None => 0,
            Some(Answer::Unclear) => UNCLEAR_DOUBLINGS,
            Some(_) => MAX_DOUBLINGS,
        });
        let expiry = cached.answered_at.plus_nanos((FIRST_PAUSE_NANOS << doublings).min(interval));
        let status = match answer {
            _ if cached.is_outdated => PathStatus::Pending,
            None if !watch.is_suspect => as_it_was,
            None => PathStatus::Pending,
            Some(Answer::Unclear) => PathStatus::Unknown,
            Some(Answer::NoPath) => PathStatus::Down,
            Some(Answer::Path) => {
                watch.refreshed(&cached.record, port.lmc()).map_or(PathStatus::Unknown, |path| {
                    PathStatus::Up { path, is_confirmed: cached.doublings != 0 }
                })
            }
        };
        if cached.stage == Stage::Idle {
            if !cached.is_outdated && now < expiry {
                return Some((status, Some(expiry)));
            }
            self.enqueue(slots, cell);
        }
        Some((status, None))
    }

    /// Forgets what is known of the paths to and from a port, or of all. Says whether there were any.
    pub(super) fn invalidate(&mut self, slots: &mut [CmSlot], gid: Option<Gid>) -> bool {
        let mut found = false;
        for cell in 0..if self.len == 0 { 0 } else { Cells::<CachedPath>::of(slots).len() } {
            if let Some((key, cached)) = entry::<CachedPath>(slots, cell)
                && gid.is_none_or(|gid| gid == key.source || gid == key.destination)
            {
                (found, cached.is_outdated, cached.checking) = (true, true, None);
                if cached.stage != Stage::Queued {
                    cached.stage = Stage::Idle;
                }
            }
        }
        found
    }

    /// The path that a port is to ask for next.
    pub(in crate::cm) fn next(&self, port: u8) -> Option<u32> {
        self.ports.get(usize::from(port)).filter(|(_, credit)| *credit != 0)?.0.first()
    }

    /// Writes that query, and gives its send's context, which is never 0.
    pub(super) fn write_query(
        &mut self,
        slots: &mut [CmSlot],
        cell: u32,
        mad: &mut Mad,
    ) -> Option<u64> {
        let (key, cached) = entry::<CachedPath>(slots, cell)?;
        let query = match cached.checking {
            Some((lid, _)) => Query::path_to_lid(lid),
            None => Query::path_to_gid(key.destination),
        };
        let query = query.source(key.source).pkey(key.pkey);
        let query = if key.service.get() == 0 { query } else { query.service(key.service) };
        query.write(Method::GET, mad);
        self.serial = self.serial.wrapping_add(1).max(1);
        Some(u64::from(cell) << 32 | u64::from(self.serial))
    }

    pub(super) fn sent(&mut self, slots: &mut [CmSlot], context: u64, now: Instant) -> Option<()> {
        let cell = (context >> 32) as u32;
        let (key, cached) = entry::<CachedPath>(slots, cell)?;
        (cached.stage, cached.asked_at) = (Stage::Sent(context), now);
        self.port(key.port)?.0.remove(&mut Cells::<CachedPath>::of(slots), cell);
        Some(())
    }

    /// Takes the answer to a query, or its lack, and gives the first watcher to wake.
    #[inline(never)]
    pub(super) fn answer(
        &mut self,
        slots: &mut [CmSlot],
        (context, mad): (u64, Option<&Mad>),
        port: &PortAttributes,
        now: Instant,
    ) -> Option<u32> {
        let cell = (context >> 32) as u32;
        let (key, cached) = entry::<CachedPath>(slots, cell)?;
        (cached.stage == Stage::Sent(context)).then_some(())?;
        let read = mad.map_or(Some((Answer::Unclear, false)), |mad| cached.read(key, port, mad));
        let Some((answer, has_moved)) = read else {
            self.enqueue(slots, cell);
            return None;
        };
        cached.note(answer, has_moved, now);
        cached.watchers.first()
    }
}

/// A watcher's slot, and the next watcher of the same path.
pub(super) fn follow(slots: &mut [CmSlot], watcher: u32) -> (u32, Option<u32>) {
    (watcher / 2, List::<0>::EMPTY.after(&mut Watchers(slots), watcher))
}
