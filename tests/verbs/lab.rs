//! A served fabric, on which a plain user runs lines of shell.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use stack_tests::RPINGS_EXIT_RACE;
use tempfile::TempDir;

use crate::process::{Process, hca_sim, wait_for};

const NOBODY: u32 = 65534;

/// The manager runs on the first host. `duo` is one machine with two adapters.
const FABRIC: &str = r#"
Hca 1 "admin"
[1] "edge"[1] 4xEDR

Hca 1 "server"
[1] "edge"[2] 4xEDR

Hca 1 "client"
[1] "edge"[3] 4xEDR

Hca 2 "duo mlx5_0"
[1] "edge"[4] 4xEDR
[2] "edge"[5] 4xEDR

Hca 2 "duo mlx5_1"
[1] "edge"[6] 4xEDR
[2] "edge"[7] 4xEDR

Switch 8 "edge"
"#;

/// What a program printed, once it has done its work.
#[track_caller]
fn finish(mut program: Process) -> String {
    program.wait();
    if program.output().contains(RPINGS_EXIT_RACE) { program.output() } else { program.succeed() }
}

pub(crate) struct Lab {
    server: Option<Process>,
    directory: TempDir,
    user: Option<u32>,
    /// Comes first on the programs' path.
    pub(crate) prefix: PathBuf,
    addresses: Vec<(&'static str, String)>,
}

impl Lab {
    pub(crate) fn serve(options: &str) -> Self {
        Self::serve_as(rustix::process::geteuid().is_root().then_some(NOBODY), options)
    }

    /// With no user, as the test's own, which may then connect to the server's sockets.
    pub(crate) fn serve_as(user: Option<u32>, options: &str) -> Self {
        let directory = TempDir::new().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
        // A plain user may not be able to reach the build directory.
        fs::copy(hca_sim(), directory.path().join("hca-sim")).unwrap();
        fs::write(directory.path().join("fabric"), FABRIC).unwrap();
        let mut lab =
            Self { server: None, directory, user, prefix: "/usr".into(), addresses: Vec::new() };
        let mut server = lab.shell(&format!("exec hca-sim serve fabric {options}"));
        server.await_output("ready");
        lab.server = Some(server);
        for (variable, node) in [("A", "server"), ("B", "client")] {
            let address = lab.ctl(&format!("address {node}")).trim().into();
            lab.addresses.push((variable, address));
        }
        lab
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn command(&self, program: &Path) -> Command {
        let (mut command, home) = (Command::new(program), self.directory.path());
        command.current_dir(home).env_clear().envs([("TMPDIR", home), ("HOME", home)]);
        let prefix = self.prefix.display();
        command.env("PATH", format!("{}:{prefix}/bin:{prefix}/sbin:/usr/bin:/bin", home.display()));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command.envs(self.addresses.clone());
        command
    }

    /// On no node.
    pub(crate) fn shell(&self, line: &str) -> Process {
        Process::start(self.command("/bin/sh".as_ref()).args(["-c", line]))
    }

    /// One command on a node. `$A` is the address of `server`, and `$B` that of `client`.
    pub(crate) fn start(&self, node: &str, line: &str) -> Process {
        let mut command = self.command(&self.path("hca-sim"));
        Process::start(command.args([
            "exec",
            "--node",
            node,
            "--",
            "sh",
            "-c",
            &format!("exec {line}"),
        ]))
    }

    #[track_caller]
    pub(crate) fn run(&self, node: &str, line: &str) -> String {
        self.start(node, line).succeed()
    }

    #[track_caller]
    pub(crate) fn ctl(&self, line: &str) -> String {
        self.shell(&format!("hca-sim ctl {line}")).succeed()
    }

    /// What the switch has sent to `server` and to `client`.
    pub(crate) fn received(&self, counter: &str) -> [u64; 2] {
        let file = format!("cat /sys/class/infiniband/hcasim0/ports/1/counters/{counter}");
        ["server", "client"].map(|node| self.run(node, &file).trim().parse().unwrap())
    }

    /// Starts a program on `server`, and gives it once it listens by librdmacm or by TCP.
    ///
    /// Trying the client again would not do. One that is refused on its first connection ends the
    /// others, and with them a server that has just begun to listen.
    #[track_caller]
    pub(crate) fn listen(&self, line: &str) -> Process {
        let mut server = self.start("server", line);
        let pid = server.child.id();
        let has_port = || self.shell("ss -Hltnp").succeed().contains(&format!(",pid={pid},"));
        wait_for(line, || {
            server.assert_running();
            let listeners: Vec<Value> = serde_json::from_str(&self.ctl("listeners")).unwrap();
            (listeners.iter().any(|it| it["process"] == pid) || has_port()).then_some(())
        });
        server
    }

    /// Both must succeed, with at least so many packets on their cables. Gives what they printed.
    #[track_caller]
    pub(crate) fn pair(&self, server: &str, client: &str, packets: u64) -> String {
        let before: u64 = self.received("port_rcv_packets").iter().sum();
        let server = self.listen(server);
        let output = finish(self.start("client", client)) + &finish(server);
        let crossed = self.received("port_rcv_packets").iter().sum::<u64>() - before;
        assert!(
            crossed >= packets,
            "{client}: only {crossed} packets crossed the fabric\n{output}"
        );
        output
    }

    /// Compiles a program of this folder.
    pub(crate) fn build(&self, compiler: &str, name: &str, libraries: &str) {
        let source = format!("{name}.c");
        fs::copy(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("verbs").join(&source),
            self.path(&source),
        )
        .unwrap();
        self.shell(&format!("{compiler} -Wall -Wextra -Werror {source} -o {name} {libraries}"))
            .succeed();
    }
}

impl Drop for Lab {
    /// A server that has failed, or has dropped a client, explains a test's failure.
    fn drop(&mut self) {
        if let Some(server) = self.server.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("the server said:\n{}", server.output());
        }
    }
}
