//! The driver's ABI as `cuda.h` declares it. Functions are bound by their versioned symbol names,
//! whose signatures never change, so a newer driver cannot hand us another shape.

use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_void};

/// Any of the driver's opaque pointers, as a number so that it can cross threads.
pub(crate) type Handle = usize;

pub(crate) const CUDA_ERROR_STUB_LIBRARY: i32 = 34;
pub(crate) const CUDA_ERROR_NO_DEVICE: i32 = 100;
pub(crate) const CUDA_ERROR_NOT_READY: i32 = 600;
pub(crate) const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: i32 = 704;

pub(crate) const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: i32 = 16;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: i32 = 75;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: i32 = 76;
pub(crate) const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: i32 = 102;
pub(crate) const CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: i32 = 103;
pub(crate) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: i32 = 110;
pub(crate) const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: i32 = 124;
pub(crate) const CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: i32 = 132;

pub(crate) const CU_POINTER_ATTRIBUTE_BUFFER_ID: i32 = 7;
pub(crate) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: i32 = 9;
pub(crate) const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: i32 = 10;

pub(crate) const CU_EVENT_DISABLE_TIMING: u32 = 2;
pub(crate) const CU_EVENT_RECORD_EXTERNAL: u32 = 1;
pub(crate) const CU_EVENT_WAIT_EXTERNAL: u32 = 1;
pub(crate) const CU_GRAPH_USER_OBJECT_MOVE: u32 = 1;
pub(crate) const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: i32 = 3;
pub(crate) const CU_MEM_ALLOC_GRANULARITY_MINIMUM: i32 = 0;
pub(crate) const CU_MEM_ALLOCATION_TYPE_PINNED: i32 = 1;
pub(crate) const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: i32 = 1;
pub(crate) const CU_MEM_LOCATION_TYPE_DEVICE: i32 = 1;
pub(crate) const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: i32 = 1;
pub(crate) const CU_MEMHOSTALLOC_PORTABLE: u32 = 1;
pub(crate) const CU_MEMHOSTALLOC_DEVICEMAP: u32 = 2;
pub(crate) const CU_MEMHOSTREGISTER_PORTABLE: u32 = 1;
pub(crate) const CU_MEMHOSTREGISTER_DEVICEMAP: u32 = 2;
pub(crate) const CU_STREAM_CAPTURE_MODE_GLOBAL: i32 = 0;
pub(crate) const CU_STREAM_CAPTURE_MODE_RELAXED: i32 = 2;
pub(crate) const CU_STREAM_SET_CAPTURE_DEPENDENCIES: u32 = 1;
pub(crate) const CU_STREAM_CAPTURE_STATUS_NONE: i32 = 0;
pub(crate) const CU_STREAM_NON_BLOCKING: u32 = 1;
pub(crate) const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;

/// `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IpcHandle(pub(crate) [u8; 64]);

/// `CUmemLocation`.
#[repr(C)]
pub(crate) struct Location {
    pub(crate) kind: i32,
    pub(crate) id: i32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct AllocationProperties {
    pub(crate) kind: i32,
    pub(crate) handle_types: i32,
    pub(crate) location: Location,
    pub(crate) win32: usize,
    pub(crate) compression: u8,
    pub(crate) gpu_direct_rdma: u8,
    pub(crate) reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    pub(crate) location: Location,
    pub(crate) flags: i32,
}

/// Declares [`Api`], with one method for each function, returning a [`Result`] that names it.
macro_rules! api {
    ($(fn $name:ident($($argument:ident: $Type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            cuGetErrorName: Option<unsafe extern "C" fn(i32, *mut *const c_char) -> i32>,
            $($name: Option<unsafe extern "C" fn($($Type),*) -> i32>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            /// # Safety
            /// `library` must be a CUDA driver.
            pub(crate) unsafe fn bind(library: &'static Library) -> Self {
                // SAFETY: each symbol has the signature declared here, and stays loaded.
                unsafe {
                    Self {
                        cuGetErrorName: library.get(b"cuGetErrorName").ok().map(|found| *found),
                        $($name: library.get(stringify!($name).as_bytes()).ok().map(|f| *f),)*
                    }
                }
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($argument: $Type),*) -> Result<()> {
                    let function = self.$name.ok_or(Error::Missing(stringify!($name)))?;
                    // SAFETY: our caller keeps the function's own rules.
                    match unsafe { function($($argument),*) } {
                        0 => Ok(()),
                        code => Err(self.error(stringify!($name), code)),
                    }
                }
            )*
        }
    };
}

api! {
    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: *mut i32);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGet(device: *mut i32, ordinal: i32);
    fn cuDeviceGetName(name: *mut c_char, length: i32, device: i32);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    fn cuDeviceGetPCIBusId(id: *mut c_char, length: i32, device: i32);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32);
    fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);

