//! Choosing the back end by `NCCL_NET_PLUGIN` and `NCCL_NET`.

use std::path::{Path, PathBuf};

use crate::loader::Opened;
use crate::{Error, ErrorKind, Host, Level, Net, Result};

/// The plugins that ship with Ferrule, best first.
const SHIPPED: [&str; 2] = ["libnccl-net-ib.so", "libnccl-net-socket.so"];

/// The back end that [`select`] chose.
#[non_exhaustive]
pub struct Selected {
    /// The started back end, which has at least one device.
    pub net: Box<dyn Net>,
    /// The library that it came from, or `None` for the built-in one.
    pub library: Option<PathBuf>,
}

/// Starts the first back end that works and has a device, trying in turn:
///
/// 1. each entry of `NCCL_NET_PLUGIN`, as written and then as `libnccl-net-<entry>.so`; unset it
///    means `libnccl-net.so`, and `none` means nothing. A bare name is looked for on the library
///    path, then in `folder`;
/// 2. Ferrule's own plugins in `folder`, which is where `libnccl.so.2` lies;
/// 3. `built_in`.
///
/// With `NCCL_NET` set, only a back end of that name will do. One that fails is skipped and the
/// reason logged, as a warning if the user named it. This may block, as plugins may.
pub fn select(
    host: &Host,
    folder: Option<&Path>,
    built_in: impl FnOnce(Host) -> Result<Box<dyn Net>>,
) -> Result<Selected> {
    let mut search = Search { host, wanted: host.setting("NCCL_NET"), passed_over: Vec::new() };
    for candidate in candidates(host, folder) {
        if let Some(selected) = search.try_library(&candidate) {
            return Ok(selected);
        }
    }
    let last = built_in(host.clone()).and_then(with_devices);
    match (last, &search.wanted) {
        (Ok(net), _) if search.wants(net.name()) => Ok(search.choose(net, None)),
        (Err(error), None) => Err(error),
        (last, Some(wanted)) => {
            let mut reasons = search.passed_over;
            reasons.push(match last {
                Ok(net) => format!("the built-in network is named {}", net.name()),
                Err(error) => format!("the built-in network: {error}"),
            });
            let message =
                format!("NCCL_NET={wanted} matches no usable network ({})", reasons.join("; "));
            Err(Error::new(ErrorKind::InvalidUsage, message))
        }
        (Ok(_), None) => unreachable!("any name will do when NCCL_NET is unset"),
    }
}

/// A kind of plugin: the setting that names some, and how their files' names start.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) setting: &'static str,
    stem: &'static str,
}

impl Kind {
    pub(crate) const NET: Self = Self { setting: "NCCL_NET_PLUGIN", stem: "libnccl-net" };
    pub(crate) const TUNER: Self = Self { setting: "NCCL_TUNER_PLUGIN", stem: "libnccl-tuner" };
}

/// One plugin, and the files that may hold it.
pub(crate) struct Candidate {
    /// The entry that asked for it, and in which setting.
    entry: Option<String>,
    paths: Vec<PathBuf>,
}

impl Candidate {
    /// At which level to log that it is of no use.
    pub(crate) fn level(&self) -> Level {
        if self.entry.is_some() { Level::Warn } else { Level::Info }
    }

    /// The first of its files that opens, or why none does. `None` if nobody asked for it and it is
    /// not there.
    pub(crate) fn open(&self) -> Result<Option<(&PathBuf, Opened)>, String> {
        let mut broken = None;
        for path in &self.paths {
            match Opened::open(path) {
                Ok(library) => return Ok(Some((path, library))),
                // A missing dependency is reported under its own name, so this is the file itself.
                Err(error) if is_absent(&error) => {}
                Err(error) => broken = broken.or(Some(format!("{}: {error}", path.display()))),
            }
        }
        let absent = self.entry.as_ref().map(|entry| {
            let tried: Vec<_> = self.paths.iter().map(|path| path.display().to_string()).collect();
            format!("{entry}: no such library (tried {})", tried.join(", "))
        });
        broken.or(absent).map_or(Ok(None), Err)
    }
}

/// The plugins that the setting for their `kind` leads to.
pub(crate) fn outside(host: &Host, folder: Option<&Path>, kind: Kind) -> Vec<Candidate> {
    let Kind { setting, stem } = kind;
    let places = |name: String| {
        let beside = folder.filter(|_| !name.contains('/')).map(|folder| folder.join(&name));
        [PathBuf::from(name)].into_iter().chain(beside)
    };
    let Some(list) = host.setting(setting) else {
        return vec![Candidate { entry: None, paths: places(format!("{stem}.so")).collect() }];
    };
    list.split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty() && !entry.eq_ignore_ascii_case("none"))
        .map(|entry| {
            let short = (!entry.contains('/')).then(|| format!("{stem}-{entry}.so"));
            let paths = [entry.to_owned()].into_iter().chain(short).flat_map(places).collect();
            Candidate { entry: Some(format!("{entry} of {setting}")), paths }
        })
        .collect()
}

fn candidates(host: &Host, folder: Option<&Path>) -> Vec<Candidate> {
    let mut candidates = outside(host, folder, Kind::NET);
    let shipped = folder.into_iter().flat_map(|folder| SHIPPED.map(|name| folder.join(name)));
    candidates.extend(shipped.map(|path| Candidate { entry: None, paths: vec![path] }));
    candidates
}

fn with_devices(net: Box<dyn Net>) -> Result<Box<dyn Net>> {
    if net.devices().is_empty() {
        return Err(Error::new(ErrorKind::System, format!("{} found no device", net.name())));
    }
    Ok(net)
}

struct Search<'a> {
    host: &'a Host,
    wanted: Option<String>,
    /// Why each plugin was not taken, for the error if none is.
    passed_over: Vec<String>,
}

impl Search<'_> {
    fn wants(&self, name: &str) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(name))
    }

    fn choose(&self, net: Box<dyn Net>, library: Option<PathBuf>) -> Selected {
        let from = library.as_ref().map_or("built in".into(), |path| path.display().to_string());
        self.host.info(format_args!("Using network {} ({from})", net.name()));
        Selected { net, library }
    }

    fn pass_over(&mut self, level: Level, reason: String) {
        self.host.log(level, format_args!("Skipping network plugin {reason}"));
        self.passed_over.push(reason);
    }

    fn try_library(&mut self, candidate: &Candidate) -> Option<Selected> {
        let level = candidate.level();
        let (path, library) = candidate.open().map_err(|why| self.pass_over(level, why)).ok()??;
        let shown = path.display();
        let mut name = None;
        let started = library.best_face().and_then(|face| {
            name = face.fixed_name().map(String::from);
            let worth_starting = name.as_ref().is_none_or(|name| self.wants(name));
            worth_starting.then(|| face.init(self.host).and_then(with_devices)).transpose()
        });
        match started {
            Ok(Some(net)) if self.wants(net.name()) => {
                return Some(self.choose(net, Some(path.clone())));
            }
            Ok(net) => {
                let name = net.as_ref().map(|net| net.name()).or(name.as_deref()).unwrap_or("");
                self.pass_over(Level::Info, format!("{shown}: it is named {name}"));
            }
            Err(error) => self.pass_over(level, format!("{shown}: {error}")),
        }
        None
    }
}

fn is_absent(error: &Error) -> bool {
    error.message().starts_with("cannot open shared object file: No such file")
}
