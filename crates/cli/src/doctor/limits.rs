//! The limits on locked memory and on descriptors. Ferrule lifts each soft one to the hard one.

use super::report::{Area, Host};
use super::system::{System, bytes};

/// A root holds one for each process of its job, and a connection takes up to four.
const ENOUGH_DESCRIPTORS: u64 = 16_384;
const ENOUGH_LOCKED_BYTES: u64 = 4 << 30;

pub(super) fn examine(system: &System, host: &mut Host) {
    let notes = &mut host.on(Area::Limits);
    let Some(table) = system.read("proc/self/limits") else {
        return notes.note("the limits cannot be read", "mount /proc");
    };
    // `None` is unlimited.
    let hard = |name| {
        let row = table.lines().find_map(|row| row.strip_prefix(name))?;
        row.split_whitespace().nth(1)?.parse::<u64>().ok()
    };
    let has_rdma = system.ports.iter().any(|port| port.is_active());
    match hard("Max locked memory") {
        None => notes.ok("locked memory is unlimited"),
        Some(limit) if has_rdma && limit < ENOUGH_LOCKED_BYTES => notes.warning(
            format!("locked memory is limited to {}, and RDMA locks all its buffers", bytes(limit)),
            "make `ulimit -l` unlimited: memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity \
             for a service such as slurmd, `--ulimit memlock=-1` for a container",
        ),
        Some(limit) => notes.ok(format!("locked memory is limited to {}, which only RDMA uses", bytes(limit))),
    }
    match hard("Max open files") {
        None => notes.ok("open files are unlimited"),
        Some(limit) if limit < ENOUGH_DESCRIPTORS => notes.warning(
            format!("a process may have {limit} open files, which large jobs run out of"),
            "raise `ulimit -Hn` to 65536 or more: nofile in /etc/security/limits.conf, LimitNOFILE for \
             a service, `--ulimit nofile=65536` for a container",
        ),
        Some(limit) => notes.ok(format!("a process may have {limit} open files")),
    }
}
