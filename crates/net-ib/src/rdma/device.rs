//! One port in use: its properties, its address, and the paths that leave it.

use std::path::Path as FilePath;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use ferrule_net::{Error, ErrorKind, Properties, Result};

use super::SYSFS;
use super::adapter::{Adapter, Health};
use crate::line::Card;
use crate::message::{MAX_GROUP, MAX_MESSAGE_BYTES, MAX_REQUESTS};
use crate::settings::Settings;
use crate::verbs::Path;
use crate::{Fabric, Gid, Port, has_peer_memory, lock, route};

pub(super) struct Device {
    pub(super) adapter: Arc<Adapter>,
    pub(super) port: Port,
    pub(super) properties: Properties,
    /// As they apply to this port.
    pub(super) settings: Settings,
    /// Whether GPU memory can be registered by its address.
    pub(super) has_peer_memory: bool,
    /// The GIDs to offer, and the count of the table's changes when they were read.
    gids: Mutex<(Vec<Gid>, u64)>,
    has_made_detour: AtomicBool,
}

impl Device {
    pub(super) fn new(
        adapter: Arc<Adapter>,
        port: Port,
        mut settings: Settings,
    ) -> io::Result<Self> {
        let (state, host) = (adapter.context.port(port.number)?, &adapter.host);
        if let (Fabric::Roce, Some(index)) = (port.fabric, settings.gid_index)
            && !port.gids.iter().any(|gid| gid.index == index)
        {
            let gids = route::list(&port.gids);
            host.warn(format_args!(
                "NCCL_IB_GID_INDEX={index} is ignored on {port}, which has {gids}"
            ));
        }
        if settings.pkey_index >= state.partition_keys.max(1) {
            host.warn(format_args!(
                "NCCL_IB_PKEY={} is ignored on {port}: it takes an index into the port's table of \
                 {} partition keys",
                settings.pkey_index, state.partition_keys
            ));
            settings.pkey_index = 0;
        }
        if port.is_soft_roce {
            // It takes 7 to mean for ever.
            settings.retries = settings.retries.min(6);
        }
        settings.adaptive_routing.get_or_insert(port.fabric == Fabric::InfiniBand);

        let has_peer_memory = has_peer_memory(FilePath::new(SYSFS));
        let mut properties = Properties::new(&port.adapter);
        properties.pci_path = port.pci_path.clone();
        (properties.guid, properties.port) = (port.guid, port.number.into());
        if port.speed_mbps > 0 {
            properties.speed_mbps = port.speed_mbps;
        }
        (properties.gpu_memory, properties.dmabuf) =
            (has_peer_memory, adapter.context.takes_dmabuf());
        (properties.registration_pins, properties.registration_is_global) = (true, true);
        (properties.max_requests, properties.max_group) = (MAX_REQUESTS, MAX_GROUP);
        properties.max_message = state.max_message.min(MAX_MESSAGE_BYTES);

        let gids = Mutex::new((route::offered(port.gids.clone(), settings.gid_index), 0));
        Ok(Self {
            adapter,
            port,
            properties,
            settings,
            has_peer_memory,
            gids,
            has_made_detour: false.into(),
        })
    }

    /// For the log.
    pub(super) fn summary(&self) -> String {
        let fabric = if self.port.fabric == Fabric::Roce { "RoCE" } else { "InfiniBand" };
        let mut facts = format!("{fabric}, {} Mb/s", self.properties.speed_mbps);
        for (holds, words) in [
            (self.settings.relaxed_ordering == Some(true), ", relaxed ordering"),
            (self.settings.adaptive_routing == Some(true), ", adaptive routing"),
            (self.has_peer_memory, ", peer memory"),
            (self.properties.dmabuf, ", dma-buf"),
        ] {
            facts += if holds { words } else { "" };
        }
        format!("{} ({facts})", self.port)
    }

    pub(super) fn health(&self) -> Health {
        self.adapter.health(self.port.number)
    }

    /// Notes that a connection did not take its best route, and says whether that is news.
    pub(super) fn is_first_detour(&self) -> bool {
        !self.has_made_detour.swap(true, Ordering::Relaxed)
    }

    /// What to tell a peer, or an error if the port is down.
    pub(super) fn card(&self, control: (u64, u32)) -> Result<Card> {
        let (health, port) = (self.health(), &self.port);
        let state = self.adapter.context.port(port.number);
        let state = state.map_err(|error| Error::io(format_args!("querying {port}"), &error))?;
        if health.is_lost || !state.is_active {
            return Err(Error::new(ErrorKind::System, format!("RDMA port {port} is down")));
        }
        let mut gids = lock(&self.gids);
        if gids.1 != health.gid_changes {
            *gids = (route::offered(port.read_gids(), self.settings.gid_index), health.gid_changes);
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Ok(Card {
            name: format!("{port} of {} (pid {})", host.trim(), std::process::id()),
            gids: gids.0.clone(),
            lid: state.lid,
            needs_global_route: state.needs_global_route,
            mtu_bytes: state.mtu_bytes,
            queue_pairs: self.settings.queue_pairs,
            control,
        })
    }

    /// The path between two cards' GIDs, ours first.
    pub(super) fn path(&self, [own, peer]: [&Card; 2], [from, to]: &[Gid; 2]) -> Path {
        let subnet = |gid: &Gid| gid.address.to_bits() >> 64;
        let is_global = self.port.fabric == Fabric::Roce
            || own.needs_global_route
            || peer.needs_global_route
            || subnet(from) != subnet(to);
        Path {
            port: self.port.number,
            lid: peer.lid,
            global: is_global.then_some((from.index, to.address)),
            mtu_bytes: own.mtu_bytes.min(peer.mtu_bytes),
            service_level: self.settings.service_level,
            traffic_class: self.settings.traffic_class,
            timeout: self.settings.timeout,
            retries: self.settings.retries,
        }
    }
}
