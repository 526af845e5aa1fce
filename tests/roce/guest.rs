//! Outside programs on the simulated Ethernet: QEMU guests, and our own example.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::{LazyLock, mpsc};

use hca_soft::ethernet::smoltcp::phy::{Device, RxToken, TxToken};
use hca_soft::ethernet::smoltcp::time::Instant as Timestamp;
use stack_tests::output_of;
use tempfile::TempDir;

use crate::node::Net;

const LINUX_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 2];
/// Comes between a command's output and its exit status.
const END: &str = "@@end";

static IMAGE: LazyLock<String> = LazyLock::new(|| {
    output_of(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/guest-image"), &[]).trim().into()
});

/// A process that is killed when this is dropped.
pub(crate) struct Program {
    child: Child,
    directory: TempDir,
    /// The length of the output that has been passed.
    read: usize,
    /// While it is on the Ethernet.
    cable: Rc<RefCell<Option<hca_sim::ethernet::Nic>>>,
}

impl Program {
    /// Runs a program in a directory in which its socket is `nic`.
    fn start(directory: TempDir, program: &str, arguments: &[&str]) -> Self {
        let output = File::create(directory.path().join("output")).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", program]).args(arguments).current_dir(&directory);
        command.stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        Self { child: command.spawn().unwrap(), directory, read: 0, cable: Rc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Joins a socket with QEMU's framing to the Ethernet.
    fn plug(&self, net: &mut Net, mac: [u8; 6], mut socket: UnixStream) {
        let ((sender, frames), mut reader) = (mpsc::channel(), socket.try_clone().unwrap());
        std::thread::spawn(move || -> Option<()> {
            loop {
                let mut len = [0; 4];
                reader.read_exact(&mut len).ok()?;
                let mut frame = vec![0; u32::from_be_bytes(len) as usize];
                reader.read_exact(&mut frame).ok()?;
                sender.send(frame).ok()?;
            }
        });
        let cable = self.cable.clone();
        cable.replace(Some(net.lan.nic(mac, 1500)));
        net.tasks.push(Box::new(move |now| {
            let (mut nic, now) =
                (cable.borrow_mut(), Timestamp::from_micros((now.as_nanos() / 1000) as i64));
            let nic = nic.as_mut()?;
            for frame in frames.try_iter() {
                nic.transmit(now)?.consume(frame.len(), |into| into.copy_from_slice(&frame));
            }
            while let Some((frame, _)) = nic.receive(now) {
                let framed =
                    frame.consume(|frame| [&(frame.len() as u32).to_be_bytes(), frame].concat());
                socket.write_all(&framed).ok()?;
            }
            None
        }));
    }

    /// The `rping` example, whose IP address, and so whose MAC address, ends in these bytes.
    pub(crate) fn rping(net: &mut Net, address_end: [u8; 4], options: &str) -> Self {
        let program = std::env::var("RPING").expect("`make test-roce` sets RPING");
        let arguments: Vec<_> = options.split_whitespace().chain(["--stream", "nic"]).collect();
        let mut rping = Self::start(TempDir::new().unwrap(), &program, &arguments);
        rping.read_until(net, "ready\n");
        let [a, b, c, d] = address_end;
        rping.plug(net, [2, 0, a, b, c, d], UnixStream::connect(rping.path("nic")).unwrap());
        rping
    }

    /// A microvm with one NIC of this kind.
    pub(crate) fn qemu(net: &mut Net, mac: [u8; 6], nic: &str, more: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("nic")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let line = format!(
            "-M microvm,pcie=on,rtc=on,ioapic2=off -accel tcg,thread=single -m 512 -nodefaults \
             -display none -serial stdio -no-reboot \
             -netdev stream,id=n,server=off,addr.type=unix,addr.path=nic -device {nic},netdev=n,mac={}",
            mac.map(|byte| format!("{byte:02x}")).join(":")
        );
        let arguments: Vec<_> = line.split(' ').chain(more.iter().copied()).collect();
        let mut qemu = Self::start(directory, "qemu-system-x86_64", &arguments);
        let (socket, _) = net.wait(|| {
            assert_eq!(qemu.child.try_wait().unwrap(), None);
            listener.accept().ok()
        });
        qemu.plug(net, mac, socket);
        qemu
    }

    /// Debian's kernel with Soft-RoCE, at 10.0.0.2 and fd00::2, and at 10.0.7.2 on VLAN 7.
    pub(crate) fn linux(net: &mut Net) -> Self {
        // On a loaded host, Linux can hang as it measures its clock.
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
        let bogomips =
            cpus.lines().find_map(|line| line.strip_prefix("bogomips")?.split(':').nth(1));
        let khz = (bogomips.unwrap().trim().parse::<f64>().unwrap() * 500.0) as u32;
        let options = format!(
            "console=ttyS0 loglevel=1 panic=-1 oops=panic highres=off no_timer_check nowatchdog \
             reboot=t tsc=reliable tsc_early_khz={khz} rdinit=/init-roce"
        );
        let [kernel, initramfs] = ["kernel", "initramfs"].map(|name| format!("{}/{name}", *IMAGE));
        let boot = ["-kernel", &kernel, "-initrd", &initramfs, "-append", &options];
        let mut linux = Self::qemu(net, LINUX_MAC, "virtio-net-pci,romfile=,addr=5", &boot);
        linux.finish(net);
        linux
    }

    pub(crate) fn power_off(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.cable.take();
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("output")).unwrap()).replace('\r', "")
    }

    /// Waits until it prints `text`, and gives what came between the last such text and this.
    #[track_caller]
    pub(crate) fn read_until(&mut self, net: &mut Net, text: &str) -> String {
        let before = net.wait(|| {
            let status = self.child.try_wait().unwrap();
            let found =
                self.output()[self.read..].split_once(text).map(|(before, _)| before.to_owned());
            assert!(found.is_some() || status.is_none(), "{status:?} came before {text:?}");
            found
        });
        self.read += before.len() + text.len();
        before
    }

    /// Has the guest's shell begin a command.
    pub(crate) fn begin(&mut self, command: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    /// [`begin`](Self::begin), for a server of librdmacm's. It returns once that listens.
    pub(crate) fn serve(&mut self, net: &mut Net, command: &str) {
        // The kernel's NVMe target may listen too.
        let listens =
            "until rdma resource show cm_id | grep -v :4420 | grep -q LISTEN; do sleep 0.2; done";
        self.begin(&format!("{command} & {listens}; echo serving; wait $!"));
        self.read_until(net, "serving\n");
    }

    /// What the command printed, once it has succeeded.
    #[track_caller]
    pub(crate) fn finish(&mut self, net: &mut Net) -> String {
        let output = self.read_until(net, END);
        assert_eq!(self.read_until(net, "\n"), "0", "{output}");
        output
    }

    #[track_caller]
    pub(crate) fn run(&mut self, net: &mut Net, command: &str) -> String {
        self.begin(command);
        self.finish(net)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.power_off();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!("---\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
