//! Any `libnccl.so.2`, through its C API, with a communicator of all ranks.

use crate::Rank;
use anyhow::{Context, Result, bail};
use std::ffi::{CStr, c_char, c_int};
use std::path::Path;

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Comm = usize;
type AllReduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Comm, usize) -> c_int;

pub(crate) struct Library {
    pub name: String,
    /// Never closed, since its threads may still run.
    code: &'static libloading::Library,
    group: [unsafe extern "C" fn() -> c_int; 2],
    all_reduce: AllReduce,
    comms: Vec<Comm>,
}

impl Library {
    /// Loads it, joins the ranks, and registers their buffers.
    pub(crate) fn open(path: &Path, ranks: &[Rank]) -> Result<Self> {
        type InitAll = unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> c_int;
        type Register = unsafe extern "C" fn(Comm, u64, usize, *mut usize) -> c_int;
        // SAFETY: the user names a libnccl; the types are those of `nccl.h`, the arrays are as long
        // as they are said to be, and the buffers outlive the communicator.
        unsafe {
            let code = &*Box::leak(Box::new(libloading::Library::new(path)?));
            let mut version = 0;
            code.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion")?(&mut version);
            let name = match code.get::<*const ()>(b"ferruleCommDump") {
                Ok(_) => "Ferrule".into(),
                Err(_) => {
                    format!("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100)
                }
            };
            let group = [*code.get(b"ncclGroupStart")?, *code.get(b"ncclGroupEnd")?];
            let (all_reduce, mut comms) = (*code.get(b"ncclAllReduce")?, vec![0; ranks.len()]);
            let devices = ranks.iter().map(|rank| rank.context.device().ordinal() as c_int);
            let (devices, init) =
                (Vec::from_iter(devices), code.get::<InitAll>(b"ncclCommInitAll")?);
            let code_of_init = init(comms.as_mut_ptr(), ranks.len() as c_int, devices.as_ptr());
            let library = Self { name, code, group, all_reduce, comms };
            library.check(code_of_init).context("ncclCommInitAll")?;
            let register = code.get::<Register>(b"ncclCommRegister")?;
            for (rank, &comm) in ranks.iter().zip(&library.comms) {
                for buffer in [&rank.input, &rank.output] {
                    library.check(register(comm, buffer.address(), buffer.bytes(), &mut 0))?;
                }
            }
            Ok(library)
        }
    }

    /// Sums `bytes` of float32 on every rank's stream, in one group.
    pub(crate) fn all_reduce(&self, ranks: &[Rank], bytes: usize) -> Result<()> {
        let [start, end] = self.group;
        // SAFETY: the ranks are those that joined, and their buffers are at least this long.
        unsafe {
            start();
            for (Rank { input, output, stream, .. }, &comm) in ranks.iter().zip(&self.comms) {
                let (from, to, stream) = (input.address(), output.address(), stream.handle().raw());
                self.check((self.all_reduce)(from, to, bytes / 4, FLOAT32, SUM, comm, stream))?;
            }
            self.check(end())
        }
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the type is that of `nccl.h`, and the function takes a null communicator.
        let words = unsafe {
            let last = self
                .code
                .get::<unsafe extern "C" fn(Comm) -> *const c_char>(b"ncclGetLastError")?;
            CStr::from_ptr(last(0))
        };
        bail!("{} returned {code}: {}", self.name, words.to_string_lossy())
    }
}
