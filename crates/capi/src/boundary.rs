//! The one way in and out: no panic crosses it, and every error is printed and kept.

use ferrule::raw::Status;
use ferrule::{Error, ErrorKind, Result};
use ferrule_transport::process::{PerProcess, lock};
use ferrule_transport::thread_state;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

/// `ncclResult_t`.
pub(crate) type Code = c_int;
pub(crate) const SUCCESS: Code = 0;
pub(crate) const IN_PROGRESS: Code = 7;

/// For threads that have had no error of their own, such as a watchdog.
static LAST_IN_PROCESS: PerProcess<Mutex<Option<Error>>> = PerProcess::new();

thread_state!(fn with_last_in_thread: Option<Error>);

/// Defines functions that return a result code, each with its `pnccl` twin. A body gives a
/// `Result` of `()` or [`Status`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $Type:ty),* $(,)?) $body:block)*) => {$(
        $crate::boundary::twins! {
            fn $name($($argument: $Type),*) -> $crate::boundary::Code {
                $crate::boundary::guard(move || $body)
            }
        }
    )*};
}

/// Exports a function under its name and with a `p` before it. Aliases would not be exported.
macro_rules! twins {
    ($(fn $name:ident($($argument:ident: $Type:ty),* $(,)?) -> $Return:ty $body:block)*) => {$(
        const _: () = {
            // Each export calls this and not the other, which a profiler may have replaced.
            #[inline(always)]
            unsafe fn body($($argument: $Type),*) -> $Return $body

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $Type),*) -> $Return {
                // SAFETY: the caller keeps the header's promises.
                unsafe { body($($argument),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin($($argument: $Type),*) -> $Return {
                // SAFETY: as above.
                unsafe { body($($argument),*) }
            }
        };
    )*};
}
pub(crate) use {exports, twins};

/// What a call that goes well can come to.
pub(crate) trait Outcome {
    fn code(self) -> Code;
}

impl Outcome for () {
    fn code(self) -> Code {
        SUCCESS
    }
}

impl Outcome for Status {
    #[inline]
    fn code(self) -> Code {
        if self == Status::InProgress { IN_PROGRESS } else { SUCCESS }
    }
}

/// Runs a call's body and gives its result code.
#[inline(always)]
pub(crate) fn guard<T: Outcome>(body: impl FnOnce() -> Result<T>) -> Code {
    catch_unwind(AssertUnwindSafe(|| body().map_or_else(report, Outcome::code)))
        .unwrap_or_else(|panic| report(Error::from_panic(&*panic)))
}

/// Prints `error`, keeps it for `ncclGetLastError`, and gives its code.
#[cold]
pub(crate) fn report(error: Error) -> Code {
    error.print_once();
    with_last_in_thread(|last| *last = Some(error.clone()));
    lock(LAST_IN_PROCESS.get()).insert(error).kind() as Code
}

/// This thread's last error, or else the process's.
pub(crate) fn last_error() -> Option<Error> {
    with_last_in_thread(|last| last.clone()).or_else(|| lock(LAST_IN_PROCESS.get()).clone())
}

#[cold]
#[track_caller]
pub(crate) fn bad_argument(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// An argument that the call reads.
///
/// # Safety
/// `pointer` is null or valid for `'a`.
pub(crate) unsafe fn given<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| bad_argument(format_args!("{name} is NULL")))
}

/// An array that the call reads.
///
/// # Safety
/// `pointer` is null or valid for `count` elements and for `'a`.
pub(crate) unsafe fn given_array<'a, T>(
    name: &str,
    pointer: *const T,
    count_name: &str,
    count: c_int,
) -> Result<&'a [T]> {
    let count = usize::try_from(count).ok().filter(|&count| count > 0).ok_or_else(|| {
        bad_argument(format_args!("{count_name} is {count}, but must be at least 1"))
    })?;
    // SAFETY: the caller's promise, and `given` has seen that it is not null.
    unsafe { given(name, pointer).map(|_| std::slice::from_raw_parts(pointer, count)) }
}

/// Text that the call reads; `None` for NULL.
///
/// # Safety
/// `pointer` is null or a C string.
pub(crate) unsafe fn given_text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// An argument that the call fills in: a pointer, perhaps null, to room for a `T`.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

/// An [`Out`] that is not null.
pub(crate) struct Place<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn check(self, name: &str) -> Result<Place<T>> {
        match self.0.is_null() {
            true => Err(bad_argument(format_args!("{name} is NULL"))),
            false => Ok(Place(self.0)),
        }
    }
}

impl<T> Place<T> {
    pub(crate) fn set(&self, value: T) {
        // SAFETY: an `Out` is only ever made by a C caller, who vouches for it.
        unsafe { self.0.write_unaligned(value) }
    }

    /// Element `index` of the array that starts here.
    ///
    /// # Safety
    /// The array is that long.
    pub(crate) unsafe fn at(&self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }
}

/// Keeps `text` for a caller to read. Unchanged text stays where it is, for those who hold on to it.
pub(crate) fn lend(kept: &mut CString, text: &str) -> *const c_char {
    let text = c_string(text);
    if *kept != text {
        *kept = text;
    }
    kept.as_ptr()
}

/// `text` as a C string, which can hold no NUL.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
