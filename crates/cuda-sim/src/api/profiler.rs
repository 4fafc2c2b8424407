//! A stand-in profiler for `NVTX_INJECTION64_PATH`, which prints each range as it ends.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};

/// `NvtxExportTableCallbacks`
#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(u32, *mut *const *mut *const (), *mut u32) -> i32,
}

/// `nvtxEventAttributes_t`
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category: u32,
    color: [u32; 2],
    payload_type: [u32; 2],
    payload: u64,
    message_type: i32,
    message: *const c_char,
}

thread_local!(static OPEN: RefCell<Vec<String>> = RefCell::default());

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const c_void,
) -> i32 {
    const CALLBACKS: u32 = 1;
    const CORE2: u32 = 5;
    let functions = [(4, push as *const ()), (5, pop as _), (12, create_domain as _)];
    let (mut table, mut size) = (std::ptr::null(), 0);
    // SAFETY: the caller's tables are NVTX's.
    unsafe {
        let Some(callbacks) = export_table(CALLBACKS).cast::<Callbacks>().as_ref() else {
            return 0;
        };
        if (callbacks.module_table)(CORE2, &mut table, &mut size) == 0 || size <= 12 {
            return 0;
        }
        functions.into_iter().for_each(|(number, function)| **table.add(number) = function);
    }
    1
}

unsafe extern "C" fn create_domain(name: *const c_char) -> *const c_char {
    // SAFETY: the name is a C string.
    CString::from(unsafe { CStr::from_ptr(name) }).into_raw()
}

unsafe extern "C" fn push(domain: *const c_char, attributes: &Attributes) -> i32 {
    const ASCII: i32 = 1;
    assert!(
        usize::from(attributes.size) == size_of::<Attributes>() && attributes.message_type == ASCII
    );
    // SAFETY: both are C strings.
    let [domain, name] = [domain, attributes.message].map(|text| unsafe { CStr::from_ptr(text) });
    let range = format!("{}: {}", domain.to_string_lossy(), name.to_string_lossy());
    OPEN.with_borrow_mut(|open| {
        open.push(range);
        open.len() as i32 - 1
    })
}

extern "C" fn pop(_domain: *const c_char) -> i32 {
    OPEN.with_borrow_mut(|open| {
        let Some(range) = open.pop() else { return -1 };
        eprintln!("range {range}");
        open.len() as i32
    })
}
