//! The structs that start with their size, a magic number and a version, so that they can grow.

use crate::boundary::{bad_argument, given, given_text};
use ferrule::raw::{Kind, Request, Tuning};
use ferrule::{Config, Result};
use std::ffi::{c_char, c_int, c_void};
use std::ptr;

const MAGIC: u32 = 0xcafe_beef;
/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Preamble {
    size: usize,
    magic: u32,
    version: u32,
}

/// A struct that starts with a [`Preamble`], or as much of one as we use.
///
/// # Safety
/// It is `repr(C)`, and any bits are valid in all its fields.
pub(crate) unsafe trait Versioned: Copy {
    /// The macro that sets one up.
    const INITIALIZER: &'static str;
    const MAGIC: u32 = MAGIC;

    /// The fields that a caller built against an older header does not have.
    fn unset() -> Self;

    /// Reads no more than the caller's struct holds, and gives that size too.
    ///
    /// # Safety
    /// `pointer` is null, or valid for the size that it starts with.
    unsafe fn read(name: &str, pointer: *const Self) -> Result<(Self, usize)> {
        // SAFETY: the caller's promise.
        let Preamble { size, magic, .. } = *unsafe { given(name, pointer.cast())? };
        if magic != Self::MAGIC || size < size_of::<Preamble>() {
            let initializer = Self::INITIALIZER;
            return Err(bad_argument(format_args!(
                "{name} has the wrong magic or size: set it up with {initializer}"
            )));
        }
        let (mut value, size) = (Self::unset(), size.min(size_of::<Self>()));
        // SAFETY: both are valid for `size`.
        unsafe { pointer.cast::<u8>().copy_to_nonoverlapping((&raw mut value).cast(), size) };
        Ok((value, size))
    }

    /// Has `fill` change the caller's struct, as far as that reaches.
    ///
    /// # Safety
    /// As [`Self::read`], and writable.
    unsafe fn update(
        name: &str,
        pointer: *mut Self,
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (mut value, size) = unsafe { Self::read(name, pointer)? };
        fill(&mut value)?;
        // SAFETY: both are valid for `size`.
        unsafe { pointer.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size) };
        Ok(())
    }
}

/// `ncclConfig_t`. Its later fields are hints about hardware that we do not use.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CommConfig {
    preamble: Preamble,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
    collnet_enable: c_int,
}

// SAFETY: integers and a raw pointer.
unsafe impl Versioned for CommConfig {
    const INITIALIZER: &'static str = "NCCL_CONFIG_INITIALIZER";

    fn unset() -> Self {
        Self {
            preamble: Preamble::default(),
            blocking: UNSET,
            cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: UNSET,
            net_name: ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
            name: ptr::null(),
            collnet_enable: UNSET,
        }
    }
}

impl CommConfig {
    /// The caller's choices; `None` for NULL.
    ///
    /// # Safety
    /// As [`Versioned::read`].
    pub(crate) unsafe fn choices(pointer: *const Self) -> Result<Option<Config>> {
        if pointer.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let (given, _) = unsafe { Self::read("config", pointer)? };
        if ![UNSET, 0, 1].contains(&given.blocking) {
            return Err(bad_argument(format_args!(
                "config's blocking is {}, but must be 0 or 1",
                given.blocking
            )));
        }
        let (least, most) = channel_limits(given.min_ctas, given.max_ctas)?;
        let flag = |value: c_int| (value != UNSET).then(|| value.to_string());
        let choices = [
            ("NCCL_COMM_BLOCKING", flag(given.blocking)),
            ("NCCL_COLLNET_ENABLE", flag(given.collnet_enable)),
            ("NCCL_MIN_CTAS", least.map(|least| least.to_string())),
            ("NCCL_MAX_CTAS", most.map(|most| most.to_string())),
            // SAFETY: the caller's promise.
            ("NCCL_NET", unsafe { given_text(given.net_name) }),
        ];
        // As in NCCL, the environment wins.
        let set = |config: Config, (name, value): (_, Option<String>)| {
            config.default_setting(name, &value.unwrap_or_default())
        };
        Ok(Some(choices.into_iter().fold(Config::default(), set)))
    }
}

