//! What a communicator is made from: an id, a device and settings.

use crate::{Error, Result};
use ferrule_base::log::{self, Level, Subsystem};
use ferrule_base::settings::{Settings, Variables};
use ferrule_base::{info, warn};
use ferrule_transport::process::{PerProcess, lock};
use std::collections::HashSet;
use std::sync::Mutex;

/// What this process has already said about its settings: each remark is made once.
static SAID: PerProcess<Mutex<HashSet<String>>> = PerProcess::new();

/// Lets ranks find each other. It holds a secret, and makes one communicator.
#[derive(Clone, Copy, Debug)]
pub struct UniqueId(pub(crate) ferrule_transport::UniqueId);

impl UniqueId {
    /// A new id. This process must live until all ranks have joined, but need not be one of them.
    ///
    /// With `NCCL_COMM_ID` set, every process gets the same id, whose ranks meet at rank 0.
    pub fn new() -> Result<Self> {
        Config::default().unique_id()
    }

    /// The bytes to hand to the other ranks: an `ncclUniqueId`.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        Ok(Self(ferrule_transport::UniqueId::from_bytes(bytes)?))
    }
}

/// Where a rank's buffers live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// What `FERRULE_DEVICE` says: unless it is set, the current GPU if there is one.
    #[default]
    Auto,
    /// As `Auto`, but this GPU. On host ranks the number is only a label.
    AutoNumbered(u32),
    /// As `Auto`, but the GPU whose number is the rank's.
    AutoByRank,
    /// Host memory.
    Host,
    /// This GPU.
    Cuda(u32),
}

/// Choices for one communicator. What is not chosen here comes from the settings.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) device: Device,
    /// Variables that yield to the environment's.
    defaults: Vec<(String, String)>,
    /// Variables that override the environment's.
    overrides: Vec<(String, String)>,
}

impl Config {
    /// For ranks whose buffers are in host memory, even on a machine with GPUs.
    pub fn host() -> Self {
        Self::default().device(Device::Host)
    }

    /// Chooses the device.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets a variable such as `NCCL_ALGO` for this communicator, whatever the environment says.
    #[must_use]
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.overrides.push((name.into(), value.into()));
        self
    }

    /// Sets a variable for this communicator, unless the environment or a file does.
    #[must_use]
    pub fn default_setting(mut self, name: &str, value: &str) -> Self {
        self.defaults.push((name.into(), value.into()));
        self
    }

    /// A new id, made under these settings.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let settings = self.settings()?;
        let named = ferrule_transport::UniqueId::from_settings(&settings);
        Ok(UniqueId(named.map_or_else(|| ferrule_transport::UniqueId::new(&settings), Ok)?))
    }

    /// Reads the settings afresh, and sets logging up by them.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let mut variables = Variables::load();
        for (name, value) in self.defaults.iter().rev() {
            if variables.get(name).is_none() {
                variables.set(name, value);
            }
        }
        self.overrides.iter().for_each(|(name, value)| variables.set(name, value));
        let (settings, warnings) = Settings::new(variables).map_err(|cause| Error::usage(cause))?;
        // TRACE adds every call, unless the user has chosen the subsystems.
        let logs_calls = settings.debug == Some(Level::Trace)
            && settings.variables().get("NCCL_DEBUG_SUBSYS").is_none();
        let subsystems = settings.debug_subsystems | u32::from(logs_calls) << Subsystem::Coll as u8;
        log::configure(settings.debug, subsystems, settings.debug_file.as_deref());

        let mut said = lock(SAID.get());
        let mut once = |remark: String| said.insert(remark.clone()).then_some(remark);
        if settings.debug >= Some(Level::Version) {
            let version = format!("NCCL version 2.32.7 (Ferrule {})", crate::VERSION);
            once(version).inspect(|version| log::print(Level::Info, format_args!("{version}")));
        }
        warnings.into_iter().filter_map(&mut once).for_each(|warning| warn!("{warning}"));
        for (name, variable) in
            settings.variables().iter().filter(|(name, _)| !name.contains("SECRET"))
        {
            let remark = format!("{name} set by {} to {}", variable.origin, variable.value);
            once(remark).inspect(|remark| info!(Env, "{remark}"));
        }
        Ok(settings)
    }
}
