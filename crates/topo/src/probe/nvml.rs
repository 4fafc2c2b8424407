//! Asking the NVIDIA driver, through NVML loaded at run time.
//!
//! This uses the raw bindings: the safe wrapper has no fabric information, and reports the far end
//! of every NVLink as unknown.

use std::{
    ffi::{c_char, c_ulong},
    path::Path,
};

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, field_id, nvmlDevice_t};

use super::FoundGpu;
use crate::{BusId, C2c, Clique, Gpu, NvPeer, PcieLink};

/// Calls an NVML function, giving its result code as an error unless it is 0.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match &$library.$function {
            // SAFETY: the signature is the header's. Every caller passes a handle that this
            // library gave out, and pointers to live values of the size that it states.
            Ok(function) => match unsafe { function($($argument),*) } {
                0 => Ok(()),
                code => Err(format!("{} failed with NVML error {code}", stringify!($function))),
            },
            Err(_) => Err(format!("NVML has no {}", stringify!($function))),
        }
    };
}

/// Calls a function that ends with a pointer to its one result.
macro_rules! get {
    ($library:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = Plain::zero();
        call!($library, $function($($argument,)* &raw mut result)).map(|()| result)
    }};
}

/// C data for which all zeros is a value.
trait Plain: Copy {
    fn zero() -> Self {
        // SAFETY: the types below hold only integers, raw pointers and unions of numbers.
        unsafe { std::mem::zeroed() }
    }
}
impl Plain for u32 {}
impl Plain for nvmlDevice_t {}
impl Plain for sys::nvmlPciInfo_t {}
impl Plain for sys::nvmlFieldValue_t {}
impl Plain for sys::nvmlGpuFabricInfo_t {}
impl Plain for sys::nvmlGpuFabricInfo_v2_t {}

pub(super) fn gpus(library: &Path) -> Result<Vec<FoundGpu>, String> {
    // SAFETY: loading runs the library's initialisers, and it is the caller's word that it is NVML.
    let nvml = unsafe { NvmlLib::new(library) };
    let nvml = nvml.map_err(|_| format!("NVML ({}) could not be loaded", library.display()))?;
    call!(nvml, nvmlInit_v2())?;
    let gpus = Driver(&nvml).gpus();
    _ = call!(nvml, nvmlShutdown());
    // Some drivers leave threads and exit handlers behind, so the library stays loaded.
    std::mem::forget(nvml);
    gpus
}

struct Driver<'a>(&'a NvmlLib);

