//! The GPU that a rank is on.

use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, info};
use ferrule_cuda::{Buffer, Context, Driver, Module, Properties};
use ferrule_transport::gpu::Loans;
use ferrule_transport::plugin_folder;
use ferrule_transport::process::{PerProcess, lock};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

/// Loading compiles the PTX, so a context's communicators share the result.
static MODULES: PerProcess<Mutex<Vec<Loaded>>> = PerProcess::new();

type Loaded = (Context, Weak<Module>);

/// A GPU, with the context that the rank uses on it.
pub(crate) struct Device {
    pub(super) context: Context,
    pub(super) properties: Properties,
}

/// What the other ranks know of a rank's GPU.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    pub uuid: [u8; 16],
    pub bus_id: String,
    pub capability: u32,
    pub multiprocessors: u32,
}

impl Device {
    /// GPU `ordinal`, or the calling thread's current one. `None` if there is no driver or device.
    pub(crate) fn open(ordinal: Option<u32>, settings: &Settings) -> Result<Option<Self>> {
        let Some(driver) = Driver::load(settings.cuda_driver.as_deref().map(Path::new))? else {
            return Ok(None);
        };
        let context = match (ordinal, driver.device_count()?) {
            (None, _) => driver.current_context()?,
            (Some(ordinal), count) if ordinal < count => {
                driver.device(ordinal)?.primary_context()?
            }
            (Some(ordinal), count) => {
                return Err(Error::argument(format_args!(
                    "device {ordinal} is out of range: this process sees {count} GPUs"
                )));
            }
        };
        Ok(Some(Self { context, properties: context.device().properties()? }))
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.context.device().ordinal()
    }

    /// Its PCI address.
    pub(crate) fn bus_id(&self) -> String {
        self.properties.bus_id.clone()
    }

    /// What the other ranks need to know of it.
    pub(crate) fn card(&self) -> Vec<u8> {
        let Properties { uuid, ref bus_id, capability, multiprocessors, .. } = self.properties;
        let card = Card { uuid, bus_id: bus_id.clone(), capability, multiprocessors };
        postcard::to_stdvec(&card).expect("a vector takes any card")
    }

    /// Memory for `ncclMemAlloc`: what other processes can map by descriptor, if that is to be had.
    pub(crate) fn allocate(&self, bytes: usize, settings: &Settings) -> Result<Allocation> {
        let mappable = settings.cumem_enable && self.properties.mappable_memory;
        let mapped = mappable.then(|| Buffer::mappable(&self.context, bytes).ok()).flatten();
        let allocation = Allocation(mapped.map_or_else(|| Buffer::new(&self.context, bytes), Ok)?);
        Loans::note_allocation(&self.context, allocation.range());
        Ok(allocation)
    }

    /// The kernels, loaded in the context.
    pub(super) fn module(&self) -> Result<Arc<Module>> {
        let mut modules = lock(MODULES.get());
        modules.retain(|(_, module)| module.strong_count() > 0);
        let known = modules.iter().find(|(context, _)| *context == self.context);
        if let Some(module) = known.and_then(|(_, module)| module.upgrade()) {
            return Ok(module);
        }
        let Properties { name, capability, .. } = &self.properties;
        let ptx = ferrule_kernels::cuda::ptx(*capability).ok_or_else(|| {
            let (major, minor) = (capability / 10, capability % 10);
            let words = format_args!("the {name} has compute capability {major}.{minor}; the least that is supported is 7.0");
            Error::new(ErrorKind::Cuda, words)
        })?;
        let module = self.assembled().map_or_else(|| Module::load(&self.context, ptx), Ok)?;
        modules.push((self.context, Arc::downgrade(&module)));
        Ok(module)
    }

    /// The kernels from the cubin beside the library, which saves the driver compiling them.
    fn assembled(&self) -> Option<Arc<Module>> {
        let name = ferrule_kernels::cuda::cubin_name(self.properties.capability)?;
        let path = plugin_folder()?.join("ferrule").join(name);
        let image = std::fs::read(&path).ok()?;
        let module = match is_whole_elf(&image) {
            // SAFETY: the image is as long as it says.
            true => unsafe { Module::load_image(&self.context, &image) }.map_err(Error::from),
            false => Err(Error::usage("it is damaged")),
        };
        match &module {
            Ok(_) => info!(Init, "kernels from {}", path.display()),
            // As when it comes from a newer toolkit than the driver.
            Err(why) => info!(Init, "kernels from PTX, not {}: {why}", path.display()),
        }
        module.ok()
    }
}

/// Whether a 64-bit ELF file reaches to the end of its two tables, which ptxas puts last.
fn is_whole_elf(image: &[u8]) -> bool {
    let field = |at: usize, bytes: usize| {
        Some(image.get(at..at + bytes)?.iter().rfold(0, |all, &byte| all << 8 | u128::from(byte)))
    };
    // Each table's offset, its entries' size, and their number.
    let end = |(offset, size)| Some(field(offset, 8)? + field(size, 2)? * field(size + 2, 2)?);
    let fits = |table| end(table).is_some_and(|end| end <= image.len() as u128);
    image.starts_with(b"\x7fELF") && [(32, 54), (40, 58)].into_iter().all(fits)
}

impl Card {
    pub(super) fn read(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes)
            .map_err(|_| Error::usage("a rank runs another version of Ferrule"))
    }
}

/// GPU memory, freed on drop.
pub(crate) struct Allocation(Buffer);

impl Allocation {
    pub(crate) fn address(&self) -> usize {
        self.0.address() as usize
    }

    fn range(&self) -> Range<u64> {
        self.0.address()..self.0.address() + self.0.bytes() as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        Loans::forget_allocation(self.range());
    }
}
