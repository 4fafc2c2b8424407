//! Opening a plugin's library and finding which face it has.

use std::mem::ManuallyDrop;
use std::path::Path;

use abi_stable::library::AbiHeaderRef;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::host::Module;
use crate::{Error, ErrorKind, Host, Net, Result};

/// Loads and starts the plugin at `path`. A bare file name is searched for as `dlopen` does.
///
/// This runs the library's code, which must be trusted. The library is never unloaded.
pub fn load(path: impl AsRef<Path>, host: &Host) -> Result<Box<dyn Net>> {
    let path = path.as_ref();
    let net = Opened::open(path).and_then(|library| library.face()?.init(host));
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

    pub(crate) fn face(&self) -> Result<Module> {
        // SAFETY: the symbol is abi_stable's header, which starts with a magic string to check.
        match unsafe { self.0.get::<AbiHeaderRef>(b"ferruleNetPlugin_v1") } {
            Ok(header) => Module::check(*header),
            Err(_) => Err(Error::new(ErrorKind::InvalidUsage, "it exports no ferruleNetPlugin_v1")),
        }
    }
}
