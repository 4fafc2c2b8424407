//! Choosing interfaces by `NCCL_SOCKET_IFNAME` and `NCCL_SOCKET_FAMILY`.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::{io, ptr};

use ferrule_net::{Error, ErrorKind, Host, Result};

/// Bridges and ends of pipes to containers and VMs: they seldom lead to another host.
const LOCAL_PREFIXES: [&str; 5] = ["docker", "veth", "br-", "cni", "virbr"];

/// A network interface that is up, and the address to use on it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its address, with port 0, and with its scope if it is IPv6 link-local.
    pub address: SocketAddr,
}

/// The interfaces to use, best first; never none.
///
/// `NCCL_SOCKET_IFNAME` is a comma list of name prefixes and subnets (`eth,10.1.0.0/16`). A leading
/// `^` excludes them instead, and `=` makes names exact. Where nothing is named for inclusion,
/// container bridges are used only if nothing else has an address but a link-local one, and
/// loopback last.
///
/// `NCCL_SOCKET_FAMILY` is `AF_INET` or `AF_INET6`. Unset, an interface's IPv4 address is preferred.
pub fn interfaces(host: &Host) -> Result<Vec<Interface>> {
    let all = addresses().map_err(|error| Error::io("listing network interfaces", &error))?;
    choose(&all, host)
}

/// Every address that the settings allow and that a peer might reach, best first; never none.
///
/// Unlike [`interfaces`], it holds container bridges and all of an interface's addresses. Loopback
/// and link-local ones are there only if they are among the `interfaces`.
pub fn usable_addresses(host: &Host) -> Result<Vec<SocketAddr>> {
    let mut all = addresses().map_err(|error| Error::io("listing network interfaces", &error))?;
    let mut usable: Vec<_> = choose(&all, host)?.iter().map(|each| each.address).collect();
    let (names, ipv6) = (host.setting("NCCL_SOCKET_IFNAME"), wants_ipv6(host));
    let filter = Filter::parse(names.as_deref().unwrap_or_default())?;
    all.retain(|each| {
        ipv6.is_none_or(|ipv6| each.address.is_ipv6() == ipv6) && filter.admits(each)
    });
    all.sort_by_key(|each| (tier(each), address_rank(each)));
    for each in all.iter().filter(|each| matches!(tier(each), (false, false, _))) {
        if !usable.contains(&each.address) {
            usable.push(each.address);
        }
    }
    Ok(usable)
}

fn choose(all: &[Interface], host: &Host) -> Result<Vec<Interface>> {
    let (names, ipv6) = (host.setting("NCCL_SOCKET_IFNAME"), wants_ipv6(host));
    let filter = Filter::parse(names.as_deref().unwrap_or_default())?;
    let in_family = |each: &Interface| ipv6.is_none_or(|ipv6| each.address.is_ipv6() == ipv6);

    let mut chosen: Vec<Interface> = Vec::new();
    for each in all.iter().filter(|each| in_family(each) && filter.admits(each)) {
        match chosen.iter_mut().find(|other| other.name == each.name) {
            Some(other) if address_rank(each) < address_rank(other) => other.address = each.address,
            Some(_) => {}
            None => chosen.push(each.clone()),
        }
    }
    if filter.include.is_empty() {
        let best = chosen.iter().map(tier).min();
        chosen.retain(|each| Some(tier(each)) == best);
        // As in NCCL, IP over InfiniBand comes first.
        chosen.sort_by_key(|each| !each.name.starts_with("ib"));
    }
    if chosen.is_empty() {
        return Err(nothing_matches(all, names, ipv6));
    }
    Ok(chosen)
}

fn nothing_matches(all: &[Interface], names: Option<String>, ipv6: Option<bool>) -> Error {
    if all.is_empty() {
        return Error::new(ErrorKind::System, "no network interface is up, not even loopback");
    }
    let names = names.map(|names| format!("NCCL_SOCKET_IFNAME={names}"));
    let family = ipv6.map(|v6| format!("NCCL_SOCKET_FAMILY=AF_INET{}", if v6 { "6" } else { "" }));
    let asked: Vec<_> = names.into_iter().chain(family).collect();
    let up: Vec<_> =
        all.iter().map(|each| format!("{} {}", each.name, each.address.ip())).collect();
    let (asked, up) = (asked.join(" with "), up.join(", "));
    Error::new(ErrorKind::InvalidUsage, format!("{asked} matches no interface; these are up: {up}"))
}

