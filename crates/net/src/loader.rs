//! Opening a plugin's library and finding which ABIs it has.

use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;

use abi_stable::library::AbiHeaderRef;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::host::Module;
use crate::nccl::{self, table::Table};
use crate::{Error, ErrorKind, Host, Net, Result};

/// One of the interfaces that a plugin can export, with its version. It prints as its symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// Ferrule's `abi_stable` module.
    Ferrule(u32),
    /// NCCL's C table.
    Nccl(u32),
}

impl Abi {
    /// Those that this host speaks, best first.
    pub fn supported() -> impl Iterator<Item = Self> {
        [Self::Ferrule(1)].into_iter().chain(nccl::VERSIONS.rev().map(Self::Nccl))
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ferrule(version) => write!(f, "ferruleNetPlugin_v{version}"),
            Self::Nccl(version) => write!(f, "ncclNetPlugin_v{version}"),
        }
    }
}

/// Loads the plugin at `path` and starts it through the best ABI that it has. A bare file name is
/// searched for as `dlopen` does.
///
/// This runs the library's code, which must be trusted. The library is never unloaded.
pub fn load(path: impl AsRef<Path>, host: &Host) -> Result<Box<dyn Net>> {
    start(path.as_ref(), host, Opened::best_face)
}

/// [`load`] through one particular ABI. A plugin started through NCCL's reads its settings from the
/// environment, not from `host`.
pub fn load_through(path: impl AsRef<Path>, abi: Abi, host: &Host) -> Result<Box<dyn Net>> {
    start(path.as_ref(), host, |library| library.face(abi))
}

/// The ABIs that the plugin at `path` has and this host speaks, best first. There is at least one.
pub fn exported(path: impl AsRef<Path>) -> Result<Vec<Abi>> {
    let list = Opened::open(path.as_ref()).and_then(|library| {
        library.best_face()?;
        Ok(Abi::supported().filter(|abi| library.exports(abi)).collect())
    });
    list.map_err(|error| error.context(format_args!("network plugin {}", path.as_ref().display())))
}

fn start(
    path: &Path,
    host: &Host,
    face: impl FnOnce(&Opened) -> Result<Face>,
) -> Result<Box<dyn Net>> {
    let net = Opened::open(path).and_then(|library| face(&library)?.init(host));
    net.map_err(|error| error.context(format_args!("network plugin {}", path.display())))
}

/// A library that stays loaded: its threads and fork handlers may outlive anything of ours.
pub(crate) struct Opened(ManuallyDrop<Library>);

impl Opened {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // SAFETY: a plugin is trusted code, chosen by whoever runs the program.
        match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => {
                let (text, name) = (error.to_string(), format!("{}: ", path.display()));
                Err(Error::new(ErrorKind::System, text.strip_prefix(&name).unwrap_or(&text)))
            }
        }
    }

    /// The address of an exported object, as the pointer type `T`.
    pub(crate) fn find<T: Copy>(&self, symbol: impl fmt::Display) -> Option<T> {
        // SAFETY: `T` is a pointer to what a symbol of that name is.
        unsafe { self.0.get::<T>(symbol.to_string().as_bytes()) }.ok().map(|symbol| *symbol)
    }

    pub(crate) fn exports(&self, symbol: impl fmt::Display) -> bool {
        self.find::<*const ()>(symbol).is_some()
    }

    fn face(&self, abi: Abi) -> Result<Face> {
        if !Abi::supported().any(|supported| supported == abi) {
            return Err(refusal(format!("this host does not speak {abi}")));
        }
        let missing = || refusal(format!("it exports no {abi}"));
        Ok(match abi {
            Abi::Ferrule(_) => {
                Face::Ferrule(Module::check(self.find::<AbiHeaderRef>(abi).ok_or_else(missing)?)?)
            }
            Abi::Nccl(version) => Face::Nccl(self.find(abi).ok_or_else(missing)?, version),
        })
    }

    pub(crate) fn best_face(&self) -> Result<Face> {
        if let Some(abi) = Abi::supported().find(|abi| self.exports(abi)) {
            return self.face(abi);
        }
        let version = |stem: &str| {
            (1..32).rev().map(|n| format!("{stem}_v{n}")).find(|symbol| self.exports(symbol))
        };
        let (oldest, newest) = nccl::VERSIONS.into_inner();
        let spoken = format!("ferruleNetPlugin_v1 or ncclNetPlugin_v{oldest} to _v{newest}");
        let other = version("ferruleNetPlugin").or_else(|| version("ncclNetPlugin"));
        Err(refusal(match (other, version("ncclProfiler")) {
            (Some(other), _) => format!("it exports {other}, but this host needs {spoken}"),
            (_, Some(it)) => {
                format!("it is a profiler plugin ({it}), which Ferrule does not support")
            }
            _ => format!("it is no network plugin: it exports no {spoken}"),
        }))
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidUsage, message)
}

/// A way into a plugin that has not been started yet.
#[derive(Clone, Copy)]
pub(crate) enum Face {
    Ferrule(Module),
    Nccl(*const Table, u32),
}

impl Face {
    /// The plugin's name, if `init` cannot change it.
    pub(crate) fn fixed_name(self) -> Option<&'static str> {
        match self {
            Self::Ferrule(module) => Some(module.name()),
            Self::Nccl(..) => None,
        }
    }

    pub(crate) fn init(self, host: &Host) -> Result<Box<dyn Net>> {
        match self {
            Self::Ferrule(module) => module.init(host),
            // SAFETY: the table was found under that version's name, in a library that stays.
            Self::Nccl(table, version) => unsafe { nccl::import::init(table, version, host) },
        }
    }
}
