//! An agent of a vendor's class that hands out one file, such as a log, and its client. It works
//! while IP does not.
//!
//! ```sh
//! vendor mlx5_0:1 serve /var/log/syslog    # on one host
//! vendor mlx5_0:1 get LID > syslog         # on another
//! ```
//!
//! Any port of the partition can read the file.

use std::error::Error;
use std::io::{self, Write};
use std::time::Duration;
use std::{env, fs};

use hca_umad::Umad;
use mad_core::wire::{AttributeId, Class, Lid, Mad, Method, Status};
use mad_core::{Address, AgentId, Event, MadService, Registration, SendOptions};

const CLASS: Class = Class::new(0x38);
/// The OpenFabrics Alliance's. Use your own.
const OUI: u32 = 0x00_1405;
const FILE: AttributeId = AttributeId::new(0x10);
/// The upper byte of a status is the class's own.
const UNREADABLE: Status = Status::new(0x0100);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn registration() -> Registration {
    Registration::gsi().class(CLASS, 1).oui(OUI).rmpp(Mad::RMPP_VERSION)
}

struct Server(AgentId);

impl Server {
    fn new(port: &mut dyn MadService) -> Result<Self> {
        Ok(Self(port.register(registration().methods([Method::GET]))?))
    }

    fn poll(&self, port: &mut dyn MadService, read: impl Fn() -> io::Result<Vec<u8>>) {
        while let Some(event) = port.next_event(self.0) {
            let Event::Received(request) = event else { continue };
            let refusal = match (request.mad().attribute_id() == FILE).then(&read) {
                Some(Ok(bytes)) => {
                    port.reply_long(self.0, &request, &[&bytes]).err().map(|_| Status::BUSY)
                }
                Some(Err(_)) => Some(UNREADABLE),
                None => Some(Status::UNSUPPORTED_ATTRIBUTE),
            };
            if let Some(status) = refusal {
                port.send_unsignaled(self.0, &request.mad().response(status), request.source());
            }
        }
    }
}

struct Client(AgentId);

impl Client {
    fn ask(port: &mut dyn MadService, server: Lid) -> Result<Self> {
        let agent = port.register(registration())?;
        let options = SendOptions::to(Address::gsi(server)).timeout(Duration::from_secs(1));
        port.send(agent, &Mad::new(CLASS, 1, Method::GET, FILE), options.retries(5))?;
        Ok(Self(agent))
    }

    /// The file, once all of it has come.
    fn poll(&self, port: &mut dyn MadService) -> Result<Option<Vec<u8>>> {
        while let Some(event) = port.next_event(self.0) {
            match event {
                Event::Received(answer) if answer.mad().status() != Status::OK => {
                    return Err(format!("that port refuses: {}", answer.mad().status()).into());
                }
                Event::Received(answer) => {
                    let start = answer.mad().headers().len();
                    let mut bytes = vec![0; answer.message_len() - start];
                    port.read_message(&answer, start, &mut bytes)?;
                    return Ok(Some(bytes));
                }
                Event::SendDone(done) => done.result()?,
                _ => {}
            }
        }
        Ok(None)
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        [device, "serve", file] => {
            let mut port = Umad::open(device)?;
            let server = Server::new(&mut port)?;
            println!("serving {file} at LID {}", port.attributes().lid());
            loop {
                port.wait(None)?;
                server.poll(&mut port, || fs::read(file));
            }
        }
        [device, "get", lid] => {
            let mut port = Umad::open(device)?;
            let client = Client::ask(&mut port, Lid::new(lid.parse()?))?;
            loop {
                port.wait(None)?;
                if let Some(bytes) = client.poll(&mut port)? {
                    return Ok(io::stdout().write_all(&bytes)?);
                }
            }
        }
        _ => Err("usage: vendor DEVICE[:PORT] serve FILE | vendor DEVICE[:PORT] get LID".into()),
    }
}

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        eprintln!("vendor: {error}");
        std::process::exit(1);
    }
}

#[test]
fn a_file_crosses_a_lossy_fabric() -> Result<()> {
    let mut fabric = hca_sim::Fabric::new(hca_sim::Topology::fat_tree(2)?, 1);
    fabric.bring_up()?;
    fabric.inject_everywhere(hca_sim::Fault::Drop, 0.01);
    let (near, far) = (fabric.find("host1")?, fabric.find("host2")?);
    let (file, lid): (Vec<_>, _) =
        ((0..1 << 20).map(|at| (at % 251) as u8).collect(), fabric.lid(far));

    let (server, client) = (Server::new(fabric.port(far))?, Client::ask(fabric.port(near), lid)?);
    let mut fetched = None;
    fabric.run_until(Duration::from_secs(10), |fabric| {
        server.poll(fabric.port(far), || Ok(file.clone()));
        fetched = client.poll(fabric.port(near)).unwrap();
        fetched.is_some()
    });
    assert!(fetched == Some(file));
    Ok(())
}
