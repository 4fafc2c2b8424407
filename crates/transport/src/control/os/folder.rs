//! Unix sockets in a folder, for processes of one host in different network namespaces.
//!
//! A socket file would outlast a crash, so a process makes one only when it is needed: when its
//! roster shows such a peer, or when one *knocks* by making an empty file with its name. Whoever
//! makes one also clears away those of the dead.

use super::stream::{Stream, listen_locally};
use crate::control::links::Fault;
use crate::control::wire::NodeId;
use crate::process::Descriptor;
use crate::{Error, Result};
use ferrule_base::ErrorKind;
use ferrule_base::settings::Settings;
use rustix::fs::{Access, access};
use rustix::net::SocketAddrUnix;
use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

const PREFIX: &str = "ferrule-";
/// A knock that is older has no dialler behind it.
const KNOCK_LIFE: Duration = Duration::from_secs(60);

pub(super) struct Folder {
    path: PathBuf,
    me: NodeId,
    pub listener: Option<Descriptor>,
    /// The peers that we have knocked for, and not reached since.
    knocks: BTreeSet<NodeId>,
}

impl Folder {
    /// `FERRULE_SOCKET_DIR`, which must be fit for use, or else `/dev/shm`, which need not even exist.
    pub(super) fn new(settings: &Settings, me: NodeId) -> Result<Self> {
        let path = settings.socket_folder.as_deref().unwrap_or("/dev/shm");
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let folder = Self { path, me, listener: None, knocks: BTreeSet::new() };
        let objection = match folder.file_identity() {
            None => "it is not a folder that this user can write in",
            _ if SocketAddrUnix::new(folder.file(me, ".new")).is_err() => {
                "it is too long for a socket's name"
            }
            _ => return Ok(folder),
        };
        match &settings.socket_folder {
            Some(path) => Err(Error::new(
                ErrorKind::InvalidUsage,
                format_args!("FERRULE_SOCKET_DIR={path} is not valid: {objection}"),
            )),
            None => Ok(folder),
        }
    }

    /// Its device and inode, if it can be used.
    pub(super) fn file_identity(&self) -> Option<(u64, u64)> {
        access(&self.path, Access::WRITE_OK | Access::EXEC_OK).ok()?;
        let about = fs::metadata(&self.path).ok().filter(fs::Metadata::is_dir)?;
        Some((about.dev(), about.ino()))
    }

    pub(super) fn dial(&mut self, peer: NodeId) -> std::result::Result<Stream, Fault> {
        let stream = Stream::dial_locally(SocketAddrUnix::new(self.file(peer, "")));
        if matches!(stream, Err(Fault::NoSocketFile)) {
            self.knocks.insert(peer);
            // Another caller's knock does as well.
            let _ = File::create_new(self.file(peer, ".knock"));
        } else if self.knocks.remove(&peer) {
            let _ = fs::remove_file(self.file(peer, ".knock"));
        }
        stream
    }

    pub(super) fn has_knock(&self) -> bool {
        self.file(self.me, ".knock").exists()
    }

    pub(super) fn listen(&mut self) -> io::Result<&Descriptor> {
        self.sweep();
        // Under its real name it must never refuse a caller, who would take us for dead.
        let (draft, name) = (self.file(self.me, ".new"), self.file(self.me, ""));
        let listener = listen_locally(&SocketAddrUnix::new(&draft)?)?;
        // Containers may run as different users. The handshake is what keeps strangers out.
        let placed = fs::set_permissions(&draft, Permissions::from_mode(0o666))
            .and_then(|()| fs::rename(&draft, name));
        placed.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(self.listener.insert(listener))
    }

    /// Takes away all that this process has put in the folder.
    pub(super) fn close(&mut self) {
        for peer in std::mem::take(&mut self.knocks) {
            let _ = fs::remove_file(self.file(peer, ".knock"));
        }
        if let Some(_listener) = self.listener.take() {
            let _ = fs::remove_file(self.file(self.me, ""));
            self.sweep();
        }
    }

    fn sweep(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            let Some((node, ending)) =
                name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_at_checked(16))
            else {
                continue;
            };
            let (Ok(_), Ok(about)) = (u64::from_str_radix(node, 16), entry.metadata()) else {
                continue;
            };
            let is_old = || {
                about.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KNOCK_LIFE))
            };
            let is_refusing =
                || matches!(Stream::dial_locally(SocketAddrUnix::new(&path)), Err(Fault::Refused));
            let is_stale = match ending {
                "" => about.file_type().is_socket() && is_refusing(),
                ".knock" | ".new" => about.len() == 0 && is_old(),
                _ => false,
            };
            if is_stale {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn file(&self, node: NodeId, ending: &str) -> PathBuf {
        self.path.join(format!("{PREFIX}{:016x}{ending}", node.0))
    }
}
