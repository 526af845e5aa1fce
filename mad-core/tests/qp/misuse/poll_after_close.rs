use mad_core::{Instant, Port, driver::Driver};

fn unload(mut port: Port<Vec<u8>>, driver: &mut dyn Driver) {
    port.close(driver, |_, _| {});
    port.poll(Instant::ZERO, driver, 1);
}

fn main() {}
