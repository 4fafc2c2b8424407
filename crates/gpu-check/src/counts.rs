//! What an all-reduce costs each rank, in the simulator's counts: a profile for machines with no GPU.

use crate::crew::Crew;
use anyhow::{Context, Result};
use ferrule::DataType;
use ferrule::raw::{Collective, Kind};
use std::ffi::{CString, c_char};

/// Of which the cheapest counts, since spinning is counted too.
const TRIES: usize = 5;

struct Counters(libloading::Library);

impl Counters {
    fn open() -> Result<Self> {
        let name = std::env::var_os("FERRULE_CUDA_DRIVER").unwrap_or("libcuda.so.1".into());
        // SAFETY: it is the driver, which is loaded already.
        Ok(Self(unsafe { libloading::Library::new(name) }?))
    }

    fn read(&self, name: &str) -> Result<u64> {
        type Read = unsafe extern "C" fn(*const c_char, *mut u64) -> u32;
        let (name, mut value) = (CString::new(name)?, 0);
        // SAFETY: that is the simulator's signature.
        unsafe {
            let read = self.0.get::<Read>(b"ferruleSimCounter");
            read.context("only the simulator has counters")?(name.as_ptr(), &mut value);
        }
        Ok(value)
    }

    /// Warps' instructions; lines loaded; lines stored; fences.
    fn of_kernels(&self) -> Result<[u64; 4]> {
        let lines = |access| -> Result<u64> {
            let of = |place| self.read(&format!("{place}.{access}.transactions"));
            ["device", "peer", "host"].into_iter().map(of).sum()
        };
        Ok([self.read("instructions")?, lines("load")?, lines("store")?, self.read("releases")?])
    }

    /// Those of the kernels, then the driver calls, for a rank's largest sum of float32.
    fn of_call(&self, crew: &Crew) -> Result<[f64; 5]> {
        let count = crew.bytes / 4;
        let mut least = [u64::MAX; 5];
        for _ in 0..TRIES {
            let (before, calls_before) = (self.of_kernels()?, self.read("calls")?);
            crew.submit(|kit| {
                let (kind, data) = (Kind::Collective(Collective::AllReduce), DataType::Float32);
                vec![kit.request(kind, kit.input.address(), kit.output.address(), count, data)]
            })?;
            let calls = self.read("calls")? - calls_before;
            crew.wait()?;
            let spent = self.of_kernels()?.into_iter().zip(before).map(|(now, then)| now - then);
            for (least, count) in least.iter_mut().zip(spent.chain([calls])) {
                *least = count.min(*least);
            }
        }
        Ok(least.map(|count| count as f64 / crew.kits.len() as f64))
    }
}

/// Prints what each KiB of a ring costs under each protocol, and the driver calls of its launch.
pub(crate) fn print(crew: &Crew) -> Result<()> {
    let counters = Counters::open()?;
    crew.kits[0].context.make_current()?;
    let mut table = String::from("a KiB   instructions   loads  stores  fences  driver calls\n");
    for protocol in ["Simple", "LL128", "LL"] {
        let ring = crew.with(&[("NCCL_ALGO", "Ring"), ("NCCL_PROTO", protocol)])?;
        let [kernels @ .., calls] = counters.of_call(&ring)?;
        let [instructions, loads, stores, fences] =
            kernels.map(|count| count * 1024.0 / crew.bytes as f64);
        table += &format!(
            "{protocol:<7}{instructions:>13.0}{loads:>8.1}{stores:>8.1}{fences:>8.3}{calls:>14}\n"
        );
        ring.destroy();
    }
    if crew.kits[0].rank == 0 {
        print!("{table}");
    }
    Ok(())
}
