//! The stand-in NVML. Like the real one, it shows every GPU whatever `CUDA_VISIBLE_DEVICES` says.

use super::pointers::{In, Out};
use crate::error::Error;
use crate::machine::{BusId, Gpu, Machine};
use crate::settings::Settings;
use ferrule_topo::NvPeer;
use std::ffi::{c_char, c_ulong};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// `nvmlReturn_t`, other than success.
#[derive(Clone, Copy)]
enum Failure {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    Unknown = 999,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        error.within("NVML").print();
        Failure::InvalidArgument
    }
}

type Result<T = ()> = std::result::Result<T, Failure>;

const MOST_NVLINKS: u32 = 18;
static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();
static USERS: AtomicUsize = AtomicUsize::new(0);

fn machine() -> Result<&'static Machine> {
    let machine = MACHINE.get().and_then(|machine| machine.as_ref().ok());
    machine.filter(|_| USERS.load(Relaxed) > 0).ok_or(Failure::Uninitialized)
}

/// `nvmlDevice_t`: one more than the GPU's place in the machine.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Device(usize);

impl Device {
    fn index(self) -> Result<usize> {
        let count = machine()?.gpus.len();
        self.0.checked_sub(1).filter(|&index| index < count).ok_or(Failure::InvalidArgument)
    }

    fn gpu(self) -> Result<&'static Gpu> {
        Ok(&machine()?.gpus[self.index()?])
    }

    fn nvlink(self, link: u32) -> Result<NvPeer> {
        let absent =
            if link < MOST_NVLINKS { Failure::NotSupported } else { Failure::InvalidArgument };
        self.gpu()?.nvlinks().take(MOST_NVLINKS as usize).nth(link as usize).ok_or(absent)
    }
}

/// `nvmlPciInfo_t`
#[repr(C)]
struct PciInfo {
    legacy_text: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    ids: [u32; 2],
    text: [u8; 32],
}

impl PciInfo {
    fn new(id @ BusId { domain, bus, device }: BusId) -> PciInfo {
        fn padded<const N: usize>(text: &str) -> [u8; N] {
            std::array::from_fn(|i| text.bytes().take(N - 1).nth(i).unwrap_or(0))
        }
        let text = padded(&format!("{domain:08X}:{bus:02X}:{device:02X}.0"));
        PciInfo {
            legacy_text: padded(&id.to_string()),
            domain,
            bus,
            device,
            ids: [0x10de, 0],
            text,
        }
    }
}

/// `nvmlFieldValue_t`
#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    times: [i64; 2],
    value_type: u32,
    result: u32,
    value: [u32; 2],
}

/// `nvmlGpuFabricInfo_v2_t`
#[repr(C)]
struct Fabric {
    version: u32,
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
    health: u32,
}

fn field_value(gpu: &Gpu, id: u32, scope: u32) -> Result<u32> {
    match (id, gpu.links.c2c) {
        // NVLINK_LINK_COUNT; C2C_LINK_COUNT, C2C_LINK_GET_STATUS and C2C_LINK_GET_MAX_BW
        (91, _) => Ok(gpu.nvlinks().take(MOST_NVLINKS as usize).count() as u32),
        (170, Some(c2c)) => Ok(c2c.count),
        (171, Some(c2c)) if scope < c2c.count => Ok(1),
        (172, Some(c2c)) if scope < c2c.count => Ok(c2c.megabytes_per_second),
        _ => Err(Failure::NotSupported),
    }
}

fn set_text(out: &Out<u8>, capacity: u32, text: &str) -> Result {
    if text.len() >= capacity as usize {
        return Err(Failure::InsufficientSize);
    }
    Ok(out.set_all(text.bytes().chain([0]))?)
}

fn init() -> Result {
    let machine = MACHINE.get_or_init(|| {
        let machine = Settings::from_environment().and_then(|settings| Machine::new(&settings));
        machine.inspect_err(Error::print).or(Err(Failure::Unknown))
    });
    machine.as_ref().map(|_| _ = USERS.fetch_add(1, Relaxed)).map_err(|&failure| failure)
}

fn shut_down() -> Result {
    let left = USERS.fetch_update(Relaxed, Relaxed, |users| users.checked_sub(1));
    left.map(drop).or(Err(Failure::Uninitialized))
}

fn count(count: Out<u32>) -> Result {
    Ok(count.set(machine()?.gpus.len() as u32)?)
}

fn by_index(index: u32, device: Out<Device>) -> Result {
    Ok(device.set(Device(Device(index as usize + 1).index()? + 1))?)
}

fn by_bus_id(text: In<c_char>, device: Out<Device>) -> Result {
    let id = text.text()?.parse::<ferrule_topo::BusId>().or(Err(Failure::InvalidArgument))?;
    let index = machine()?.gpus.iter().position(|gpu| gpu.bus_id == id.into());
    Ok(device.set(Device(index.ok_or(Failure::NotFound)? + 1))?)
}

fn index(device: Device, index: Out<u32>) -> Result {
    Ok(index.set(device.index()? as u32)?)
}

fn name(device: Device, text: Out<u8>, capacity: u32) -> Result {
    set_text(&text, capacity, &device.gpu()?.name())
}

fn uuid(device: Device, text: Out<u8>, capacity: u32) -> Result {
    set_text(&text, capacity, &device.gpu()?.uuid_text())
}

fn pci_info(device: Device, info: Out<PciInfo>) -> Result {
    Ok(info.set(PciInfo::new(device.gpu()?.bus_id))?)
}

fn capability(device: Device, major: Out<u32>, minor: Out<u32>) -> Result {
    let sm = device.gpu()?.sm;
    Ok(major.set(sm / 10).and_then(|()| minor.set(sm % 10))?)
}

