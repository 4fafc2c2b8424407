//! The ranks that one thread drives.

use anyhow::{Context as _, Result, bail};
use ferrule::raw::{self, Handle, Request};
use ferrule::{Config, Device, UniqueId};
use ferrule_cuda::{Buffer, Context, Driver, Stream};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Room in each buffer beyond the largest call, for offsets and for guards against overruns.
pub(crate) const MARGIN: usize = 256;

pub(crate) fn driver() -> Result<Driver> {
    let path = std::env::var_os("FERRULE_CUDA_DRIVER").map(PathBuf::from);
    Driver::load(path.as_deref())?.context("there is no NVIDIA driver or GPU")
}

/// A rank's own things. All are made before its first kernel, since making them may wait for one.
pub(crate) struct Kit {
    pub rank: u32,
    pub context: Context,
    pub stream: Stream,
    pub other_stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
    pub scalar: Buffer,
}

pub(crate) struct Crew {
    /// Ranks in the communicator.
    pub size: u32,
    /// The largest buffer of a call.
    pub bytes: usize,
    pub kits: Rc<[Kit]>,
    pub handles: Vec<Handle>,
}

impl Crew {
    pub(crate) fn join(
        id: &UniqueId,
        ranks: Range<u32>,
        size: u32,
        bytes: usize,
        mappable: bool,
    ) -> Result<Self> {
        let allocate = if mappable { Buffer::mappable } else { Buffer::new };
        let (driver, mut kits, mut handles) = (driver()?, Vec::new(), Vec::new());
        for rank in ranks {
            let ordinal = rank % driver.device_count()?;
            let context = driver.device(ordinal)?.primary_context()?;
            kits.push(Kit {
                rank,
                context,
                stream: Stream::new(&context)?,
                other_stream: Stream::new(&context)?,
                input: allocate(&context, bytes + MARGIN)?,
                output: allocate(&context, bytes + MARGIN)?,
                scalar: Buffer::new(&context, 8)?,
            });
            let config = Config::default().device(Device::Cuda(ordinal));
            handles.push(Handle::join(&[*id], rank.into(), size.into(), &config)?);
        }
        Handle::finish_init(&handles)?;
        Ok(Self { size, bytes, kits: kits.into(), handles })
    }

    /// The same ranks, in a new communicator with these settings.
    pub(crate) fn with(&self, settings: &[(&str, &str)]) -> Result<Self> {
        let split = |(kit, handle): (&Kit, &Handle)| {
            let config = Config::default().device(Device::Cuda(kit.context.device().ordinal()));
            let config =
                settings.iter().fold(config, |config, (name, value)| config.setting(name, value));
            handle.split(Some(0), kit.rank as i32, Some(&config))
        };
        let handles = self.members().map(split).collect::<Result<Vec<_>, _>>()?;
        Handle::finish_init(&handles)?;
        Ok(Self { handles, kits: self.kits.clone(), ..*self })
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = (&Kit, &Handle)> {
        self.kits.iter().zip(&self.handles)
    }

    /// Makes, in one group, the calls that `requests` gives for each rank.
    pub(crate) fn submit(&self, requests: impl Fn(&Kit) -> Vec<Request>) -> Result<()> {
        raw::group_start();
        for (kit, handle) in self.members() {
            for request in requests(kit) {
                // SAFETY: requests name the kit's buffers, which outlive all its kernels. An error
                // comes again from the group's end.
                let _ = unsafe { handle.submit(&request) };
            }
        }
        Ok(raw::group_end().map(drop)?)
    }

    /// Waits for each rank's stream, unless its communicator fails first.
    pub(crate) fn wait(&self) -> Result<()> {
        for (kit, handle) in self.members() {
            until("the stream is idle", || {
                Ok(handle.status().map(drop)?).and(Ok(kit.stream.is_idle()?))
            })?;
        }
        Ok(())
    }

    /// Returns once all ranks have come here. It sums the kits' scalars.
    pub(crate) fn barrier(&self) -> Result<()> {
        self.submit(|kit| vec![kit.all_reduce(&kit.scalar, &kit.scalar, 1)])?;
        self.wait()
    }

    pub(crate) fn destroy(&self) {
        self.handles.iter().for_each(Handle::destroy);
    }

    pub(crate) fn abort(&self) {
        self.handles.iter().for_each(Handle::abort);
    }
}

impl Kit {
    /// A sum of `count` 32-bit integers, on the kit's stream.
    pub(crate) fn all_reduce(&self, input: &Buffer, output: &Buffer, count: usize) -> Request {
        let kind = raw::Kind::Collective(raw::Collective::AllReduce);
        self.request(kind, input.address(), output.address(), count, ferrule::DataType::Uint32)
    }

    pub(crate) fn request(
        &self,
        kind: raw::Kind,
        input: u64,
        output: u64,
        count: usize,
        data: ferrule::DataType,
    ) -> Request {
        let mut request = Request::new(kind, input as *const u8, output as *mut u8, count, data);
        request.stream.handle = self.stream.handle().raw();
        request
    }
}

/// Polls until `holds`, which has a minute.
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        if start.elapsed() > Duration::from_secs(60) {
            bail!("gave up waiting until {what}");
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}
