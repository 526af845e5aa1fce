use mad_core::{qp::management, wire::QKey};

fn main() {
    management::ResetToInit::new(0, QKey::GSI).port(1);
}
