//! Walks a subnet with directed-route SMPs. An [`Explorer`] runs on any [`MadService`], and needs no
//! simulator; [`Fabric::discover`](crate::Fabric::discover) runs one on a simulated port.

mod error;
pub(crate) mod requests;
pub(crate) mod survey;

use mad_core::{Error, MadService};

pub use self::error::SubnetError;
use self::requests::Requests;
use self::survey::{Purpose, Survey};
use crate::topology::{Node, Topology, TopologyError};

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
    is_leaving: bool,
}

impl Explorer {
    /// Registers its agent.
    ///
    /// # Errors
    ///
    /// The port has no QP0, or no room for an agent.
    pub fn new(port: &mut dyn MadService) -> Result<Self, Error> {
        let mut requests = Requests::new(port)?;
        Ok(Self { survey: Survey::start(&mut requests), requests, is_leaving: false })
    }

    /// Takes the answers that have come and sends more SMPs, and says how much it did.
    pub fn poll(&mut self, port: &mut dyn MadService) -> usize {
        let mut work = 0;
        while let Some((purpose, answer)) = self.requests.next(port) {
            self.survey.take(purpose, answer, &mut self.requests);
            work += 1;
        }
        if self.requests.is_idle() && !std::mem::replace(&mut self.is_leaving, true) {
            work += usize::from(port.unregister(self.requests.agent).is_ok());
        }
        work
    }

    /// Whether every SMP has ended, and its agent is gone.
    pub fn is_finished(&self) -> bool {
        self.requests.is_closed()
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
        let topology = self.survey.topology(&mut problems).map_err(SubnetError::because)?;
        Ok(Discovery { topology, problems })
    }
}

impl std::fmt::Debug for Explorer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Explorer").field("nodes", &self.survey.nodes.len()).finish_non_exhaustive()
    }
}

impl Survey {
    fn topology(&self, problems: &mut Vec<String>) -> Result<Topology, TopologyError> {
        let mut builder = Topology::builder();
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
        builder.build()
    }
}