fn wants_ipv6(host: &Host) -> Option<bool> {
    let family = host.setting("NCCL_SOCKET_FAMILY")?;
    match family.to_ascii_uppercase().as_str() {
        "AF_INET" => Some(false),
        "AF_INET6" => Some(true),
        _ => {
            host.warn(format_args!(
                "NCCL_SOCKET_FAMILY={family} is ignored: expected AF_INET or AF_INET6"
            ));
            None
        }
    }
}

/// Lower is better among one interface's addresses.
fn address_rank(interface: &Interface) -> u8 {
    match interface.address.ip() {
        IpAddr::V4(ip) => 2 * u8::from(ip.is_link_local()),
        IpAddr::V6(ip) => 1 + 2 * u8::from(ip.is_unicast_link_local()),
    }
}

/// Lower is likelier to reach other hosts.
fn tier(interface: &Interface) -> (bool, bool, bool) {
    let local = LOCAL_PREFIXES.iter().any(|prefix| interface.name.starts_with(prefix));
    let loopback = interface.name == "lo" || interface.address.ip().is_loopback();
    // Every link that is up has a link-local address, configured or not: a bridge's ports too.
    (loopback, address_rank(interface) >= 2, local)
}

/// `NCCL_SOCKET_IFNAME`, parsed.
#[derive(Default)]
struct Filter {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

enum Pattern {
    Prefix(String),
    Exact(String),
    Subnet(IpAddr, u32),
}

impl Filter {
    /// Marks on the first entry hold for the whole list, as in NCCL. Later ones may add their own.
    fn parse(list: &str) -> Result<Self> {
        let (all_excluded, all_exact, _) = marks(list);
        let mut filter = Self::default();
        for (excluded, exact, text) in list.split(',').map(marks).filter(|m| !m.2.is_empty()) {
            let pattern = Pattern::parse(text, exact || all_exact).ok_or_else(|| {
                let message = format!(
                    "NCCL_SOCKET_IFNAME={list} is invalid: {text} is no subnet like 10.1.0.0/16"
                );
                Error::new(ErrorKind::InvalidUsage, message)
            })?;
            if excluded || all_excluded { &mut filter.exclude } else { &mut filter.include }
                .push(pattern);
        }
        Ok(filter)
    }

    fn admits(&self, interface: &Interface) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|each| each.matches(interface));
        (self.include.is_empty() || any(&self.include)) && !any(&self.exclude)
    }
}

/// Whether `entry` starts with `^`, whether `=` comes next, and the rest.
fn marks(entry: &str) -> (bool, bool, &str) {
    fn strip(text: &str, mark: char) -> (bool, &str) {
        text.strip_prefix(mark).map_or((false, text), |rest| (true, rest.trim()))
    }
    let (excluded, rest) = strip(entry.trim(), '^');
    let (exact, rest) = strip(rest, '=');
    (excluded, exact, rest)
}

impl Pattern {
    fn parse(text: &str, exact: bool) -> Option<Self> {
        let width = |ip: IpAddr| if ip.is_ipv4() { 32 } else { 128 };
        if let Some((ip, bits)) = text.split_once('/') {
            let (ip, bits) = (ip.parse().ok()?, bits.parse().ok()?);
            return (bits <= width(ip)).then_some(Self::Subnet(ip, bits));
        }
        Some(match text.parse() {
            Ok(ip) => Self::Subnet(ip, width(ip)),
            Err(_) if exact => Self::Exact(text.into()),
            Err(_) => Self::Prefix(text.into()),
        })
    }

