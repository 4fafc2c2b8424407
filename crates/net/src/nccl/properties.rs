//! `ncclNetProperties_vN_t`. Versions insert fields in the middle, so rather than a struct for each
//! there is one walk over the fields, which both reads and writes.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use super::table::{MAX_GROUP, MAX_MESSAGE, MAX_REQUESTS, PTR_CUDA, PTR_DMABUF, PTR_HOST, Ptr};
use crate::Properties;

/// The fields of every version. Those that a version lacks stay zero.
#[derive(Clone, Copy, Default)]
pub(super) struct RawProperties {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    reg_is_global: c_int,
    force_flush: c_int,
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    /// 0 unless the plugin needs code of its own on the GPU.
    pub(super) net_device_type: c_int,
    net_device_version: c_int,
    member_count: c_int,
    members: [c_int; 8],
    max_p2p_bytes: usize,
    max_coll_bytes: usize,
    max_multi_request_size: c_int,
    rail_and_plane: [i16; 2],
}

/// Steps through a C struct as a C compiler lays it out.
struct Cursor {
    at: *mut u8,
    writes: bool,
}

impl Cursor {
    fn field<T: Copy>(&mut self, value: &mut T) {
        let place = self.at.map_addr(|at| at.next_multiple_of(align_of::<T>())).cast::<T>();
        // SAFETY: `read` and `write` were promised a struct with the fields that `walk` visits.
        unsafe { if self.writes { place.write(*value) } else { *value = place.read() } }
        self.at = place.wrapping_add(1).cast();
    }
}

impl RawProperties {
    fn walk(&mut self, version: u32, mut cursor: Cursor) {
        cursor.field(&mut self.name);
        cursor.field(&mut self.pci_path);
        cursor.field(&mut self.guid);
        cursor.field(&mut self.ptr_support);
        if version >= 8 {
            cursor.field(&mut self.reg_is_global);
        }
        if version >= 9 {
            cursor.field(&mut self.force_flush);
        }
        cursor.field(&mut self.speed);
        cursor.field(&mut self.port);
        cursor.field(&mut self.latency);
        cursor.field(&mut self.max_comms);
        cursor.field(&mut self.max_recvs);
        if version >= 7 {
            cursor.field(&mut self.net_device_type);
            cursor.field(&mut self.net_device_version);
        }
        if version >= 9 {
            cursor.field(&mut self.member_count);
            let room = if version >= 12 { 8 } else { 4 };
            self.members[..room].iter_mut().for_each(|member| cursor.field(member));
            cursor.field(&mut self.max_p2p_bytes);
            cursor.field(&mut self.max_coll_bytes);
        }
        if version >= 11 {
            cursor.field(&mut self.max_multi_request_size);
        }
        if version >= 12 {
            cursor.field(&mut self.rail_and_plane);
        }
    }

    /// # Safety
    /// `from` points to the properties of that version.
    pub(super) unsafe fn read(from: Ptr, version: u32) -> Self {
        let mut raw = Self::default();
        raw.walk(version, Cursor { at: from.cast(), writes: false });
        raw
    }

    /// # Safety
    /// `to` has room for the properties of that version.
    pub(super) unsafe fn write(mut self, to: Ptr, version: u32) {
        self.walk(version, Cursor { at: to.cast(), writes: true });
    }

    /// Describes device number `index`. The result points into the two strings.
    pub(super) fn new(index: c_int, device: &Properties, name: &CStr, path: Option<&CStr>) -> Self {
        let int = |value: usize| value.try_into().unwrap_or(c_int::MAX);
        let max_message = device.max_message.min(MAX_MESSAGE);
        Self {
            name: name.as_ptr(),
            pci_path: path.map_or(std::ptr::null(), CStr::as_ptr),
            guid: device.guid,
            ptr_support: PTR_HOST
                | if device.gpu_memory { PTR_CUDA } else { 0 }
                | if device.dmabuf { PTR_DMABUF } else { 0 },
            reg_is_global: device.registration_is_global.into(),
            force_flush: device.force_flush.into(),
            speed: int(device.speed_mbps as usize),
            port: int(device.port as usize),
            latency: device.latency_us,
            max_comms: int(device.max_connections),
            max_recvs: int(device.max_group.min(MAX_GROUP)),
            net_device_type: 0,
            net_device_version: 0,
            member_count: 1,
            members: [index, 0, 0, 0, 0, 0, 0, 0],
            max_p2p_bytes: max_message,
            max_coll_bytes: max_message,
            max_multi_request_size: 1,
            rail_and_plane: [-1; 2],
        }
    }

    /// The same, with the largest collective as the largest message.
    pub(super) fn for_collectives(self) -> Self {
        Self { max_p2p_bytes: self.max_coll_bytes, ..self }
    }

    /// What the plugin left out, or set to nonsense, gets the default.
    ///
    /// # Safety
    /// The name and the path are null or C strings.
    pub(super) unsafe fn interpret(&self, index: c_int, version: u32) -> Properties {
        // SAFETY: the caller's promise.
        let (name, path) = unsafe { (text(self.name), text(self.pci_path)) };
        let positive = |value: c_int| usize::try_from(value).ok().filter(|&value| value > 0);
        let name = name.map_or(format!("device {index}"), |name| name.to_string_lossy().into());
        let default = Properties::new(name);
        Properties {
            pci_path: path.map(|path| OsStr::from_bytes(path.to_bytes()).into()),
            guid: self.guid,
            port: self.port.max(0) as u32,
            speed_mbps: positive(self.speed).map_or(default.speed_mbps, |speed| speed as u32),
            latency_us: self.latency.max(0.0),
            gpu_memory: self.ptr_support & PTR_CUDA != 0,
            dmabuf: self.ptr_support & PTR_DMABUF != 0,
            // The C ABI has no way to say otherwise.
            registration_pins: true,
            registration_is_global: self.reg_is_global != 0,
            force_flush: self.force_flush != 0,
            max_requests: if version == 6 { 8 } else { MAX_REQUESTS },
            max_group: positive(self.max_recvs).unwrap_or(1).min(MAX_GROUP),
            max_message: match self.max_p2p_bytes {
                0 => MAX_MESSAGE,
                limit => limit.min(MAX_MESSAGE),
            },
            max_connections: positive(self.max_comms).unwrap_or(default.max_connections),
            ..default
        }
    }
}

/// A string that is neither null nor empty.
///
/// # Safety
/// `string` is null or a C string that lives for `'a`.
pub(super) unsafe fn text<'a>(string: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }).filter(|text| !text.is_empty())
}
