//! Finding and starting the network back end.

use crate::process::{Descriptor, PerProcess, lock};
use crate::{Error, Result};
use ferrule_base::log::{self, Level, Subsystem};
use ferrule_base::settings::{Origin, Settings};
use ferrule_base::{ErrorKind, info, warn};
use ferrule_net::tuner::TunerPlugin;
use ferrule_net::{Host, Net};
use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// aws-ofi-nccl sets this in `init`, so that nobody polls a flag inside a message that is still
/// arriving. We never do. Left set, it would make the next communicator's ranks disagree, since
/// only those with a peer on the network start the plugin.
const PROTOCOL: &str = "NCCL_PROTO";

/// The variables that a search for plugins saw.
type Key = Vec<(String, String)>;
static STARTED: PerProcess<Mutex<HashMap<Key, &'static dyn Net>>> = PerProcess::new();
static TUNERS: PerProcess<Mutex<HashMap<Key, Option<TunerPlugin>>>> = PerProcess::new();

/// The network back end that some settings choose. It is started when first needed.
#[derive(Clone)]
pub struct Network(Arc<(Settings, OnceLock<Result<&'static dyn Net>>)>);

impl Network {
    /// The back end for `settings`.
    pub fn new(settings: &Settings) -> Self {
        Self(Arc::new((settings.clone(), OnceLock::new())))
    }

    /// The started back end. The first call may block, as plugins may.
    pub fn get(&self) -> Result<&'static dyn Net> {
        let (settings, net) = &*self.0;
        net.get_or_init(|| start(settings)).clone()
    }

    /// The tuner plugin, if there is one. It is looked for once, and a profiler plugin refused.
    pub fn tuner(&self) -> Option<TunerPlugin> {
        let settings = &self.0.0;
        let find = || {
            let profiler = settings.variables().get("NCCL_PROFILER_PLUGIN");
            if let Some(name) = profiler.filter(|name| !name.eq_ignore_ascii_case("none")) {
                warn!("Skipping profiler plugin {name}: Ferrule supports none; see FERRULE_TRACE");
            }
            TunerPlugin::find(&host(settings), plugin_folder().as_deref())
        };
        let found = lock(TUNERS.get()).entry(key(settings)).or_insert_with(find).clone();
        found.inspect(|_| export_files(settings))
    }

    /// How long a path may be silent before another is tried.
    pub(crate) fn timeout(&self) -> Duration {
        self.0.0.net_timeout
    }
}

fn key(settings: &Settings) -> Key {
    settings.variables().iter().map(|(name, it)| (name.into(), it.value.clone())).collect()
}

/// Puts the entries of nccl.conf into the environment.
fn export_files(settings: &Settings) {
    for (name, variable) in settings.variables().iter() {
        let is_unset = || std::env::var_os(name).is_none_or(|value| value.is_empty());
        if matches!(variable.origin, Origin::File(..)) && is_unset() {
            // SAFETY: not against a thread of the application that reads the environment just now.
            // But C plugins look nowhere else, and NCCL does the same for them.
            unsafe { std::env::set_var(name, &variable.value) };
        }
    }
}

fn start(settings: &Settings) -> Result<&'static dyn Net> {
    let key = key(settings);
    let mut started = lock(STARTED.get());
    if let Some(&net) = started.get(&key) {
        return Ok(net);
    }
    export_files(settings);
    let had_protocol = std::env::var_os(PROTOCOL).is_some();
    let selected =
        ferrule_net::select(&host(settings), plugin_folder().as_deref(), ferrule_net_socket::init);
    if !had_protocol && let Some(value) = std::env::var_os(PROTOCOL) {
        info!(Init, "Ignoring {PROTOCOL}={}, which the network plugin set", value.display());
        // SAFETY: as above; the plugin has just done the like.
        unsafe { std::env::remove_var(PROTOCOL) };
    }
    let net: &'static dyn Net = Box::leak(selected.map_err(net_error)?.net);
    started.insert(key, net);
    Ok(net)
}

pub(crate) fn host(settings: &Settings) -> Host {
    let variables = settings.variables().clone();
    let log = |level, line: &str| {
        let level = match level {
            ferrule_net::Level::Warn => return warn!("{line}"),
            ferrule_net::Level::Info => Level::Info,
            ferrule_net::Level::Trace => Level::Trace,
        };
        if log::enabled(level, Subsystem::Init) || log::enabled(level, Subsystem::Net) {
            log::print(level, format_args!("{line}"));
        }
    };
    let look_up = move |name: &str| match name.starts_with("NCCL_") || name.starts_with("FERRULE_")
    {
        true => variables.get(name).map(String::from),
        false => variables.get(name).map(String::from).or_else(|| std::env::var(name).ok()),
    };
    Host::new(log, look_up)
}

/// The folder of the library that holds this code, or for a program, the `lib` beside its `bin`.
pub fn plugin_folder() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`.
    let mut found: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: dladdr only fills `found`.
    let known = unsafe { libc::dladdr(plugin_folder as *const _, &mut found) } != 0;
    // SAFETY: the name, if any, lives as long as this code is loaded.
    let name = (known && !found.dli_fname.is_null())
        .then(|| unsafe { CStr::from_ptr(found.dli_fname) })?;
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    if path.file_name()?.as_bytes().windows(3).any(|part| part == b".so") {
        return Some(path.canonicalize().ok()?.parent()?.into());
    }
    Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib"))
}

/// The control plane's listeners: one port on every usable address. Only the first is a must.
pub(crate) fn listen_for_control(settings: &Settings) -> Result<Vec<(Descriptor, SocketAddr)>> {
    use ferrule_net_socket::{bind_listener, port_range, usable_addresses};
    /// Every roster holds them all.
    const ADDRESS_LIMIT: usize = 16;
    const TRIES: u32 = 8;
    let host = host(settings);
    let (mut wanted, ports) =
        (usable_addresses(&host).map_err(net_error)?, port_range(&host).map_err(net_error)?);
    wanted.truncate(ADDRESS_LIMIT);
    let bind = |mut address: SocketAddr, port| -> Result<_> {
        address.set_port(port);
        let listener = bind_listener(address, ports.as_ref()).map_err(net_error)?;
        let address =
            listener.local_addr().map_err(|cause| Error::system("find our port", cause))?;
        Ok((Descriptor::adopt(listener), address))
    };
    let mut listeners = Vec::new();
    for _ in 0..TRIES {
        listeners.clear();
        listeners.push(bind(wanted[0], 0)?);
        let port = listeners[0].1.port();
        listeners.extend(wanted[1..].iter().filter_map(|&address| bind(address, port).ok()));
        if listeners.len() == wanted.len() {
            break;
        }
    }
    Ok(listeners)
}

#[cold]
pub(crate) fn net_error(error: ferrule_net::Error) -> Error {
    let kind = match error.kind() {
        ferrule_net::ErrorKind::Closed => ErrorKind::Remote,
        ferrule_net::ErrorKind::InvalidUsage => ErrorKind::InvalidUsage,
        ferrule_net::ErrorKind::System => ErrorKind::System,
        _ => ErrorKind::Internal,
    };
    Error::new(kind, error)
}
