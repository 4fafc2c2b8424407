//! Breaking this process's own TCP connections.

use std::fs;
use std::mem::ManuallyDrop;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::FromRawFd;

/// Has the kernel reset this process's connections to each peer that `is_chosen`, and drop what they
/// hold. Gives their number.
pub fn reset_connections(is_chosen: impl Fn(&Ipv4Addr) -> bool) -> usize {
    let open = fs::read_dir("/proc/self/fd").expect("/proc is mounted");
    let open = open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // All are found first: resetting one end of a connection hides the other, which keeps its data.
    let chosen = Vec::from_iter(open.filter(|&fd| {
        // SAFETY: it is only asked for its peer, and not closed.
        let peer = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) }).peer_addr();
        matches!(peer, Ok(SocketAddr::V4(peer)) if is_chosen(peer.ip()))
    }));
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address has that length.
    let reset = |&fd: &_| unsafe { libc::connect(fd, &nowhere, size_of_val(&nowhere) as _) } == 0;
    chosen.into_iter().filter(reset).count()
}
