//! One host: running things in it, and doing things to its NICs.

use crate::Layout;
use crate::namespaces::Namespaces;
use std::ffi::OsStr;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::Arc;

/// What makes new namespaces look like a machine of their own.
const BOOT: &str = "
mount -t tmpfs shm /dev/shm
mount -t sysfs sys /sys
ip link set lo up
# A NIC answers for its own address only, so that each subnet's traffic keeps to its NICs.
echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
";

/// A host of a [`Cluster`](crate::Cluster).
pub struct Host {
    namespaces: Namespaces,
    switch: Arc<Namespaces>,
    number: u8,
    nics: u8,
}

impl Host {
    pub(crate) fn new(switch: &Arc<Namespaces>, number: u8, layout: Layout) -> io::Result<Self> {
        let host =
            Self { namespaces: switch.inner()?, switch: switch.clone(), number, nics: layout.nics };
        host.shell(&format!("hostname {}{BOOT}", host.name()))?;
        for nic in host.nics() {
            nic.plug_in()?;
            if layout.rate.is_some() {
                nic.set_rate(layout.rate)?;
            }
        }
        Ok(host)
    }

    /// Its host name.
    pub fn name(&self) -> String {
        format!("host{}", self.number)
    }

    /// The address of its first NIC.
    pub fn address(&self) -> Ipv4Addr {
        self.nic(0).address()
    }

    /// The NIC with this number.
    pub fn nic(&self, number: usize) -> Nic<'_> {
        self.nics().nth(number).expect("the host has no such NIC")
    }

    /// All its NICs, in order.
    pub fn nics(&self) -> impl Iterator<Item = Nic<'_>> {
        (0..self.nics).map(|number| Nic { host: self, number })
    }

    /// A command that runs in this host. The child's id is the program's, so signals reach it.
    ///
    /// `NCCL_SOCKET_IFNAME` is not inherited: it names the machine's interfaces, not the host's.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.namespaces.command(program);
        command.env_remove("NCCL_SOCKET_IFNAME");
        command
    }

    /// The words that run the command after them in this host, for launchers such as `mpirun`.
    pub fn prefix(&self) -> Vec<String> {
        self.namespaces.prefix()
    }

    /// Runs a shell script as this host's root, up to its first failure, and gives what it printed.
    pub fn shell(&self, script: &str) -> io::Result<String> {
        self.namespaces.shell(script)
    }

    /// Gives it a boot id of its own. Until then its ranks know that all hosts share the cores.
    pub fn hide_the_shared_kernel(&self) -> io::Result<()> {
        let script = "random=/proc/sys/kernel/random
            cat $random/uuid > /dev/shm/boot_id
            mount --bind /dev/shm/boot_id $random/boot_id
            rm /dev/shm/boot_id";
        self.shell(script).map(drop)
    }

    /// [Cuts](Nic::cut) all its NICs.
    pub fn cut_off(&self) -> io::Result<()> {
        self.nics().try_for_each(|nic| nic.cut())
    }

    /// Undoes [`Self::cut_off`].
    pub fn reconnect(&self) -> io::Result<()> {
        self.nics().try_for_each(|nic| nic.reconnect())
    }
}

/// A NIC, with its cable and its port on the switch.
#[derive(Clone, Copy)]
pub struct Nic<'a> {
    host: &'a Host,
    number: u8,
}

impl Nic<'_> {
    /// Its name in the host.
    pub fn name(&self) -> String {
        format!("eth{}", self.number)
    }

    /// `10.77.NIC.HOST+1`, in a /24.
    pub fn address(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.number, self.host.number + 1)
    }

    /// Gives it an IPv6 address too, in a /64.
    pub fn add_ipv6(&self) -> io::Result<Ipv6Addr> {
        let [.., subnet, host] = self.address().octets().map(u16::from);
        let address = Ipv6Addr::new(0xfd77, subnet, 0, 0, 0, 0, 0, host);
        self.host.shell(&format!("ip address add {address}/64 dev {} nodad", self.name()))?;
        Ok(address)
    }

    /// Limits both directions to so many Mbit/s, or lifts the limit. It still reports 10 Gbit/s.
    pub fn set_rate(&self, megabits: Option<u32>) -> io::Result<()> {
        let queue = megabits
            .map_or("pfifo".into(), |rate| format!("tbf rate {rate}mbit burst 128k limit 4m"));
        self.host.shell(&format!("tc qdisc replace dev {} root {queue}", self.name()))?;
        self.at_switch(&format!("tc qdisc replace dev $port root {queue}"))
    }

    /// Takes the interface down, which the host's programs can see, or brings it up again.
    pub fn set_up(&self, is_up: bool) -> io::Result<()> {
        let state = if is_up { "up" } else { "down" };
        self.host.shell(&format!("ip link set {} {state}", self.name())).map(drop)
    }

    /// Has the switch drop its packets, both ways. The link stays up, and nobody is told.
    pub fn cut(&self) -> io::Result<()> {
        self.at_switch("ip link set $port nomaster")
    }

    /// Undoes [`Self::cut`].
    pub fn reconnect(&self) -> io::Result<()> {
        self.at_switch("ip link set $port master switch")
    }

    /// The bytes that it has sent and those that it has received, headers included.
    pub fn traffic(&self) -> io::Result<(u64, u64)> {
        let (pid, name) = (self.host.namespaces.pid(), self.name());
        let count = |way| {
            let path = format!("/proc/{pid}/root/sys/class/net/{name}/statistics/{way}_bytes");
            std::fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
        };
        Ok((count("tx")?, count("rx")?))
    }

    fn plug_in(&self) -> io::Result<()> {
        let (pid, name, address) = (self.host.namespaces.pid(), self.name(), self.address());
        self.at_switch(&format!(
            "ip link add $port up master switch type veth peer name {name} netns {pid}"
        ))?;
        // The kernel reports the carrier in its own time, and programs pass over a NIC without one.
        let script = format!(
            "ip address add {address}/24 dev {name}
             ip link set {name} up
             for _ in $(seq 1000); do ip link show {name} | grep -q 'state UP' && exit; sleep 0.01; done
             exit 1"
        );
        self.host.shell(&script).map(drop)
    }

    fn at_switch(&self, script: &str) -> io::Result<()> {
        let port = format!("host{}-{}", self.host.number, self.number);
        self.host.switch.shell(&script.replace("$port", &port)).map(drop)
    }
}
