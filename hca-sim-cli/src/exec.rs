//! `hca-sim exec`, and the environment that attaches a program to a node.

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow};
use clap::Args;

use crate::confine;
use crate::control::node_name_or_none;
use crate::ipc::{self, NODE_VARIABLE, SOCKET_VARIABLE};
use crate::paths::{self, LIBRARY_NAME, Socket};

const SYSFS_VARIABLE: &str = "HCA_SIM_SYSFS";

#[derive(Args)]
pub(crate) struct Program {
    /// The node's description, id, GUID or LID [default: the first host]
    #[arg(long, env = NODE_VARIABLE, value_parser = node_name_or_none)]
    node: Option<String>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Program {
    pub(crate) fn new(command: Vec<OsString>) -> Self {
        Self { node: None, command }
    }

    /// Empty for the first host.
    pub(crate) fn node(&self) -> &str {
        self.node.as_deref().unwrap_or_default()
    }

    /// The command, attached to the node with this id, whose `sys` is in `root`. The library is put
    /// below `files`.
    pub(crate) fn attached(
        &self,
        socket: &Path,
        (node_id, root): (&str, &Path),
        files: &Path,
    ) -> Result<Command> {
        let directory = paths::install_library(files)?;
        // A space would end an entry of LD_PRELOAD, but not one of the search path.
        let has_space = directory.as_os_str().as_encoded_bytes().contains(&b' ');
        let library = if has_space { LIBRARY_NAME.into() } else { directory.join(LIBRARY_NAME) };
        let mut lists: Vec<(_, OsString)> = vec![
            ("LD_PRELOAD", library.into()),
            // AddressSanitizer refuses to follow a preloaded library. Ours passes its calls on.
            ("ASAN_OPTIONS", "verify_asan_link_order=0".into()),
        ];
        lists.extend(has_space.then(|| ("LD_LIBRARY_PATH", directory.into())));
        let mut command = Command::new(&self.command[0]);
        command.env(SYSFS_VARIABLE, root.join("sys"));
        for (variable, mut list) in lists {
            if let Some(others) = env::var_os(variable).filter(|others| !others.is_empty()) {
                list.extend([":".into(), others]);
            }
            command.env(variable, list);
        }
        command.args(&self.command[1..]).env(SOCKET_VARIABLE, socket).env(NODE_VARIABLE, node_id);
        // The tools are in /usr/sbin, which a plain user's PATH lacks.
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        if !env::split_paths(&path).any(|place| place == Path::new("/usr/sbin")) {
            path.push(":/usr/sbin");
            command.env("PATH", path);
        }
        Ok(command)
    }

    pub(crate) fn cannot_start(&self, error: &io::Error) -> anyhow::Error {
        let name = self.command[0].display();
        match error.kind() {
            ErrorKind::NotFound => anyhow!(
                "cannot find {name}; install it or give its path (the usual tools are in the \
                 packages opensm and infiniband-diags)"
            ),
            _ => anyhow!("cannot run {name}: {error}"),
        }
    }
}

/// Returns only if it fails.
pub(crate) fn exec(socket: &Socket, program: &Program) -> Result<()> {
    let socket = socket.path()?;
    let node_id = ipc::request(&socket, &["node", program.node()])?;
    let root = ipc::request(&socket, &["host", "", &node_id])?;
    let mut command =
        program.attached(&socket, (&node_id, root.as_ref()), &paths::user_directory()?)?;
    confine::shut_out_real_devices()?;
    let error = command.exec();
    Err(program.cannot_start(&error))
}
