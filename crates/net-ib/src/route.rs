//! Choosing the GIDs by which two ports reach each other.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// The most GIDs that a port tells its peer of.
const MAX_OFFERED: usize = 16;
/// The most pairs of them that are tried.
const MAX_ROUTES: usize = 6;

/// The protocol that a GID belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE over UDP, which can be routed.
    RoceV2,
    /// RoCE in bare Ethernet frames.
    RoceV1,
}

/// One entry of a port's table of addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table, as `NCCL_IB_GID_INDEX` gives it.
    pub index: u8,
    /// The address. An IPv4 one is mapped.
    pub address: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
    /// The network interface that it comes from; nothing on InfiniBand.
    pub interface: String,
}

impl Gid {
    /// Whether it comes from no configured address, and so reaches no further than one switch.
    pub fn is_link_local(&self) -> bool {
        match self.address.to_ipv4_mapped() {
            Some(address) => address.is_link_local(),
            None => self.address.is_unicast_link_local(),
        }
    }

    /// Only GIDs of one class can talk. Lower is likelier to reach another host.
    fn class(&self) -> (GidKind, bool, bool) {
        match self.kind {
            // Subnets' prefixes may differ, and the default one is link-local.
            GidKind::InfiniBand => (self.kind, false, false),
            _ => (self.kind, self.is_link_local(), self.address.to_ipv4_mapped().is_none()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV2 => "RoCE v2",
            GidKind::RoceV1 => "RoCE v1",
        };
        let on = if self.interface.is_empty() { "" } else { " on " };
        let Self { index, address, interface, .. } = self;
        write!(f, "GID {index} = {} ({kind}{on}{interface})", address.to_canonical())
    }
}

/// `gids` in words.
pub(crate) fn list(gids: &[Gid]) -> String {
    match gids {
        [] => "no GID".into(),
        _ => gids.iter().map(Gid::to_string).collect::<Vec<_>>().join(", "),
    }
}

/// What a port offers of its `table`: the one that is `wanted` if it has that, else the likeliest.
/// An InfiniBand port always goes by its first.
pub(crate) fn offered(mut table: Vec<Gid>, wanted: Option<u8>) -> Vec<Gid> {
    let is_infiniband = table.first().is_some_and(|gid| gid.kind == GidKind::InfiniBand);
    if !is_infiniband && table.iter().any(|gid| Some(gid.index) == wanted) {
        table.retain(|gid| Some(gid.index) == wanted);
    }
    table.sort_by_key(|gid| (gid.class(), gid.index));
    table.truncate(if is_infiniband { 1 } else { MAX_OFFERED });
    table
}

/// The pairs of a sender's and a receiver's GIDs that are worth trying, best first. Both ends work
/// out the same list.
pub(crate) fn routes(sender: &[Gid], receiver: &[Gid]) -> Vec<[Gid; 2]> {
    let pairs = sender.iter().flat_map(|from| receiver.iter().map(move |to| [from, to]));
    let mut pairs: Vec<_> = pairs.filter(|[from, to]| from.class() == to.class()).collect();
    // A GID has no netmask, but addresses in one subnet share more leading bits than others do.
    pairs.sort_by_key(|[from, to]| {
        (from.class(), Reverse((from.address.to_bits() ^ to.address.to_bits()).leading_zeros()))
    });
    pairs.into_iter().take(MAX_ROUTES).map(|pair| pair.map(Gid::clone)).collect()
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::GidKind::*;
    use super::*;

    fn table(kinds: &[GidKind], addresses: &str) -> Vec<Gid> {
        let addresses = addresses.split(' ').map(|text| match text.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        });
        let entries = addresses.flat_map(|address| kinds.iter().map(move |&kind| (address, kind)));
        let gid = |((address, kind), index)| Gid { index, address, kind, interface: String::new() };
        entries.zip(0..).map(gid).collect()
    }

    /// As on a ConnectX: each address is there twice.
    fn roce(addresses: &str) -> Vec<Gid> {
        table(&[RoceV1, RoceV2], addresses)
    }

    fn indices(sender: &[Gid], receiver: &[Gid]) -> Vec<[u8; 2]> {
        routes(sender, receiver).into_iter().map(|pair| pair.map(|gid| gid.index)).collect()
    }

    #[test]
    fn routable_ipv4_comes_first_though_the_indices_differ() {
        let routes = indices(&roce("fe80::1 10.1.0.1 fd00::1"), &roce("fe80::2 fd00::2 10.1.0.2"));
        assert_eq!(routes, [[3, 5], [5, 3], [1, 1], [2, 4], [4, 2], [0, 0]]);
    }

    #[test]
    fn each_peer_is_reached_from_its_own_subnet() {
        let own = roce("10.1.0.1 10.2.0.1 169.254.0.1");
        assert_eq!(indices(&own, &roce("10.1.0.9"))[0], [1, 1]);
        assert_eq!(indices(&own, &roce("10.2.0.9"))[0], [3, 1]);
        assert_eq!(indices(&own, &roce("169.254.0.2 192.168.0.9"))[0], [1, 3]);
    }

    #[test]
    fn gids_that_cannot_talk_are_not_tried() {
        assert!(indices(&roce("10.1.0.1"), &roce("fd00::2")).is_empty());
        assert!(indices(&roce("fe80::1"), &table(&[InfiniBand], "fe80::2")).is_empty());
        let subnets = ["fe80::1", "fec0::2"].map(|address| table(&[InfiniBand], address));
        assert_eq!(indices(&subnets[0], &subnets[1]), [[0, 0]]);
    }

    #[test]
    fn a_wanted_index_is_the_only_one_offered_where_it_applies() {
        let offered = |table, wanted| -> Vec<_> {
            offered(table, wanted).iter().map(|gid| gid.index).collect()
        };
        assert_eq!(offered(roce("fe80::1 10.1.0.1"), Some(2)), [2]);
        assert_eq!(offered(roce("fe80::1 10.1.0.1"), Some(9)), [3, 1, 2, 0]);
        assert_eq!(offered(table(&[InfiniBand], "fe80::1 fe80::2"), Some(1)), [0]);
    }
}
