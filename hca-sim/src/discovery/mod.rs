//! Walks a subnet with directed-route SMPs. An [`Explorer`] runs on any [`MadService`], and needs no
//! simulator; [`Fabric::discover`](crate::Fabric::discover) runs one on a simulated port.

mod error;
pub(crate) mod requests;
mod state;
pub(crate) mod survey;

use std::time::Duration;

use mad_core::{Error, MadService, Registration};

pub use self::error::SubnetError;
use self::requests::{Requests, Settings};
use self::state::StateReader;
use self::survey::{Purpose, Survey};
use crate::topology::{Builder, Node, Topology, TopologyError};

/// What a walk of the fabric found.
///
/// ```
/// use hca_sim::{Fabric, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(4)?, 1);
/// fabric.link_down(fabric.find("host4")?);
/// let discovery = fabric.discover(fabric.first_host())?;
/// assert!(discovery.problems().is_empty());
/// assert!(discovery.topology().find("host3").is_ok());
/// assert!(discovery.topology().find("host4").is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Discovery {
    topology: Topology,
    problems: Vec<String>,
}

impl Discovery {
    /// The nodes and links that answered, with the walk's own node first.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// A sentence for each SMP that got no good answer. If there are any, something may be missing.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

/// A walk that is under way. It sends only Gets, and needs no subnet manager.
///
/// ```
/// use hca_sim::discovery::{Discovery, Explorer};
/// use hca_sim::mad_core::MadService;
///
/// fn walk<P: MadService>(port: &mut P, wait: fn(&mut P)) -> Result<Discovery, Box<dyn std::error::Error>> {
///     let mut explorer = Explorer::new(port)?;
///     while !explorer.is_finished() {
///         if explorer.poll(port) == 0 {
///             wait(port);
///         }
///     }
///     Ok(explorer.discovery()?)
/// }
/// ```
pub struct Explorer {
    requests: Requests<Purpose>,
    survey: Survey,
    state: Option<StateReader>,
    is_leaving: bool,
}

impl Explorer {
    /// Registers its agent.
    ///
    /// # Errors
    ///
    /// The port has no QP0, or no room for an agent.
    pub fn new(port: &mut dyn MadService) -> Result<Self, Error> {
        let mut requests = Requests::new(port.register(Registration::smi())?);
        Ok(Self { survey: Survey::start(&mut requests), requests, state: None, is_leaving: false })
    }

    /// [`new`](Self::new), for a walk that also reads what the ports support and hold, the switches'
    /// tables and the counters. Its topology [has a state](Topology::has_state), with no M_Key.
    ///
    /// # Errors
    ///
    /// The port has no QP0, or no room for three agents.
    pub fn with_state(port: &mut dyn MadService) -> Result<Self, Error> {
        let explorer = Self::new(port)?;
        match [Registration::smi(), Registration::gsi()].map(|it| port.register(it)) {
            [Ok(smi), Ok(gsi)] => Ok(Self { state: Some(StateReader::new(smi, gsi)), ..explorer }),
            [other, Err(error)] | [Err(error), other] => {
                other
                    .into_iter()
                    .chain([explorer.requests.agent])
                    .for_each(|it| _ = port.unregister(it));
                Err(error)
            }
        }
    }

    fn settings(&mut self) -> impl Iterator<Item = &mut Settings> {
        let others =
            self.state.iter_mut().flat_map(|it| [&mut it.smps.settings, &mut it.gmps.settings]);
        others.chain([&mut self.requests.settings])
    }

    /// Has its SMPs carry this M_Key.
    pub fn set_m_key(&mut self, key: u64) {
        self.settings().for_each(|it| it.m_key = key);
    }

    /// Keeps at most this many SMPs open; at first 32. QP0 has no flow control, so a real fabric wants few.
    pub fn set_open_limit(&mut self, count: usize) {
        self.settings().for_each(|it| it.window = count.max(1));
    }

    /// Waits so long for each answer, and asks so often again; at first 50 ms and 15 times.
    pub fn set_timeout(&mut self, timeout: Duration, retries: u16) {
        self.settings().for_each(|it| (it.timeout, it.retries) = (timeout, retries));
    }

    /// How many nodes it has found so far.
    pub fn node_count(&self) -> usize {
        self.survey.nodes.len()
    }

