//! Listening within `FERRULE_PORT_RANGE`.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use ferrule_net::{Error, ErrorKind, Host, Result, Token};
use socket2::{Domain, Socket, Type};

/// The ports that `FERRULE_PORT_RANGE` (`LOW-HIGH`) allows, or `None` for any.
pub fn port_range(host: &Host) -> Result<Option<RangeInclusive<u16>>> {
    let Some(text) = host.setting("FERRULE_PORT_RANGE") else { return Ok(None) };
    let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0);
    match text.split_once('-').and_then(|(low, high)| Some(port(low)?..=port(high)?)) {
        Some(range) if !range.is_empty() => Ok(Some(range)),
        _ => {
            let allowed = "LOW-HIGH within 1-65535, such as 50000-50999";
            let message = format!("FERRULE_PORT_RANGE={text} is invalid: expected {allowed}");
            Err(Error::new(ErrorKind::InvalidUsage, message))
        }
    }
}

/// A non-blocking, close-on-exec listener at `address`. Port 0 means a free one among `ports`, or
/// among all if that is `None`.
pub fn bind_listener(
    address: SocketAddr,
    ports: Option<&RangeInclusive<u16>>,
) -> Result<TcpListener> {
    let failed = |address, error| Error::io(format_args!("listening at {address}"), &error);
    let Some(ports) = ports.filter(|_| address.port() == 0) else {
        return listen_at(address).map_err(|error| failed(address, error));
    };
    // Ranks start together: from a random port, they seldom try each other's.
    let [a, b, ..] = Token::random()?.0;
    let skip = usize::from(u16::from_le_bytes([a, b])) % ports.len().max(1);
    for port in ports.clone().cycle().skip(skip).take(ports.len()) {
        let mut address = address;
        address.set_port(port);
        match listen_at(address) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EADDRINUSE | libc::EACCES)) => {
            }
            result => return result.map_err(|error| failed(address, error)),
        }
    }
    let (low, high, ip) = (ports.start(), ports.end(), address.ip());
    let message = format!("no port of FERRULE_PORT_RANGE={low}-{high} is free at {ip}; widen it");
    Err(Error::new(ErrorKind::System, message))
}

fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // Connections accepted at a port, live or lingering, must not keep it from being used again.
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}
