//! Finding a CollNet in the libraries that hold network plugins.

use std::fmt;
use std::path::Path;

use super::CollNet;
use crate::loader::Opened;
use crate::select::{Kind, outside};
use crate::{Error, ErrorKind, Host, Level, Result, abi, nccl};

/// The plugin that reaches `ferrule aggregator`.
const SHIPPED: &str = "libnccl-net-sharp.so";

/// One of the interfaces that a CollNet can export, with its version. It prints as its symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// Ferrule's `abi_stable` module.
    Ferrule,
    /// NCCL's C table.
    Nccl(u32),
}

impl Abi {
    /// Those that this host speaks, best first.
    pub fn supported() -> impl Iterator<Item = Self> {
        [Self::Ferrule].into_iter().chain(nccl::VERSIONS.rev().map(Self::Nccl))
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ferrule => f.write_str("ferruleCollNetPlugin_v1"),
            Self::Nccl(version) => write!(f, "ncclCollNetPlugin_v{version}"),
        }
    }
}

/// Starts the CollNet in the library at `path` through `abi`, or else the best that it has.
///
/// This runs the library's code, which must be trusted. The library is never unloaded.
pub fn load(path: impl AsRef<Path>, abi: Option<Abi>, host: &Host) -> Result<Box<dyn CollNet>> {
    let path = path.as_ref();
    let net = Opened::open(path).and_then(|library| start(&library, abi, host));
    net.map_err(|error| error.context(path.display()))
}

/// Starts the first CollNet that works and has a device: Ferrule's own in `folder` if
/// `FERRULE_AGGREGATORS` is set, then those in the libraries that `NCCL_NET_PLUGIN` names. The
/// error says why each was passed over.
///
/// Some vendors' plugins need their network started first. This may block, as plugins may.
pub fn select(host: &Host, folder: Option<&Path>) -> Result<Box<dyn CollNet>> {
    let mut reasons = Vec::new();
    if host.setting("FERRULE_AGGREGATORS").is_some() {
        match load(folder.unwrap_or(Path::new("")).join(SHIPPED), None, host) {
            Ok(net) => return Ok(net),
            Err(error) => reasons.push(error.to_string()),
        }
    } else {
        reasons.push("FERRULE_AGGREGATORS is unset".into());
    }
    for candidate in outside(host, folder, Kind::NET) {
        let opened = candidate.open().map_err(|why| reasons.push(why));
        let Ok(Some((path, library))) = opened else { continue };
        // Only a library that the user named is worth a word for being no CollNet.
        if candidate.level() == Level::Warn || Abi::supported().any(|abi| library.exports(abi)) {
            match start(&library, None, host) {
                Ok(net) => return Ok(net),
                Err(error) => reasons.push(error.context(path.display()).to_string()),
            }
        }
    }
    let message = format!("no plugin offers a CollNet ({})", reasons.join("; "));
    Err(Error::new(ErrorKind::InvalidUsage, message))
}

fn start(library: &Opened, wanted: Option<Abi>, host: &Host) -> Result<Box<dyn CollNet>> {
    let missing = || {
        let (oldest, newest) = nccl::VERSIONS.into_inner();
        let any = || format!("{} or {} to _v{newest}", Abi::Ferrule, Abi::Nccl(oldest));
        let message = format!("it exports no {}", wanted.map_or_else(any, |abi| abi.to_string()));
        Error::new(ErrorKind::InvalidUsage, message)
    };
    let mut spoken = Abi::supported().filter(|abi| wanted.is_none_or(|wanted| wanted == *abi));
    let abi = spoken.find(|abi| library.exports(abi)).ok_or_else(missing)?;
    let net = match abi {
        Abi::Ferrule => abi::collnet::host::init(library.find(abi).ok_or_else(missing)?, host),
        // SAFETY: the table was found under that version's name, in a library that stays.
        Abi::Nccl(version) => unsafe {
            nccl::collnet::import::init(library.find(abi).ok_or_else(missing)?, version, host)
        },
    }?;
    if net.devices().is_empty() {
        return Err(Error::new(ErrorKind::System, format!("{} found no device", net.name())));
    }
    host.info(format_args!("Using CollNet {} ({abi})", net.name()));
    Ok(net)
}