    fn cuCtxGetCurrent(context: *mut Handle);
    fn cuCtxSetCurrent(context: Handle);
    fn cuCtxGetDevice(device: *mut i32);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32);

    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuModuleUnload(module: Handle);
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared: u32, stream: Handle, parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: u32);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: u32);
    fn cuMemHostUnregister(pointer: *mut c_void);
    fn cuMemHostGetDevicePointer_v2(address: *mut u64, pointer: *mut c_void, flags: u32);
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: Handle);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle);
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: u32);
    fn cuIpcCloseMemHandle(address: u64);

    fn cuMemGetAllocationGranularity(
        bytes: *mut usize, properties: *const AllocationProperties, option: i32
    );
    fn cuMemCreate(
        memory: *mut u64, bytes: usize, properties: *const AllocationProperties, flags: u64
    );
    fn cuMemRelease(memory: u64);
    fn cuMemAddressReserve(address: *mut u64, bytes: usize, alignment: usize, at: u64, flags: u64);
    fn cuMemAddressFree(address: u64, bytes: usize);
    fn cuMemMap(address: u64, bytes: usize, offset: usize, memory: u64, flags: u64);
    fn cuMemUnmap(address: u64, bytes: usize);
    fn cuMemSetAccess(address: u64, bytes: usize, access: *const Access, count: usize);
    fn cuMemExportToShareableHandle(handle: *mut c_void, memory: u64, kind: i32, flags: u64);
    fn cuMemImportFromShareableHandle(memory: *mut u64, handle: *mut c_void, kind: i32);
    fn cuMemRetainAllocationHandle(memory: *mut u64, address: u64);
    fn cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut usize, address: u64);
    fn cuMemGetHandleForAddressRange(
        handle: *mut i32, address: u64, bytes: usize, kind: i32, flags: u64
    );
    fn cuPointerGetAttribute(value: *mut u64, attribute: i32, address: u64);

    fn cuStreamCreate(stream: *mut Handle, flags: u32);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamQuery(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    fn cuEventCreate(event: *mut Handle, flags: u32);
    fn cuEventDestroy_v2(event: Handle);
    fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32);
    fn cuEventQuery(event: Handle);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32);
    fn cuStreamUpdateCaptureDependencies(stream: Handle, nodes: *const Handle, count: usize, flags: u32);
    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: *mut i32, id: *mut u64, graph: *mut Handle,
        dependencies: *mut *const Handle, count: *mut usize
    );
    fn cuStreamBeginCapture_v2(stream: Handle, mode: i32);
    fn cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    fn cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    fn cuGraphLaunch(executable: Handle, stream: Handle);
    fn cuGraphExecDestroy(executable: Handle);
    fn cuGraphDestroy(graph: Handle);
    fn cuUserObjectCreate(
        object: *mut Handle, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
        references: u32, flags: u32
    );
    fn cuGraphRetainUserObject(graph: Handle, object: Handle, references: u32, flags: u32);
}

impl Api {
    #[cold]
    fn error(&self, call: &'static str, code: i32) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let name = unsafe {
            match self.cuGetErrorName {
                Some(name_of) if name_of(code, &mut text) == 0 && !text.is_null() => {
                    CStr::from_ptr(text).to_string_lossy().into_owned()
                }
                _ => "an unknown error".into(),
            }
        };
        Error::Call { call: call.trim_end_matches("_v2"), code, name }
    }
}
