//! A cluster on one machine, for tests and benchmarks. It knows nothing of Ferrule's crates.
//!
//! Each host has its own network, host name, IPC, `/sys` and `/dev/shm`, and sees the
//! machine's other files and its processes. Its NICs `eth0`, `eth1`… lead to one switch, a bridge
//! in a namespace of its own, so no packet reaches the machine's real networks. The namespaces
//! have no names. They end, with all that runs in them, when the [`Cluster`] is dropped or this
//! process dies. It takes iproute2 and util-linux, and root or leave to make user namespaces.
//!
//! ```
//! use ferrule_testbed::Layout;
//!
//! let Some(cluster) = Layout::hosts(2).nics(2).rate(1000).start_or_skip() else { return Ok(()) };
//! let name = cluster.host(1).command("uname").arg("-n").output()?;
//! assert_eq!(name.stdout, b"host1\n");
//! cluster.host(1).nic(0).cut()?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod host;
mod namespaces;
mod resets;

pub use host::{Host, Nic};
pub use resets::reset_connections;

use namespaces::Namespaces;
use std::io;
use std::sync::Arc;

/// What a cluster is to be made of.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Layout {
    hosts: u8,
    nics: u8,
    rate: Option<u32>,
}

impl Layout {
    /// Up to 254 hosts, named `host0`, `host1`…, each with one NIC at the machine's own speed.
    pub fn hosts(hosts: usize) -> Self {
        assert!(hosts < 255, "a subnet has room for 254 hosts");
        Self { hosts: hosts as u8, nics: 1, rate: None }
    }

    /// The NICs of each host. Those with one number share a subnet.
    pub fn nics(self, nics: usize) -> Self {
        Self { nics: nics.try_into().expect("there are 255 subnets"), ..self }
    }

    /// Slows every NIC, as [`Nic::set_rate`] does.
    pub fn rate(self, megabits: u32) -> Self {
        Self { rate: Some(megabits), ..self }
    }

    /// Makes the cluster. The error's kind is `Unsupported` if this machine does not allow one.
    pub fn start(self) -> io::Result<Cluster> {
        let bridge =
            |switch: Namespaces| switch.shell("ip link add switch up type bridge").map(|_| switch);
        let switch = Arc::new(Namespaces::outermost().and_then(bridge).map_err(|cause| {
            let needs = "needs iproute2, util-linux, and root or user namespaces";
            io::Error::new(io::ErrorKind::Unsupported, format!("{needs}: {cause}"))
        })?);
        let hosts = (0..self.hosts).map(|number| Host::new(&switch, number, self));
        Ok(Cluster { hosts: hosts.collect::<io::Result<_>>()? })
    }

    /// For tests: `None`, after saying why, if this machine does not allow a cluster.
    ///
    /// # Panics
    /// On any other failure, and on that one too if `CI` is set.
    pub fn start_or_skip(self) -> Option<Cluster> {
        let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
        match self.start() {
            Ok(cluster) => Some(cluster),
            Err(why) if why.kind() == io::ErrorKind::Unsupported && !in_ci => {
                // Not `eprintln!`, whose words a passing test keeps to itself.
                let _ = io::Write::write_fmt(&mut io::stderr(), format_args!("skipped: {why}\n"));
                None
            }
            Err(why) => panic!("cannot make a cluster: {why}"),
        }
    }
}

/// Running hosts. Dropping it kills whatever still runs in them.
pub struct Cluster {
    hosts: Vec<Host>,
}

impl Cluster {
    /// All hosts, in order.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The host with this number.
    pub fn host(&self, number: usize) -> &Host {
        &self.hosts[number]
    }
}
