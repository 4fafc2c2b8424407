//! Finding the driver and its devices.

use crate::sys::{self, Api};
use crate::{Context, Error, Result, unless};
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

const LIBRARY: &str = "libcuda.so.1";
/// CUDA 12.2, which came with driver 535 and whose PTX our kernels are.
const OLDEST_VERSION: i32 = 12020;

/// A loaded and initialised driver that has at least one device.
#[derive(Clone, Copy)]
pub struct Driver {
    pub(crate) api: &'static Api,
}

impl Driver {
    /// Loads the driver at `path`, else the system's, and initialises it. A process that has done
    /// so cannot use CUDA in a child that it forks.
    ///
    /// `None` means that there is no driver or no device. A driver that is there but fails is an
    /// error, and so is a `path` that cannot be loaded.
    pub fn load(path: Option<&Path>) -> Result<Option<Self>> {
        let Some(api) = open(path)? else { return Ok(None) };
        // SAFETY: takes no pointer.
        match unsafe { api.cuInit(0) } {
            // The toolkit's stub is for linking against, on machines that have no driver.
            Err(Error::Call { code: sys::CUDA_ERROR_STUB_LIBRARY, .. }) => return Ok(None),
            result => {
                if !unless(sys::CUDA_ERROR_NO_DEVICE, result)? {
                    return Ok(None);
                }
            }
        }
        let driver = Self { api };
        if driver.device_count()? == 0 {
            return Ok(None);
        }
        match driver.version()? {
            version if version < OLDEST_VERSION => Err(Error::TooOld(version)),
            _ => Ok(Some(driver)),
        }
    }

    /// The newest CUDA version that the driver supports: 12020 for 12.2.
    pub fn version(self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.api.cuDriverGetVersion(&mut version) }.map(|()| version)
    }

    /// The number of devices that this process can see.
    pub fn device_count(self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.api.cuDeviceGetCount(&mut count) }.map(|()| count as u32)
    }

    /// The device numbered `ordinal` in this process.
    pub fn device(self, ordinal: u32) -> Result<Device> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.api.cuDeviceGet(&mut handle, ordinal as i32) }?;
        Ok(Device { driver: self, handle })
    }

    /// The device with this UUID, if this process can see it.
    pub fn find_device(self, uuid: [u8; 16]) -> Result<Option<Device>> {
        for ordinal in 0..self.device_count()? {
            let device = self.device(ordinal)?;
            if device.uuid()? == uuid {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }

    /// The calling thread's context; where it has none, device 0's, as CUDA's runtime would take.
    pub fn current_context(self) -> Result<Context> {
        let (mut context, mut handle) = (0, 0);
        // SAFETY: the pointer is to a local.
        unsafe { self.api.cuCtxGetCurrent(&mut context) }?;
        if context == 0 {
            return self.device(0)?.primary_context();
        }
        // SAFETY: the pointer is to a local.
        unsafe { self.api.cuCtxGetDevice(&mut handle) }?;
        Ok(Context::new(Device { driver: self, handle }, context))
    }
}

/// Binds a library once and for good: a driver cannot be unloaded safely.
fn open(path: Option<&Path>) -> Result<Option<&'static Api>> {
    static OPEN: Mutex<Vec<(PathBuf, &'static Api)>> = Mutex::new(Vec::new());
    let name = path.unwrap_or(Path::new(LIBRARY));
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, api)) = open.iter().find(|(known, _)| known == name) {
        return Ok(Some(api));
    }
    // SAFETY: the library is NVIDIA's driver, or one that the user put in its place.
    let library = match unsafe { Library::new(name) } {
        Ok(library) => Box::leak(Box::new(library)),
        // The loader starts its message with the file that it failed on. A driver whose own
        // dependency is missing, or that is damaged, is there but broken.
        Err(error) if path.is_none() && error.to_string().starts_with(&format!("{LIBRARY}: ")) => {
            return Ok(None);
        }
        Err(error) => return Err(Error::Load(error.to_string())),
    };
    // SAFETY: as above.
    let api = Box::leak(Box::new(unsafe { Api::bind(library) }));
    open.push((name.into(), api));
    Ok(Some(api))
}

/// A GPU.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) driver: Driver,
    pub(crate) handle: i32,
}

/// What a [`Device`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The product's name.
    pub name: String,
    /// The same in every process, whatever `CUDA_VISIBLE_DEVICES` says.
    pub uuid: [u8; 16],
    /// The PCI address in lower case, as `0000:06:00.0`.
    pub bus_id: String,
    /// The compute capability: 90 for 9.0.
    pub capability: u32,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// Whether [`Buffer::mappable`](crate::Buffer::mappable) works.
    pub mappable_memory: bool,
    /// Whether an NVSwitch can multicast and reduce for it.
    pub multicast: bool,
}

impl Device {
    /// The driver that it belongs to.
    pub fn driver(self) -> Driver {
        self.driver
    }

    /// Its number in this process.
    pub fn ordinal(self) -> u32 {
        self.handle as u32
    }

    /// Asks what it is.
    pub fn properties(self) -> Result<Properties> {
        let api = self.driver.api;
        // SAFETY: `text` passes a buffer and its length.
        let name = text(|text, length| unsafe { api.cuDeviceGetName(text, length, self.handle) })?;
        // SAFETY: as above.
        let bus =
            text(|text, length| unsafe { api.cuDeviceGetPCIBusId(text, length, self.handle) });
        let major = self.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mapping =
            self.attribute(sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)?;
        let descriptors =
            self.attribute(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?;
        Ok(Properties {
            name,
            uuid: self.uuid()?,
            bus_id: bus?.to_ascii_lowercase(),
            capability: major * 10 + minor,
            multiprocessors: self.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            mappable_memory: mapping != 0 && descriptors != 0,
            multicast: self.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)? != 0,
        })
    }

    /// Whether the driver says that kernels here can reach `peer`'s memory.
    pub fn can_access(self, peer: Self) -> Result<bool> {
        if self.handle == peer.handle {
            return Ok(true);
        }
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.api.cuDeviceCanAccessPeer(&mut can, self.handle, peer.handle) }?;
        Ok(can != 0)
    }

    /// The context that CUDA's runtime uses on this device. Like the runtime, we never release it.
    pub fn primary_context(self) -> Result<Context> {
        let mut context = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.api.cuDevicePrimaryCtxRetain(&mut context, self.handle) }?;
        Ok(Context::new(self, context))
    }

    fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.api.cuDeviceGetUuid_v2(&mut uuid, self.handle) }.map(|()| uuid)
    }

    pub(crate) fn attribute(self, attribute: i32) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.api.cuDeviceGetAttribute(&mut value, attribute, self.handle) }?;
        Ok(value as u32)
    }
}

fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
}
