//! A served fabric with outside programs and QEMU guests on it.
//!
//! The test holds the [`Fabric`], so it can run agents and inject faults beside them. The server
//! has no thread: it runs whenever the test waits. `HCA_SIM` must name the `hca-sim` program.

mod process;

use std::cell::{RefCell, RefMut};
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hca_sim::Fabric;
use hca_sim::card::Ddr;
use hca_sim::topology::PortId;
use hca_sim_cli::__private::{Listener, Server};
use mad_core::wire::PortState;
use tempfile::TempDir;

pub use self::process::Process;

/// Far more than anything takes, even under emulation on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(150);
/// How long the server runs between two looks at a condition.
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// A fabric and its server. Clones share them.
#[derive(Clone, Debug)]
pub struct Lab {
    server: Rc<RefCell<Server<'static>>>,
    directory: Rc<TempDir>,
}

impl Lab {
    /// Serves a fabric, which has a subnet manager only if it has been brought up.
    pub fn serve(fabric: Fabric) -> Self {
        let directory = TempDir::new().unwrap();
        let listener = Listener::bind(&directory.path().join("socket")).unwrap();
        let server = Server::new(Box::leak(fabric.into()), listener, directory.path());
        Self { server: Rc::new(server.unwrap().into()), directory: directory.into() }
    }

    /// The fabric, which must be let go before the next wait.
    pub fn fabric(&self) -> RefMut<'_, Fabric> {
        RefMut::map(self.server.borrow_mut(), Server::fabric)
    }

    /// The first port of a node.
    #[track_caller]
    pub fn port(&self, node: &str) -> PortId {
        self.fabric().find(node).unwrap()
    }

    /// The LID of a node's first port.
    #[track_caller]
    pub fn lid(&self, node: &str) -> u16 {
        let port = self.port(node);
        self.fabric().lid(port).get()
    }

    /// A file in the directory in which programs run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Serves until `probe` has an answer.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = probe() {
                return found;
            }
            assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
            let looked = Instant::now();
            while let Some(left) = LOOK_EVERY.checked_sub(looked.elapsed()) {
                self.server.borrow_mut().turn(Some(left)).unwrap();
            }
        }
    }

    /// Serves until a port is in this state.
    #[track_caller]
    pub fn await_state(&self, port: PortId, state: PortState) {
        let is_there = || self.fabric().port_info(port).state() == state;
        self.wait_for(&format!("{port:?} to be {state:?}"), || is_there().then_some(()));
    }

    /// `hca-sim`, pointed at this server.
    pub fn hca_sim(&self) -> Command {
        let program = std::env::var_os("HCA_SIM").expect("the Make targets set HCA_SIM");
        // OpenSM would outlive a test that is killed.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program);
        let directory = self.directory.path();
        command.current_dir(directory).env("HCA_SIM_SOCKET", self.path("socket"));
        command.envs(["TMPDIR", "OSM_TMP_DIR", "OSM_CACHE_DIR"].map(|name| (name, directory)));
        command
    }

    /// Starts a libibumad program, given as plain words, on a node.
    pub fn start(&self, node: &str, line: &str) -> Process {
        let mut command = self.hca_sim();
        command.args(["exec", "--node", node, "--"]).args(line.split_whitespace());
        Process::start(self, &mut command)
    }

    /// The output of a libibumad program that must succeed.
    #[track_caller]
    pub fn run(&self, node: &str, line: &str) -> String {
        self.start(node, line).succeed()
    }

    /// Starts OpenSM on a node, and waits until it has brought the subnet up. It logs to the file
    /// `opensm.log`.
    #[track_caller]
    pub fn start_opensm(&self, node: &str) -> Process {
        self.start_opensm_with(node, "")
    }

    /// [`start_opensm`](Self::start_opensm), with more lines for its configuration.
    #[track_caller]
    pub fn start_opensm_with(&self, node: &str, more: &str) -> Process {
        // It sweeps each second, since it stops heeding a switch after ten traps. And it would drop a
        // guest that is slow to answer.
        let settings = "force_log_flush TRUE\nsweep_interval 1\ntransaction_timeout 3000\n\
                        partition_config_file partitions\n";
        fs::write(self.path("opensm.conf"), [settings, more].concat()).unwrap();
        let mut opensm = self.start(node, "opensm -F opensm.conf -f opensm.log --erase_log_file");
        self.wait_for("OpenSM to bring the subnet up", || {
            opensm.assert_running();
            fs::read_to_string(self.path("opensm.log")).ok()?.contains("SUBNET UP").then_some(())
        });
        opensm
    }

    /// Starts a QEMU whose card is this node. The process's input and output are the guest's
    /// serial port, and it ends when the guest resets.
    pub fn start_guest(&self, node: &str, ddr: Ddr, qemu_arguments: &[&str]) -> Process {
        let mut command = self.hca_sim();
        command.args(["guest", "--node", node]).args((ddr == Ddr::Hidden).then_some("--hide-ddr"));
        command.args(
            "-- qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot".split(' '),
        );
        Process::start(self, command.args(qemu_arguments))
    }

    /// Checks that the driver of a guest's card has kept to the hardware's contract.
    #[track_caller]
    pub fn assert_no_breaches(&self, node: &str) {
        let port = self.port(node);
        let breaches = self.fabric().card(port).expect("it is a guest's card").breaches().to_vec();
        assert!(breaches.is_empty(), "{breaches:#?}");
    }
}
