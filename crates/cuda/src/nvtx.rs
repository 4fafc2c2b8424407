//! Named ranges on a profiler's timeline.
//!
//! NVTX 3 has no library. A profiler names its own in `NVTX_INJECTION64_PATH`, and each program or
//! library that has ranges loads that and hands it a table to fill with functions.

use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Display;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

const VERSION: u16 = 3;
/// `NvtxExportTableID`
const CALLBACKS: u32 = 1;
const VERSION_INFO: u32 = 3;
/// `NvtxCallbackModule`: how many there are, and that of the functions which take a domain.
const MODULES: usize = 7;
const CORE2: usize = 5;
/// `NvtxCallbackIdCore2`
const RANGE_PUSH: usize = 4;
const RANGE_POP: usize = 5;
const DOMAIN_CREATE: usize = 12;
/// More than any module has functions.
const SLOTS: usize = 16;
const MESSAGE_TYPE_ASCII: i32 = 1;
/// The name that profilers' filters and reports look for.
const DOMAIN: &CStr = c"NCCL";

type Slot = AtomicPtr<c_void>;

/// Where the profiler puts its functions. It gets all the modules that it may insist on.
static FUNCTIONS: [[Slot; SLOTS]; MODULES] =
    [const { [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS] }; MODULES];

/// `NvtxExportTableCallbacks`
#[repr(C)]
struct Callbacks(usize, unsafe extern "C" fn(u32, *mut *const &'static Slot, *mut u32) -> i32);

/// `NvtxExportTableVersionInfo`
#[repr(C)]
struct VersionInfo(usize, u32, u32, extern "C" fn(u32));

/// `nvtxEventAttributes_t`
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    /// The category, the colour and the payload.
    unused: [u32; 7],
    message_type: i32,
    message: *const c_char,
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn note_version(_: u32) {}
    static TABLE: Callbacks = Callbacks(size_of::<Callbacks>(), module_table);
    static INFO: VersionInfo =
        VersionInfo(size_of::<VersionInfo>(), VERSION as u32, 0, note_version);
    match id {
        CALLBACKS => (&raw const TABLE).cast(),
        VERSION_INFO => (&raw const INFO).cast(),
        _ => ptr::null(),
    }
}

unsafe extern "C" fn module_table(
    module: u32,
    table: *mut *const &'static Slot,
    size: *mut u32,
) -> i32 {
    static PLACES: OnceLock<[[&Slot; SLOTS]; MODULES]> = OnceLock::new();
    let places = PLACES.get_or_init(|| FUNCTIONS.each_ref().map(<[Slot; SLOTS]>::each_ref));
    let Some(places) = places.get(module as usize).filter(|_| module > 0) else { return 0 };
    // SAFETY: the profiler passes null, or places for the answers.
    unsafe {
        table.as_mut().into_iter().for_each(|table| *table = places.as_ptr());
        size.as_mut().into_iter().for_each(|size| *size = SLOTS as u32);
    }
    1
}

/// The profiler that this process runs under.
pub struct Profiler {
    domain: usize,
    push: unsafe extern "C" fn(usize, *const Attributes) -> i32,
    pop: unsafe extern "C" fn(usize) -> i32,
}

/// An open range, which ends when this is dropped, on the thread that opened it.
pub struct Range(&'static Profiler, std::marker::PhantomData<*const ()>);

impl Profiler {
    /// The profiler, if one is attached.
    #[inline]
    pub fn attached() -> Option<&'static Self> {
        static PROFILER: OnceLock<Option<Profiler>> = OnceLock::new();
        PROFILER.get_or_init(Self::attach).as_ref()
    }

    fn attach() -> Option<Self> {
        type Initialise = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> i32;
        type Create = unsafe extern "C" fn(*const c_char) -> usize;
        let path = std::env::var_os("NVTX_INJECTION64_PATH").filter(|path| !path.is_empty())?;
        // SAFETY: the library is a profiler's, is never unloaded, and has NVTX's signatures.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path).ok()?));
            if library.get::<Initialise>(b"InitializeInjectionNvtx2").ok()?(export_table) == 0 {
                return None;
            }
            let domain = function::<Create>(DOMAIN_CREATE)?(DOMAIN.as_ptr());
            Some(Self { domain, push: function(RANGE_PUSH)?, pop: function(RANGE_POP)? })
        }
    }

    /// Opens a range on the calling thread.
    pub fn range(&'static self, name: impl Display) -> Range {
        let name = CString::new(name.to_string()).unwrap_or_default();
        let attributes = Attributes {
            version: VERSION,
            size: size_of::<Attributes>() as u16,
            unused: [0; 7],
            message_type: MESSAGE_TYPE_ASCII,
            message: name.as_ptr(),
        };
        // SAFETY: the profiler copies what it keeps.
        unsafe { (self.push)(self.domain, &attributes) };
        Range(self, std::marker::PhantomData)
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: it pairs with the push, on the same thread.
        unsafe { (self.0.pop)(self.0.domain) };
    }
}

/// # Safety
/// `F` is the type of the function that has this number.
unsafe fn function<F>(number: usize) -> Option<F> {
    let address = FUNCTIONS[CORE2][number].load(Ordering::Relaxed);
    // SAFETY: our caller vouches for the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}
