//! The back end proper: all that needs an adapter.

mod adapter;
mod device;
mod link;
mod meeting;
mod memory;
mod receive;
mod send;

use std::ffi::CStr;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use ferrule_net::{
    Connector, Error, ErrorKind, Handle, Host, Listener, Net, Plugin, Properties, Result,
};

use crate::line::Line;
use crate::settings::Settings;
use crate::{Fabric, Port, verbs};
use adapter::Adapter;
use device::Device;
use meeting::{Meeting, Role};

const SYSFS: &str = "/sys";

/// The InfiniBand and RoCE back end. Each active port is a device.
///
/// Handshakes go over the first device of `Side`, a back end whose registration pins nothing.
pub struct Ib<Side> {
    devices: Vec<Arc<Device>>,
    properties: Vec<Properties>,
    side: Arc<dyn Net>,
    side_type: PhantomData<fn() -> Side>,
}

impl<Side: Plugin> Plugin for Ib<Side> {
    const NAME: &'static CStr = c"IB";

    fn init(host: Host) -> Result<Self> {
        let devices = open_devices(&host)?;
        let list: Vec<_> = devices.iter().map(|device| device.summary()).collect();
        host.info(format_args!("IB: using {}", list.join(", ")));
        Ok(Self {
            properties: devices.iter().map(|device| device.properties.clone()).collect(),
            devices,
            side: Arc::new(Side::init(without_threads(host))?),
            side_type: PhantomData,
        })
    }
}

impl<Side> Ib<Side> {
    fn device(&self, index: usize) -> Result<&Arc<Device>> {
        self.devices.get(index).ok_or_else(|| {
            let message = format!("no device {index}: IB has {}", self.devices.len());
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

impl<Side> Net for Ib<Side> {
    fn name(&self) -> &str {
        "IB"
    }

    fn devices(&self) -> &[Properties] {
        &self.properties
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let (device, (handle, line)) = (self.device(device)?, Line::answer(&self.side)?);
        Ok((handle, Box::new(Meeting::start(Role::Receiver, device, line)?)))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        let (device, line) = (self.device(device)?, Line::call(&self.side, handle)?);
        Ok(Box::new(Meeting::start(Role::Sender, device, line)?))
    }
}

/// The ports that work and are wanted; never none.
fn open_devices(host: &Host) -> Result<Vec<Arc<Device>>> {
    let mut settings = Settings::read(host);
    if settings.is_disabled {
        return Err(Error::new(ErrorKind::InvalidUsage, "NCCL_IB_DISABLE turns IB off"));
    }
    let ports = crate::ports(Path::new(SYSFS));
    if ports.is_empty() {
        return Err(Error::new(ErrorKind::System, "this host has no RDMA device"));
    }
    let can_relax = verbs::has_relaxed_ordering();
    if *settings.relaxed_ordering.get_or_insert(can_relax) && !can_relax {
        let why = "NCCL_IB_PCI_RELAXED_ORDERING=1 needs the libibverbs of rdma-core 28 or later";
        host.warn(why);
        return Err(Error::new(ErrorKind::InvalidUsage, why));
    }
    let is_wanted = |port: &Port| settings.adapters.admits(&port.adapter, port.number);
    if !ports.iter().any(is_wanted) {
        let list = host.setting("NCCL_IB_HCA").unwrap_or_default();
        let names: Vec<_> = ports.iter().map(Port::to_string).collect();
        host.warn(format_args!("NCCL_IB_HCA={list} leaves none of {}", names.join(", ")));
    }
    memory::lift_memlock_limit();

    let (mut devices, mut passed_over) = (Vec::<Arc<Device>>::new(), Vec::new());
    for port in ports {
        let name = port.to_string();
        let opened = match port.fabric {
            _ if !is_wanted(&port) => Err("is left out by NCCL_IB_HCA".into()),
            Fabric::Other => Err("is neither InfiniBand nor RoCE".into()),
            _ if !port.is_active() => Err(format!("is {} ({})", port.state, port.physical_state)),
            _ if port.gids.is_empty() => Err("has no GID in this network namespace".into()),
            _ => {
                let sibling = devices.last().filter(|last| last.adapter.name == port.adapter);
                let adapter = sibling.map(|sibling| Ok(sibling.adapter.clone()));
                adapter
                    .unwrap_or_else(|| Adapter::open(host, &port.adapter))
                    .and_then(|adapter| Device::new(adapter, port, settings.clone()))
                    .map_err(|error| format!("cannot be opened: {error}"))
            }
        };
        match opened {
            Ok(device) => devices.push(Arc::new(device)),
            Err(why) => passed_over.push(format!("{name} {why}")),
        }
    }
    if devices.is_empty() {
        let message = format!("no RDMA port is usable: {}", passed_over.join("; "));
        return Err(Error::new(ErrorKind::System, message));
    }
    passed_over.iter().for_each(|why| host.info(format_args!("IB: {why}")));
    Ok(devices)
}

/// Handshakes need none of the threads and sockets that may be set for bulk TCP.
fn without_threads(host: Host) -> Host {
    let logger = host.clone();
    Host::new(
        move |level, line| logger.log(level, format_args!("IB handshakes: {line}")),
        move |name| match name {
            "NCCL_SOCKET_NTHREADS" | "NCCL_NSOCKS_PERTHREAD" => None,
            _ => host.setting(name),
        },
    )
}
