//! The TCP back end, named `Socket`. It uses only the plugin contract, as a vendor's would, and
//! knows nothing of collectives or ranks.
//!
//! The calling thread drives it: a small message costs one system call at each end, and a large one
//! goes straight between the caller's buffer and the kernel. The rules for choosing interfaces and
//! ports are public, so that a host's other sockets can follow them.
//!
//! ```
//! use ferrule_net::Host;
//!
//! let net = ferrule_net_socket::init(Host::with_settings(&[("NCCL_SOCKET_IFNAME", "=lo")]))?;
//! assert_eq!((net.name(), net.devices()[0].name.as_str()), ("Socket", "lo"));
//!
//! let (handle, mut listener) = net.listen(0)?;
//! let mut connector = net.connect(0, &handle)?;
//! while listener.accept()?.is_none() {
//!     connector.poll()?;
//! }
//! # Ok::<(), ferrule_net::Error>(())
//! ```

mod connect;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod interfaces;
mod listen;
mod peek;
mod ports;
mod receive;
mod requests;
mod send;
mod socket;
mod stripes;
mod wire;

use std::ffi::CStr;
use std::fs;
use std::ops::RangeInclusive;

use ferrule_net::{
    Connector, Error, ErrorKind, Handle, Host, Listener, Net, Plugin, Properties, Result,
};

pub use interfaces::{Interface, interfaces, usable_addresses};
pub use ports::{bind_listener, port_range};
pub use socket::{Socket, part};

use stripes::Striping;

/// Starts the back end without loading a library: the last resort for [`ferrule_net::select`].
pub fn init(host: Host) -> Result<Box<dyn Net>> {
    Ok(Box::new(Tcp::init(host)?))
}

/// The TCP back end. Each of the [`interfaces`] is a device.
pub struct Tcp {
    host: Host,
    interfaces: Vec<Interface>,
    devices: Vec<Properties>,
    ports: Option<RangeInclusive<u16>>,
    striping: Striping,
}

impl Plugin for Tcp {
    const NAME: &'static CStr = c"Socket";

    fn init(host: Host) -> Result<Self> {
        let (interfaces, speed) = (interfaces(&host)?, speed_override(&host)?);
        let devices = interfaces.iter().enumerate().map(|(i, each)| describe(i, each, speed));
        let list = interfaces.iter().map(|each| format!("{} ({})", each.name, each.address.ip()));
        host.info(format_args!("Socket: using {}", list.collect::<Vec<_>>().join(", ")));
        Ok(Self {
            devices: devices.collect(),
            ports: port_range(&host)?,
            striping: Striping::from_settings(&host),
            interfaces,
            host,
        })
    }
}

impl Tcp {
    fn interface(&self, device: usize) -> Result<&Interface> {
        self.interfaces.get(device).ok_or_else(|| {
            let message = format!("no device {device}: Socket has {}", self.interfaces.len());
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

impl Net for Tcp {
    fn name(&self) -> &str {
        "Socket"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let address = self.interface(device)?.address;
        let listener =
            listen::Listening::start(&self.host, address, self.ports.as_ref(), self.striping)?;
        Ok((listener.invitation().encode(), Box::new(listener)))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        let invitation = wire::Invitation::decode(handle)?;
        Ok(Box::new(connect::Connecting::start(self.interface(device)?, invitation)?))
    }
}

fn speed_override(host: &Host) -> Result<Option<u32>> {
    let parse = |text: String| {
        text.parse().ok().filter(|&speed| speed > 0).ok_or_else(|| {
            let allowed = "a whole number of Mb/s above 0, such as 25000";
            let message = format!("FERRULE_NET_SPEED={text} is invalid: expected {allowed}");
            Error::new(ErrorKind::InvalidUsage, message)
        })
    };
    host.setting("FERRULE_NET_SPEED").map(parse).transpose()
}

fn describe(index: usize, interface: &Interface, speed: Option<u32>) -> Properties {
    // An alias such as `eth0:1` has no folder of its own.
    let link = interface.name.split(':').next().unwrap_or_default();
    let folder = format!("/sys/class/net/{link}");
    // Virtual links report -1, or nothing.
    let probed = || fs::read_to_string(format!("{folder}/speed")).ok()?.trim().parse().ok();

    let mut device = Properties::new(&interface.name);
    device.pci_path = fs::canonicalize(format!("{folder}/device")).ok();
    device.guid = index as u64;
    device.speed_mbps = speed.or_else(probed).filter(|&s| s > 0).unwrap_or(device.speed_mbps);
    device.max_requests = requests::CAPACITY;
    device.max_message = wire::MAX_MESSAGE;
    device
}
