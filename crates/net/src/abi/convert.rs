//! The contract's values to and from their ABI forms. The numbers here are part of the ABI.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::v1;
use crate::{Buffer, Error, ErrorKind, Level, Memory, MemoryKind, Properties, Region, Result};

impl From<Error> for v1::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Internal => 0,
            ErrorKind::Closed => 1,
            ErrorKind::System => 2,
            ErrorKind::InvalidArgument => 3,
            ErrorKind::InvalidUsage => 4,
            ErrorKind::Truncated => 5,
        };
        Self { kind, message: error.message().into() }
    }
}

impl From<v1::Error> for Error {
    fn from(error: v1::Error) -> Self {
        let kind = match error.kind {
            1 => ErrorKind::Closed,
            2 => ErrorKind::System,
            3 => ErrorKind::InvalidArgument,
            4 => ErrorKind::InvalidUsage,
            5 => ErrorKind::Truncated,
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error.message.as_str())
    }
}

pub(super) fn level_number(level: Level) -> u32 {
    match level {
        Level::Warn => 0,
        Level::Info => 1,
        Level::Trace => 2,
    }
}

pub(super) fn level_from(number: u32) -> Level {
    match number {
        0 => Level::Warn,
        1 => Level::Info,
        _ => Level::Trace,
    }
}

impl From<&Properties> for v1::Properties {
    fn from(device: &Properties) -> Self {
        let flag = |set, bit| if set { bit } else { 0 };
        let pci_path = device.pci_path.as_ref().map(|path| path.as_os_str().as_bytes());
        Self {
            name: device.name.as_str().into(),
            pci_path: pci_path.unwrap_or_default().into(),
            guid: device.guid,
            port: device.port,
            speed_mbps: device.speed_mbps,
            latency_us: device.latency_us,
            flags: flag(device.gpu_memory, v1::GPU_MEMORY)
                | flag(device.dmabuf, v1::DMABUF)
                | flag(device.registration_pins, v1::REGISTRATION_PINS)
                | flag(device.registration_is_global, v1::REGISTRATION_IS_GLOBAL)
                | flag(device.force_flush, v1::FORCE_FLUSH),
            max_requests: device.max_requests,
            max_group: device.max_group.min(v1::MAX_GROUP),
            max_message: device.max_message,
            max_connections: device.max_connections,
        }
    }
}

impl From<&v1::Properties> for Properties {
    fn from(device: &v1::Properties) -> Self {
        let has = |bit| device.flags & bit != 0;
        let pci_path = OsString::from_vec(device.pci_path.to_vec());
        Self {
            name: device.name.to_string(),
            pci_path: (!pci_path.is_empty()).then(|| pci_path.into()),
            guid: device.guid,
            port: device.port,
            speed_mbps: device.speed_mbps,
            latency_us: device.latency_us,
            gpu_memory: has(v1::GPU_MEMORY),
            dmabuf: has(v1::DMABUF),
            registration_pins: has(v1::REGISTRATION_PINS),
            registration_is_global: has(v1::REGISTRATION_IS_GLOBAL),
            force_flush: has(v1::FORCE_FLUSH),
            max_requests: device.max_requests,
            max_group: device.max_group,
            max_message: device.max_message,
            max_connections: device.max_connections,
        }
    }
}

impl From<Memory> for v1::Memory {
    fn from(Memory { ptr, len, kind }: Memory) -> Self {
        let (kind, fd, offset) = match kind {
            MemoryKind::Host => (0, -1, 0),
            MemoryKind::Gpu => (1, -1, 0),
            MemoryKind::DmaBuf { fd, offset } => (2, fd, offset),
        };
        Self { ptr, len, kind, fd, offset }
    }
}

impl TryFrom<v1::Memory> for Memory {
    type Error = Error;

    fn try_from(v1::Memory { ptr, len, kind, fd, offset }: v1::Memory) -> Result<Self> {
        let kind = match kind {
            0 => MemoryKind::Host,
            1 => MemoryKind::Gpu,
            2 => MemoryKind::DmaBuf { fd, offset },
            _ => {
                let message = format!("this plugin does not know memory of kind {kind}");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
        };
        Ok(Self { ptr, len, kind })
    }
}

impl From<Buffer> for v1::Buffer {
    #[inline]
    fn from(Buffer { ptr, len, region, tag }: Buffer) -> Self {
        Self { ptr, len, region: region.0, tag }
    }
}

impl From<v1::Buffer> for Buffer {
    #[inline]
    fn from(v1::Buffer { ptr, len, region, tag }: v1::Buffer) -> Self {
        Self { ptr, len, region: Region(region), tag }
    }
}

/// Converts a group of buffers without allocating. The first `buffers.len()` entries count.
pub(super) fn group<A: Copy, B: From<A>>(buffers: &[A]) -> Result<[B; v1::MAX_GROUP]> {
    if !(1..=v1::MAX_GROUP).contains(&buffers.len()) {
        let message = format!("a receive takes 1 to 8 buffers, not {}", buffers.len());
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(std::array::from_fn(|i| buffers[i.min(buffers.len() - 1)].into()))
}