fn channel_limits(least: c_int, most: c_int) -> Result<(Option<u32>, Option<u32>)> {
    let limit = |name: &str, value: c_int| match value {
        UNSET => Ok(None),
        1.. => Ok(Some(value as u32)),
        _ => Err(bad_argument(format_args!("config's {name} is {value}, but must be at least 1"))),
    };
    match (limit("minCTAs", least)?, limit("maxCTAs", most)?) {
        (Some(_), Some(_)) if least > most => Err(bad_argument(format_args!(
            "config's minCTAs, {least}, is more than its maxCTAs, {most}"
        ))),
        limits => Ok(limits),
    }
}

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CallConfig {
    preamble: Preamble,
    extensions: *const c_void,
    min_ctas: c_int,
    max_ctas: c_int,
    hints: [c_int; 2],
    selection: *const c_char,
    force_selection: c_int,
    cta_policy: c_int,
    profiler_tag: u64,
    launch_event: usize,
}

// SAFETY: integers and raw pointers.
unsafe impl Versioned for CallConfig {
    const INITIALIZER: &'static str = "NCCL_COLLCONFIG_INITIALIZER";

    fn unset() -> Self {
        // SAFETY: any bits are valid.
        Self {
            min_ctas: UNSET,
            max_ctas: UNSET,
            force_selection: 1,
            ..unsafe { std::mem::zeroed() }
        }
    }
}

impl CallConfig {
    /// Puts the caller's choices in `request`.
    ///
    /// # Safety
    /// As [`Versioned::read`].
    pub(crate) unsafe fn apply(pointer: *const Self, request: &mut Request) -> Result<()> {
        // SAFETY: the caller's promise.
        let (given, _) = unsafe { Self::read("config", pointer)? };
        let (least, most) = channel_limits(given.min_ctas, given.max_ctas)?;
        let mut tuning = Tuning::default().channels(least, most);
        // SAFETY: the caller's promise.
        let selection =
            unsafe { given_text(given.selection) }.filter(|text| !text.trim().is_empty());
        if let (Some(selection), Kind::Collective(collective)) = (selection, request.kind) {
            match tuning.algorithms(collective, &selection) {
                Ok(narrowed) => tuning = narrowed,
                Err(_) if given.force_selection == 0 => {}
                Err(unsatisfiable) => return Err(unsatisfiable),
            }
        }
        request.tuning = tuning;
        request.stream.launch_event = given.launch_event;
        Ok(())
    }
}

/// `ncclSimInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SimInfo {
    preamble: Preamble,
    pub microseconds: f32,
}

// SAFETY: numbers only.
unsafe impl Versioned for SimInfo {
    const INITIALIZER: &'static str = "NCCL_SIM_INFO_INITIALIZER";
    const MAGIC: u32 = 0x7468_5283;

    fn unset() -> Self {
        Self::default()
    }
}

/// `ncclEncryptionConfig_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Encryption {
    preamble: Preamble,
    pub mode: c_int,
}

// SAFETY: numbers only.
unsafe impl Versioned for Encryption {
    const INITIALIZER: &'static str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";

    fn unset() -> Self {
        Self::default()
    }
}

/// `ncclCommProperties_t`. The unnamed fields describe the device-side API: zero says "none".
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct CommProperties {
    pub preamble: Preamble,
    pub rank: c_int,
    pub size: c_int,
    pub cuda_device: c_int,
    pub nvml_device: c_int,
    pub before: [u64; 3],
    pub hash: u64,
    pub after: [u64; 11],
}

// SAFETY: numbers only.
unsafe impl Versioned for CommProperties {
    const INITIALIZER: &'static str = "NCCL_COMM_PROPERTIES_INITIALIZER";

    fn unset() -> Self {
        Self::default()
    }
}
