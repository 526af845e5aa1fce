use mad_core::qp::QpAttributes;

fn modify_qp(attributes: &QpAttributes) {
    let _ = attributes.path_mtu;
}

fn main() {}
