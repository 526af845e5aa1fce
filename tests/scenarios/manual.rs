//! The manual's table of QP transitions is the one that `modify_qp` checks.

use std::fmt::Write;

use mad_core::qp::{AttributeMask, QpState, QpType};

fn cell(qp_type: QpType, from: QpState, to: QpState) -> String {
    let rule = qp_type.rule(from, to).expect("every type has the same transitions");
    let names = |mask: AttributeMask| mask.to_string().replace(" | ", ", ");
    match (rule.required(), rule.optional()) {
        (AttributeMask::NONE, AttributeMask::NONE) => "none".into(),
        (AttributeMask::NONE, optional) => format!("({})", names(optional)),
        (required, AttributeMask::NONE) => names(required),
        (required, optional) => format!("{} ({})", names(required), names(optional)),
    }
}

#[test]
fn the_state_table_in_the_manual_is_true() {
    let mut table =
        String::from("| Transition | RC | UC | UD | QP0 and QP1 |\n|---|---|---|---|---|\n");
    for (&from, &to) in
        QpState::ALL.iter().flat_map(|from| QpState::ALL.iter().map(move |to| (from, to)))
    {
        let types = [QpType::Rc, QpType::Uc, QpType::Ud, QpType::Gsi];
        assert_eq!(QpType::Smi.rule(from, to), QpType::Gsi.rule(from, to));
        if matches!(to, QpState::Reset | QpState::Error) {
            let is_legal = (from, to) != (QpState::Reset, QpState::Error);
            assert!(types.iter().all(|qp_type| qp_type.rule(from, to).is_some() == is_legal));
        } else if types.iter().any(|qp_type| qp_type.rule(from, to).is_some()) {
            let cells = types.map(|qp_type| cell(qp_type, from, to));
            writeln!(table, "| {from} to {to} | {} |", cells.join(" | ")).unwrap();
        }
    }
    let page = include_str!("../../docs/connections.md");
    assert!(page.ends_with(&table), "docs/connections.md should end with:\n{table}");
}
