//! Tuner plugins written for NCCL: `ncclTunerPlugin_v3` to `_v6`.
//!
//! A tuner is shown a table of what each of NCCL's algorithms and protocols would cost for a call,
//! and edits it. This module speaks that ABI, and knows nothing of how the table is made or used.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr::null_mut;

use super::import::failure;
use super::log;
use super::properties::text;
use super::table::{Code, Logger, Out, Ptr, SUCCESS};
use crate::loader::Opened;
use crate::select::{self, Kind};
use crate::{Host, Result};

const VERSIONS: std::ops::RangeInclusive<u32> = 3..=6;

/// Microseconds for each algorithm and protocol, in NCCL's order: Tree, Ring, CollNetDirect,
/// CollNetChain, NVLS, NVLSTree and PAT; LL, LL128 and Simple.
pub type Costs = [[f32; 3]; 7];
/// The cost of a way that is not to be taken.
pub const IGNORE: f32 = -1.0;

/// The calls that a tuner is asked about, by NCCL's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are NCCL's collectives")]
pub enum Function {
    Broadcast = 0,
    Reduce = 1,
    AllGather = 2,
    ReduceScatter = 3,
    AllReduce = 4,
}

type InitV3 = unsafe extern "C" fn(usize, usize, Logger, Out) -> Code;
type InitV5 = unsafe extern "C" fn(Out, u64, usize, usize, Logger, *mut [c_int; 3], Ptr) -> Code;
type AskV3 = unsafe extern "C" fn(Ptr, c_int, usize, c_int, Ptr, c_int, c_int, *mut c_int) -> Code;
type AskV4 =
    unsafe extern "C" fn(Ptr, c_int, usize, c_int, Ptr, c_int, c_int, c_int, *mut c_int) -> Code;

#[derive(Clone, Copy)]
#[repr(C)]
union Init {
    v3: Option<InitV3>,
    v5: Option<InitV5>,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Ask {
    v3: Option<AskV3>,
    v4: Option<AskV4>,
}

/// What every version starts with. `getChunkSize` follows in v6, and is not called.
#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: *const c_char,
    init: Init,
    get_coll_info: Ask,
    finalize: Option<unsafe extern "C" fn(Ptr) -> Code>,
}

/// The doubles in `ncclTunerConstants_v5_t`: latencies by algorithm and protocol, alone and for
/// three kinds of link, then five tables of rates. They are the terms of NCCL's own model.
const CONSTANTS: usize = (1 + 3) * 7 * 3 + 5 * 4 * 3;

/// A tuner's library. Each communicator [starts](Self::start) a [`Tuner`] of its own.
#[derive(Clone)]
pub struct TunerPlugin {
    table: Table,
    version: u32,
    name: String,
    host: Host,
}

// SAFETY: the table is of functions, which NCCL calls from any thread, and a name that is not used.
unsafe impl Send for TunerPlugin {}
// SAFETY: likewise.
unsafe impl Sync for TunerPlugin {}

impl TunerPlugin {
    /// The plugin that `NCCL_TUNER_PLUGIN` names, by the rules of [`select`](crate::select); unset,
    /// that is `libnccl-tuner.so`. Failing that, one in the library of a network plugin. One that
    /// cannot be used is skipped and the reason logged, as a warning if the user named it.
    pub fn find(host: &Host, folder: Option<&Path>) -> Option<Self> {
        let setting = host.setting(Kind::TUNER.setting);
        if setting.is_some_and(|value| value.eq_ignore_ascii_case("none")) {
            return None;
        }
        let named = select::outside(host, folder, Kind::TUNER).into_iter().find_map(|it| {
            let level = it.level();
            let found = it.open().transpose()?.and_then(|(path, library)| {
                Self::within(&library, host).map_err(|why| format!("{}: {why}", path.display()))
            });
            found.map_err(|why| host.log(level, format_args!("Skipping tuner plugin {why}"))).ok()
        });
        let plugin = named.or_else(|| {
            let mut networks = select::outside(host, folder, Kind::NET).into_iter();
            networks.find_map(|it| Self::within(&it.open().ok()??.1, host).ok())
        })?;
        host.info(format_args!("Using tuner {}", plugin.identity()));
        Some(plugin)
    }

