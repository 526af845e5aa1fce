use mad_core::{qp::rc, wire::Mtu};

fn main() {
    rc::RtsToRts::new().path_mtu(Mtu::BYTES_1024);
    rc::SqdToSqd::new().path_mtu(Mtu::BYTES_1024);
}