fn pcie_generation(device: Device, generation: Out<u32>) -> Result {
    let speed = device.gpu()?.pcie.speed.ok_or(Failure::NotSupported)?;
    Ok(generation.set((speed as u32).max(2).ilog2())?)
}

fn pcie_width(device: Device, lanes: Out<u32>) -> Result {
    Ok(lanes.set(device.gpu()?.pcie.width.ok_or(Failure::NotSupported)?)?)
}

fn memory_affinity(device: Device, words: u32, nodes: Out<c_ulong>, _scope: u32) -> Result {
    let node = u32::try_from(device.gpu()?.numa_id).or(Err(Failure::NotSupported))?;
    let word = |word| c_ulong::from(word == node / c_ulong::BITS) << (node % c_ulong::BITS);
    Ok(nodes.set_all((0..words).map(word))?)
}

fn nvlink_state(device: Device, link: u32, is_up: Out<u32>) -> Result {
    Ok(is_up.set(device.nvlink(link).map(|_| 1)?)?)
}

fn nvlink_remote_type(device: Device, link: u32, kind: Out<u32>) -> Result {
    Ok(kind.set(match device.nvlink(link)? {
        NvPeer::Gpu(_) => 0,
        NvPeer::Cpu => 1,
        NvPeer::Switch => 2,
        _ => 0xff,
    })?)
}

fn nvlink_remote(device: Device, link: u32, info: Out<PciInfo>) -> Result {
    Ok(info.set(PciInfo::new(match device.nvlink(link)? {
        NvPeer::Gpu(id) => id.into(),
        // As a virtual machine shows them.
        _ => BusId { domain: u32::MAX, bus: 0xff, device: 0xff },
    }))?)
}

fn fields(device: Device, count: u32, fields: Out<Field>) -> Result {
    const UNSIGNED_INT: u32 = 1;
    let gpu = device.gpu()?;
    let answer = |Field { id, scope, .. }| {
        let value = field_value(gpu, id, scope);
        let (result, value) = (code(value.map(drop)), [value.unwrap_or(0), 0]);
        Field { id, scope, times: [0; 2], value_type: UNSIGNED_INT, result, value }
    };
    Ok(fields.set_all(fields.given().all(count as usize)?.into_iter().map(answer))?)
}

fn p2p_status(from: Device, to: Device, capability: u32, status: Out<u32>) -> Result {
    const NVLINK: u32 = 2;
    const NOT_SUPPORTED: u32 = 5;
    let (machine, from, to) = (machine()?, from.index()?, to.index()?);
    let works =
        machine.can_access_peer(from, to) && (capability != NVLINK || machine.has_nvlink(from, to));
    Ok(status.set(if works || from == to { 0 } else { NOT_SUPPORTED })?)
}

fn fabric(device: Device, info: Out<Fabric>) -> Result {
    const COMPLETED: u8 = 3;
    let version = info.cast::<u32>().given().get()?;
    if version != size_of::<Fabric>() as u32 | 2 << 24 {
        return Err(Failure::NotSupported);
    }
    let clique = device.gpu()?.links.clique.ok_or(Failure::NotSupported)?;
    let (cluster, clique) = (clique.cluster.to_be_bytes(), clique.id);
    Ok(info.set(Fabric { version, cluster, status: 0, clique, state: COMPLETED, health: 0 })?)
}

fn code(result: Result) -> u32 {
    result.map_or_else(|failure| failure as u32, |()| 0)
}

macro_rules! exports {
    ($($symbol:ident => $body:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> u32 {
            code($body($($argument),*))
        }
    )*};
}

exports! {
    nvmlInit_v2 => init();
    nvmlShutdown => shut_down();
    nvmlDeviceGetCount_v2 => count(out: Out<u32>);
    nvmlDeviceGetHandleByIndex_v2 => by_index(index: u32, out: Out<Device>);
    nvmlDeviceGetHandleByPciBusId_v2 => by_bus_id(text: In<c_char>, out: Out<Device>);
    nvmlDeviceGetIndex => index(device: Device, out: Out<u32>);
    nvmlDeviceGetName => name(device: Device, out: Out<u8>, capacity: u32);
    nvmlDeviceGetUUID => uuid(device: Device, out: Out<u8>, capacity: u32);
    nvmlDeviceGetPciInfo_v3 => pci_info(device: Device, out: Out<PciInfo>);
    nvmlDeviceGetCudaComputeCapability =>
        capability(device: Device, major: Out<u32>, minor: Out<u32>);
    nvmlDeviceGetMaxPcieLinkGeneration => pcie_generation(device: Device, out: Out<u32>);
    nvmlDeviceGetCurrPcieLinkWidth => pcie_width(device: Device, out: Out<u32>);
    nvmlDeviceGetMemoryAffinity =>
        memory_affinity(device: Device, words: u32, out: Out<c_ulong>, scope: u32);
    nvmlDeviceGetNvLinkState => nvlink_state(device: Device, link: u32, out: Out<u32>);
    nvmlDeviceGetNvLinkRemoteDeviceType =>
        nvlink_remote_type(device: Device, link: u32, out: Out<u32>);
    nvmlDeviceGetNvLinkRemotePciInfo_v2 =>
        nvlink_remote(device: Device, link: u32, out: Out<PciInfo>);
    nvmlDeviceGetFieldValues => fields(device: Device, count: u32, out: Out<Field>);
    nvmlDeviceGetP2PStatus => p2p_status(from: Device, to: Device, capability: u32, out: Out<u32>);
    nvmlDeviceGetGpuFabricInfoV => fabric(device: Device, out: Out<Fabric>);
}