    fn within(library: &Opened, host: &Host) -> Result<Self, String> {
        let symbol = |version| format!("ncclTunerPlugin_v{version}");
        let find = |version| Some((library.find::<*const Table>(symbol(version))?, version));
        let Some((table, version)) = VERSIONS.rev().find_map(find) else {
            let spoken = format!("{} to _v{}", symbol(*VERSIONS.start()), VERSIONS.end());
            return Err(match (1..32).rev().find_map(find) {
                Some((_, other)) => format!("it exports {}, not {spoken}", symbol(other)),
                None => format!("it is no tuner plugin: it exports no {spoken}"),
            });
        };
        // SAFETY: a symbol of that name is such a table, whose name is a C string or null.
        let (table, name) = unsafe { (*table, text((*table).name)) };
        let name = name.unwrap_or(c"unnamed").to_string_lossy().into();
        Ok(Self { table, version, name, host: host.clone() })
    }

    /// Its name and version, as in `Example (v4)`.
    pub fn identity(&self) -> String {
        format!("{} (v{})", self.name, self.version)
    }

    /// Starts it for the communicator `id`, whose hosts have so many ranks each.
    pub fn start(&self, id: u64, ranks_by_host: &[usize]) -> Result<Tuner> {
        let (ranks, hosts) = (ranks_by_host.iter().sum(), ranks_by_host.len());
        let extremes = [ranks_by_host.iter().min(), ranks_by_host.iter().max()];
        let [fewest, most] = extremes.map(|ranks| ranks.map_or(0, |&ranks| ranks as c_int));
        let mut lent = Box::new(([hosts as c_int, fewest, most], [0.0; CONSTANTS]));
        let (logger, mut context) = (log::logger(&self.host), null_mut());
        log::take_warning();
        // SAFETY: each version gets its own signature.
        let code = unsafe {
            match self.version {
                ..=4 => self.table.init.v3.map(|init| init(ranks, hosts, logger, &mut context)),
                _ => self.table.init.v5.map(|init| {
                    let constants = lent.1.as_mut_ptr().cast();
                    init(&mut context, id, ranks, hosts, logger, &mut lent.0, constants)
                }),
            }
        };
        self.check("init", code)?;
        Ok(Tuner { plugin: self.clone(), context, process: std::process::id(), _lent: lent })
    }

    fn check(&self, entry: &str, code: Option<Code>) -> Result<()> {
        match code {
            Some(SUCCESS) => Ok(()),
            _ => Err(failure(&format!("the tuner {}", self.name), entry, code)),
        }
    }
}

/// A tuner that has been started for one rank of one communicator.
pub struct Tuner {
    plugin: TunerPlugin,
    context: Ptr,
    process: u32,
    /// What `init` was given pointers to, which it may have kept.
    _lent: Box<([c_int; 3], [f64; CONSTANTS])>,
}

// SAFETY: a context may move between threads.
unsafe impl Send for Tuner {}

impl Tuner {
    /// Lets it edit the `costs` of a call whose larger buffer has `bytes`. Gives the number of
    /// channels, if it chose one.
    ///
    /// It is told that the call is alone in its group and that its buffers are not registered: ranks
    /// may differ in both, and must get the same answer.
    pub fn advise(
        &mut self,
        function: Function,
        bytes: usize,
        costs: &mut Costs,
    ) -> Result<Option<u32>> {
        let (ask, context, function) =
            (self.plugin.table.get_coll_info, self.context, function as _);
        let (rows, columns) = (costs.len() as c_int, costs[0].len() as c_int);
        let (costs, mut channels) = (costs.as_mut_ptr().cast(), 0);
        // SAFETY: each version gets its own signature. The table is one flat array, whatever NCCL's
        // header calls it.
        let code = unsafe {
            match self.plugin.version {
                3 => ask.v3.map(|ask| {
                    ask(context, function, bytes, 1, costs, rows, columns, &mut channels)
                }),
                _ => ask.v4.map(|ask| {
                    ask(context, function, bytes, 1, costs, rows, columns, 0, &mut channels)
                }),
            }
        };
        self.plugin.check("getCollInfo", code)?;
        Ok(u32::try_from(channels).ok().filter(|&channels| channels > 0))
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        if let Some(finalize) = self.plugin.table.finalize
            && self.process == std::process::id()
        {
            // SAFETY: this is the context's last use.
            unsafe { finalize(self.context) };
        }
    }
}