    /// Takes the answers that have come and sends more requests, and says how much it did.
    pub fn poll(&mut self, port: &mut dyn MadService) -> usize {
        let (was_finished, mut work) = (self.is_finished(), 0);
        while let Some((purpose, answer)) = self.requests.next(port) {
            self.survey.take(purpose, answer, &mut self.requests);
            work += 1;
        }
        if !self.requests.is_idle() {
            return work;
        }
        work += self.state.as_mut().map_or(0, |state| state.poll(port, &mut self.survey));
        if self.state.as_ref().is_none_or(|state| state.is_done(&self.survey))
            && !std::mem::replace(&mut self.is_leaving, true)
        {
            let others = self.state.iter().flat_map(|state| [state.smps.agent, state.gmps.agent]);
            work += others
                .chain([self.requests.agent])
                .filter(|&it| port.unregister(it).is_ok())
                .count();
        }
        // The end counts, or the caller would wait for an answer that is not coming.
        work + usize::from(!was_finished && self.is_finished())
    }

    /// Whether every request has ended, and its agents are gone.
    pub fn is_finished(&self) -> bool {
        let is_closed = |state: &StateReader| state.smps.is_closed() && state.gmps.is_closed();
        self.requests.is_closed() && self.state.as_ref().is_none_or(is_closed)
    }

    /// What it has found so far.
    ///
    /// # Errors
    ///
    /// Not even its own node has answered, or the answers contradict each other.
    pub fn discovery(&self) -> Result<Discovery, SubnetError> {
        let mut problems = self.survey.problems.clone();
        if self.survey.nodes.is_empty() {
            return Err(SubnetError::new(problems));
        }
        let mut builder = self.survey.topology(&mut problems).map_err(SubnetError::because)?;
        for (node, state) in self.state.iter().flat_map(|it| it.states(&self.survey)).enumerate() {
            builder.set_state(node, state).map_err(SubnetError::because)?;
        }
        let topology = builder.build().map_err(SubnetError::because)?;
        Ok(Discovery { topology, problems })
    }
}

impl std::fmt::Debug for Explorer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Explorer").field("nodes", &self.survey.nodes.len()).finish_non_exhaustive()
    }
}

impl Survey {
    fn topology(&self, problems: &mut Vec<String>) -> Result<Builder, TopologyError> {
        let mut builder = Topology::builder();
        (builder.origin, builder.is_measured) = (self.origin, true);
        for found in &self.nodes {
            let info = &found.info;
            builder.add(
                Node::new(info.node_type(), info.node_guid(), info.port_count())
                    .with_description(found.description)
                    .with_system_guid(info.system_image_guid())
                    .with_vendor_id(info.vendor_id())
                    .with_device_id(info.device_id())
                    .with_enhanced_port0(
                        found.switch.is_some_and(|switch| switch.enhanced_port0()),
                    ),
            )?;
        }
        for (id, port) in self.ports() {
            if let Some((_, guid)) = port.reached.as_deref() {
                let info = port.info.unwrap_or_default();
                builder.set_port(id, *guid, info.lid(), info.lmc())?;
            }
            if let Some(code @ 1..=5) = port.peer.and(port.info).map(|info| info.vl_capability()) {
                builder.set_vl_capability(id, code)?;
            }
            let Some(peer) = port.peer.filter(|&peer| id < peer) else { continue };
            // An end that has no MlnxExtPortInfo reports FDR10 as QDR.
            match [id, peer]
                .into_iter()
                .filter_map(|end| self.rate(end))
                .max_by_key(|rate| rate.speed())
            {
                Some(rate) => builder.link(id, peer, rate)?,
                None => problems.push(format!(
                    "the link at port {} of {} is left out, as neither end told its rate",
                    id.number(),
                    self.nodes[id.node()].info.node_guid()
                )),
            }
        }
        Ok(builder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fabric;

    /// A caller sleeps after a poll that did nothing, and nothing would wake it after the last.
    #[test]
    fn the_poll_that_finishes_a_walk_counts_as_work() {
        for start in [Explorer::new, Explorer::with_state] {
            let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
            fabric.bring_up().unwrap();
            let host = fabric.find("host2").unwrap();
            let (mut explorer, mut work) = (start(fabric.port(host)).unwrap(), 0);
            while !explorer.is_finished() {
                fabric.run_for(Duration::from_micros(100));
                work = explorer.poll(fabric.port(host));
            }
            assert_ne!(work, 0);
            assert_eq!(explorer.poll(fabric.port(host)), 0);
        }
    }
}