    fn matches(&self, interface: &Interface) -> bool {
        match *self {
            Self::Prefix(ref prefix) => interface.name.starts_with(prefix),
            Self::Exact(ref name) => interface.name == *name,
            Self::Subnet(network, bits) => match (network, interface.address.ip()) {
                (IpAddr::V4(a), IpAddr::V4(b)) => {
                    (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits
                }
                (IpAddr::V6(a), IpAddr::V6(b)) => {
                    (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits
                }
                _ => false,
            },
        }
    }
}

/// Every IP address of every running interface, in the kernel's order.
fn addresses() -> io::Result<Vec<Interface>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    while unsafe { libc::getifaddrs(&mut list) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let (mut found, mut next) = (Vec::new(), list);
    // SAFETY: the entries live until `freeifaddrs`, and the last one's link is null.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        let running = entry.ifa_flags & libc::IFF_RUNNING as u32 != 0;
        // SAFETY: `getifaddrs` gives null or an address as long as its family needs.
        if running && let Some(address) = unsafe { ip_address(entry.ifa_addr) } {
            // SAFETY: every entry has a name.
            let name = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy().into_owned();
            found.push(Interface { name, address });
        }
    }
    // SAFETY: nothing borrowed from the list is left.
    unsafe { libc::freeifaddrs(list) };
    Ok(found)
}

/// # Safety
/// `address` is null or a whole address of its family.
unsafe fn ip_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    match i32::from(unsafe { address.as_ref() }?.sa_family) {
        libc::AF_INET => {
            // SAFETY: the family says so.
            let v4 = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
            Some((Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)), 0).into())
        }
        libc::AF_INET6 => {
            // SAFETY: the family says so.
            let v6 = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
            Some(SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), 0, 0, v6.sin6_scope_id).into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "lo 127.0.0.1, lo ::1, docker0 172.17.0.1, eth1 fe80::1, eth1 fd00::1, \
        eth1 10.1.0.5, eth10 10.2.0.5, ib0 10.3.0.5, veth9 fe80::9, br-ab 172.18.0.1, usb0 fe80::7";

    fn pick(machine: &str, names: &str, family: &str) -> Result<String> {
        let all = machine.split(", ").filter_map(|entry| entry.split_once(' '));
        let all: Vec<_> = all
            .map(|(name, ip)| Interface {
                name: name.into(),
                address: SocketAddr::new(ip.parse().unwrap(), 0),
            })
            .collect();
        let settings = [("NCCL_SOCKET_IFNAME", names), ("NCCL_SOCKET_FAMILY", family)];
        let chosen = choose(&all, &Host::with_settings(&settings))?;
        let shown = chosen.iter().map(|each| format!("{} {}", each.name, each.address.ip()));
        Ok(shown.collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn names_subnets_and_families_choose_interfaces() {
        for (names, family, expected) in [
            ("", "", "ib0 10.3.0.5, eth1 10.1.0.5, eth10 10.2.0.5"),
            ("eth1", "", "eth1 10.1.0.5, eth10 10.2.0.5"),
            ("=eth1", "", "eth1 10.1.0.5"),
            (" =eth1, lo ,", "", "lo 127.0.0.1, eth1 10.1.0.5"),
            ("^eth,usb", "", "ib0 10.3.0.5"),
            ("^=eth1,ib0", "", "eth10 10.2.0.5"),
            ("^docker0,^ib", "", "eth1 10.1.0.5, eth10 10.2.0.5"),
            ("eth,^=eth1", "", "eth10 10.2.0.5"),
            ("docker", "", "docker0 172.17.0.1"),
            ("10.2.0.0/15", "", "eth10 10.2.0.5, ib0 10.3.0.5"),
            ("^10.2.0.0/15", "", "eth1 10.1.0.5"),
            ("fd00::/8", "", "eth1 fd00::1"),
            ("10.1.0.5", "", "eth1 10.1.0.5"),
            ("", "af_inet6", "eth1 fd00::1"),
            ("lo", "AF_INET6", "lo ::1"),
            ("=eth1", "IPv9", "eth1 10.1.0.5"),
        ] {
            assert_eq!(pick(SERVER, names, family).unwrap(), expected, "{names:?} {family:?}");
        }
    }

    #[test]
    fn container_links_and_loopback_are_last_resorts() {
        assert_eq!(pick("lo 127.0.0.1, veth0 10.0.0.1", "", "").unwrap(), "veth0 10.0.0.1");
        assert_eq!(pick("eth0 fe80::1, br-ex 10.0.0.1", "", "").unwrap(), "br-ex 10.0.0.1");
        assert_eq!(pick("lo ::1, lo 127.0.0.1", "", "").unwrap(), "lo 127.0.0.1");
    }

    #[test]
    fn a_choice_that_matches_nothing_lists_what_is_there() {
        let error = pick("lo 127.0.0.1, eth0 10.0.0.1", "eth0", "AF_INET6").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        assert_eq!(
            error.message(),
            "NCCL_SOCKET_IFNAME=eth0 with NCCL_SOCKET_FAMILY=AF_INET6 matches no interface; \
             these are up: lo 127.0.0.1, eth0 10.0.0.1"
        );
        assert!(pick(SERVER, "10.0.0.0/33", "").unwrap_err().message().contains("no subnet"));
        assert!(pick("", "", "").unwrap_err().message().contains("no network interface is up"));
    }
}
