//! Questions to the SA, whose answers are checked against the fabric.

use std::collections::BTreeMap;

use hca_sim::topology::PortId;
use mad_core::sa::{Query, SaError, SaEventKind, SaId};
use mad_core::wire::{Gid, NodeRecord, PathRecord};

use crate::standing::Standing;
use crate::world::World;

/// The end ports of the whole fabric.
const NODE_RECORDS: usize = 14;

#[derive(Default)]
pub(crate) struct Queries {
    /// For each open request, the port to which it asks the path; `None` for the table of nodes.
    open: BTreeMap<(usize, SaId), Option<Gid>>,
    standing: Standing,
    are_certain: bool,
}

impl Queries {
    fn ask(&mut self, world: &mut World, port: PortId, to: Option<PortId>) {
        let gid = to.map(|to| world.fabric.gid(to, 0).unwrap());
        let sa = world.fabric.sa(port);
        let asked = match gid {
            Some(gid) => sa.get(port.number(), &Query::path_to_gid(gid).retries(3)),
            None => sa.get_table(port.number(), &Query::<NodeRecord>::all().retries(1)),
        };
        match asked {
            Ok(id) => assert!(self.open.insert((port.node(), id), gid).is_none()),
            Err(SaError::NoSubnetManager(_) | SaError::Full) if !world.faults_cleared => {}
            Err(error) => panic!("{error}"),
        }
    }

    pub(crate) fn act(&mut self, world: &mut World) {
        self.standing.act(world);
        let (port, to) = (world.any_port(), world.any_port());
        match (world.below(20), world.pick(self.open.keys().copied())) {
            (0, Some((node, id))) => _ = world.fabric.sa(PortId::new(node, 1)).cancel(id),
            (1, _) => self.ask(world, port, None),
            _ if self.open.len() < 100 => self.ask(world, port, Some(to)),
            _ => {}
        }
    }

    pub(crate) fn take_events(&mut self, world: &mut World) {
        for host in world.hosts {
            while let Some(event) = world.fabric.sa(host).next_event() {
                if self.standing.take(world, host, &event) {
                    continue;
                }
                let asked = self.open.remove(&(host.node(), event.id())).expect("it ends once");
                let port = PortId::new(host.node(), event.port());
                match (event.kind(), asked) {
                    (SaEventKind::Answered, Some(gid)) => {
                        let path: PathRecord = event.record().unwrap();
                        assert_eq!(
                            (Some(path.source_gid()), path.destination_gid()),
                            (world.fabric.gid(port, 0), gid)
                        );
                        world.count("paths");
                    }
                    (SaEventKind::Answered, None) => {
                        let nodes: Vec<NodeRecord> =
                            event.table(world.fabric.port(port)).unwrap().collect();
                        assert!(nodes.windows(2).all(|pair| pair[0].lid() < pair[1].lid()));
                        assert!(nodes.len() == NODE_RECORDS || !self.are_certain);
                        world.count("tables");
                    }
                    (kind, _) => assert!(!self.are_certain, "{kind:?} in the calm"),
                }
            }
        }
    }

    pub(crate) fn start_final_round(&mut self, world: &mut World) {
        assert!(self.open.is_empty(), "a query never ended");
        self.are_certain = true;
        self.standing.start_final_round(world);
        for (port, to) in world.ports().into_iter().zip(world.ports().into_iter().rev()) {
            self.ask(world, port, Some(to));
            self.ask(world, port, None);
        }
    }

    pub(crate) fn forget(&mut self, host: PortId) {
        self.open.retain(|&(node, _), _| node != host.node());
        self.standing.forget(host);
    }

    pub(crate) fn leave(&mut self, world: &mut World) {
        self.standing.leave(world);
    }

    pub(crate) fn assert_gone(&self, world: &mut World) {
        self.standing.assert_gone(world);
        assert!(self.open.is_empty(), "a query never ended");
        world
            .hosts
            .into_iter()
            .for_each(|host| assert_eq!(world.fabric.sa(host).slots_in_use(), 0));
    }
}
