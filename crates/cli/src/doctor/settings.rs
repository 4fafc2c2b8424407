//! Settings that are mistyped, invalid, or left on after debugging.

use super::report::{Area, Host, some_of};
use super::system::System;
use crate::env::warnings_alone;
use crate::topo::counted;
use ferrule_base::settings::Verdict;

/// Flags that people set to get past a fault, and forget.
const WORKAROUNDS: [&str; 2] = ["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"];
/// Ranks that differ in these refuse to start.
pub(super) const AGREED: [&str; 3] = ["NCCL_ALGO", "NCCL_PROTO", "FERRULE_DETERMINISTIC"];

pub(super) fn examine(system: &System, host: &mut Host) {
    let variables = &system.variables;
    for name in AGREED {
        host.fact(name, variables.get(name).unwrap_or_default().to_ascii_lowercase());
    }
    let (notes, mut unused) = (&mut host.on(Area::Settings), Vec::new());
    for (name, variable) in variables.iter() {
        let origin = &variable.origin;
        match Verdict::of(name, &variable.value) {
            Verdict::Used if WORKAROUNDS.contains(&name) && system.is_set(name) => notes.note(
                format!("{name} ({origin}) turns a fast path off"),
                "unset it: each connection is proved, and falls back by itself",
            ),
            Verdict::Used => {}
            Verdict::Ignored | Verdict::Unknown(None) => unused.push(name),
            Verdict::Unknown(Some(meant)) => {
                notes.warning(format!("{name} ({origin}) is no setting"), format!("write {meant}"));
            }
            // The value is not shown, since it may be a secret.
            Verdict::Invalid(invalid) => {
                let remedy = format!("give it {}", invalid.allowed);
                let summary = format!("{name} ({origin}) has a value that it does not take");
                match warnings_alone(name, variable) {
                    Some(_) => notes.warning(format!("{summary}, so the default is used"), remedy),
                    None => notes.error(format!("{summary}, so init fails"), remedy),
                }
            }
        }
    }
    for problem in variables.problems() {
        notes.warning(
            problem,
            "write one NAME=VALUE a line, in a file that the job's user can read",
        );
    }
    if !unused.is_empty() {
        let remedy = "remove them, unless a plugin or the application reads them";
        notes.note(format!("these have no effect on Ferrule: {}", some_of(&unused)), remedy);
    }
    notes.else_ok(format!("{}, all valid", counted(variables.iter().count(), "variable")));
}