impl Driver<'_> {
    fn gpus(&self) -> Result<Vec<FoundGpu>, String> {
        // A GPU that is lost, or denied to this container, is left out.
        let open = |dev| {
            let handle = get!(self.0, nvmlDeviceGetHandleByIndex_v2(dev)).ok()?;
            let bus_id = address(&get!(self.0, nvmlDeviceGetPciInfo_v3(handle)).ok()?)?;
            Some((dev, handle, bus_id))
        };
        let devices: Vec<_> =
            (0..get!(self.0, nvmlDeviceGetCount_v2())?).filter_map(open).collect();
        let describe = |&(dev, handle, bus_id): &(u32, nvmlDevice_t, BusId)| {
            let mut gpu = Gpu::new(dev, self.sm(handle));
            gpu.gdr = !self.name(handle).contains("GeForce");
            gpu.c2c = self.c2c(handle);
            gpu.clique = self.clique(handle);
            for link in 0..sys::NVML_NVLINK_MAX_LINKS {
                self.nvlink(handle, link).into_iter().for_each(|peer| gpu.add_nvlinks(peer, 1));
            }
            let others = devices.iter().filter(|other| other.0 != dev);
            let refused = others.filter(|other| self.refuses(handle, other.1));
            gpu.p2p_refused = refused.map(|other| other.2).collect();
            FoundGpu { bus_id, gpu, link: self.link(handle), numa_id: self.numa_id(handle) }
        };
        Ok(devices.iter().map(describe).collect())
    }

    fn sm(&self, gpu: nvmlDevice_t) -> u32 {
        let (mut major, mut minor) = (0, 0);
        _ = call!(self.0, nvmlDeviceGetCudaComputeCapability(gpu, &raw mut major, &raw mut minor));
        (major * 10 + minor).unsigned_abs()
    }

    fn name(&self, gpu: nvmlDevice_t) -> String {
        let mut name = [0; 96];
        _ = call!(self.0, nvmlDeviceGetName(gpu, name.as_mut_ptr(), name.len() as u32));
        text(&name)
    }

    /// An idle GPU drops to generation 1, so the best generation counts; lanes that are lost stay so.
    fn link(&self, gpu: nvmlDevice_t) -> PcieLink {
        let generation = get!(self.0, nvmlDeviceGetMaxPcieLinkGeneration(gpu));
        let lanes = get!(self.0, nvmlDeviceGetCurrPcieLinkWidth(gpu));
        PcieLink::new(generation.unwrap_or(0), lanes.unwrap_or(0))
    }

    fn numa_id(&self, gpu: nvmlDevice_t) -> Option<i32> {
        let mut nodes: c_ulong = 0;
        call!(self.0, nvmlDeviceGetMemoryAffinity(gpu, 1, &raw mut nodes, 0)).ok()?;
        (nodes != 0).then_some(nodes.trailing_zeros() as i32)
    }

    /// The far end of a link that is up.
    fn nvlink(&self, gpu: nvmlDevice_t, link: u32) -> Option<NvPeer> {
        get!(self.0, nvmlDeviceGetNvLinkState(gpu, link)).ok().filter(|&up| up == 1)?;
        let remote = get!(self.0, nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu, link)).ok();
        Some(match get!(self.0, nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link)) {
            Ok(sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH) => NvPeer::Switch,
            Ok(sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_IBMNPU) => NvPeer::Cpu,
            // A virtual machine hides its NVSwitches behind an address of all ones.
            _ => match remote
                .filter(|remote| !text(&remote.busId).to_lowercase().starts_with("fffffff"))
            {
                Some(remote) => NvPeer::Gpu(address(&remote)?),
                None => NvPeer::Switch,
            },
        })
    }

    fn field(&self, gpu: nvmlDevice_t, id: u32, scope: u32) -> Option<u32> {
        let mut field = sys::nvmlFieldValue_t { fieldId: id, scopeId: scope, ..Plain::zero() };
        call!(self.0, nvmlDeviceGetFieldValues(gpu, 1, &raw mut field)).ok()?;
        // SAFETY: the union was zeroed, and all its members are numbers.
        (field.nvmlReturn == 0).then_some(unsafe { field.value.uiVal })
    }

    fn c2c(&self, gpu: nvmlDevice_t) -> Option<C2c> {
        let links = 0..self.field(gpu, field_id::NVML_FI_DEV_C2C_LINK_COUNT, 0)?.min(64);
        let up = |&link: &u32| {
            self.field(gpu, field_id::NVML_FI_DEV_C2C_LINK_GET_STATUS, link) == Some(1)
        };
        let up: Vec<u32> = links.filter(up).collect();
        let rate = self.field(gpu, field_id::NVML_FI_DEV_C2C_LINK_GET_MAX_BW, *up.first()?)?;
        Some(C2c { megabytes_per_second: rate, count: up.len() as u32 })
    }

    fn refuses(&self, gpu: nvmlDevice_t, peer: nvmlDevice_t) -> bool {
        let read = sys::nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_READ;
        let write = sys::nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_WRITE;
        [read, write].into_iter().any(|access| {
            get!(self.0, nvmlDeviceGetP2PStatus(gpu, peer, access))
                .is_ok_and(|status| status != sys::nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK)
        })
    }

    fn clique(&self, gpu: nvmlDevice_t) -> Option<Clique> {
        // The version, which holds the size, tells the library which layout it was given.
        let version = size_of::<sys::nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
        let mut new = sys::nvmlGpuFabricInfo_v2_t { version, ..Plain::zero() };
        let (uuid, status, id, state) =
            match call!(self.0, nvmlDeviceGetGpuFabricInfoV(gpu, (&raw mut new).cast())) {
                Ok(()) => (new.clusterUuid, new.status, new.cliqueId, new.state),
                Err(_) => {
                    let old = get!(self.0, nvmlDeviceGetGpuFabricInfo(gpu)).ok()?;
                    (old.clusterUuid, old.status, old.cliqueId, old.state)
                }
            };
        let ready = u32::from(state) == sys::NVML_GPU_FABRIC_STATE_COMPLETED && status == 0;
        let cluster = u128::from_be_bytes(uuid);
        (ready && cluster != 0).then_some(Clique { cluster, id })
    }
}

fn text(characters: &[c_char]) -> String {
    let bytes = characters.iter().map(|c| c.to_ne_bytes()[0]);
    bytes.take_while(|&byte| byte != 0).map(char::from).collect()
}

fn address(info: &sys::nvmlPciInfo_t) -> Option<BusId> {
    text(&info.busId).parse().ok()
}
