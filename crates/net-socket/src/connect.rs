//! Calling a listener and proving the token, without blocking.

use std::io;
use std::net::SocketAddr;

use ferrule_net::{Connector, Error, ErrorKind, Result, Sender};
use socket2::{Domain, Type};

use crate::Interface;
use crate::send::Sending;
use crate::socket::Socket;
use crate::wire::{HELLO_SIZE, Invitation, WELCOME};

/// A listener beset by strangers hangs up on callers that are slow to speak.
const MAX_REDIALS: u32 = 16;

pub(crate) struct Connecting {
    interface: Interface,
    invitation: Invitation,
    /// One for each of the connection's sockets, by index.
    calls: Vec<Call>,
    redials: u32,
}

struct Call {
    socket: Socket,
    /// Bytes of the hello that have gone.
    said: usize,
    verdict: Option<u8>,
}

impl Connecting {
    pub(crate) fn start(interface: &Interface, mut invitation: Invitation) -> Result<Self> {
        // A link-local address is reached through our own interface, whose index only we know.
        if let SocketAddr::V6(peer) = &mut invitation.address
            && peer.ip().is_unicast_link_local()
        {
            let name = std::ffi::CString::new(interface.name.as_str()).unwrap_or_default();
            // SAFETY: `name` is a C string.
            peer.set_scope_id(unsafe { libc::if_nametoindex(name.as_ptr()) });
        }
        let mut this = Self { interface: interface.clone(), invitation, calls: vec![], redials: 0 };
        for _ in 0..=invitation.striping.sockets() {
            let call = this.dial().map_err(|error| this.failed(&error))?;
            this.calls.push(call);
        }
        Ok(this)
    }

    fn dial(&self) -> io::Result<Call> {
        let (source, peer) = (self.interface.address, self.invitation.address);
        let kind = Type::STREAM.nonblocking();
        let socket = Socket::open(|| socket2::Socket::new(Domain::for_address(peer), kind, None))?;
        socket.tune(peer)?;
        // With no address of the peer's family here, the kernel's routes choose the source.
        if source.is_ipv4() == peer.is_ipv4() {
            defer_port_choice(socket.get()?);
            socket.get()?.bind(&source.into())?;
        }
        match socket.get()?.connect(&peer.into()) {
            Err(e) if !matches!(e.raw_os_error(), Some(libc::EINPROGRESS | libc::EINTR)) => Err(e),
            _ => Ok(Call { socket, said: 0, verdict: None }),
        }
    }

    fn doing(&self) -> String {
        let Interface { name, address } = &self.interface;
        format!("connecting to {} from {name} ({})", self.invitation.address, address.ip())
    }

    fn failed(&self, error: &io::Error) -> Error {
        let failure = Error::io(self.doing(), error);
        match error.raw_os_error() {
            Some(libc::EINVAL | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT) => {
                let remedy = "check the firewall, and that NCCL_SOCKET_IFNAME picks interfaces \
                              that reach each other";
                Error::new(failure.kind(), format!("{failure}; {remedy}"))
            }
            _ => failure,
        }
    }
}

/// Lets `connect` pick the port. `bind` would reserve one for this socket alone, and a large job
/// would run out of them.
fn defer_port_choice(socket: &socket2::Socket) {
    let (fd, on) = (std::os::fd::AsRawFd::as_raw_fd(socket), &1_i32 as *const i32);
    // SAFETY: the option is an `int`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, on.cast(), 4) };
}

impl Call {
    fn advance(&mut self, hello: &[u8; HELLO_SIZE]) -> io::Result<()> {
        // Until the socket is connected a write moves nothing, and then it reports any failure.
        if self.said < HELLO_SIZE {
            self.said += self.socket.write(&hello[self.said..])?;
        }
        let mut verdict = [0];
        if self.said == HELLO_SIZE && self.verdict.is_none() && self.socket.read(&mut verdict)? == 1
        {
            self.verdict = Some(verdict[0]);
        }
        Ok(())
    }
}

impl Connector for Connecting {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        for index in 0..self.calls.len() {
            if let Err(error) = self.calls[index].advance(&self.invitation.hello(index as u8)) {
                let hung_up = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
                if !hung_up || self.redials == MAX_REDIALS {
                    return Err(self.failed(&error));
                }
                self.redials += 1;
                self.calls[index] = self.dial().map_err(|error| self.failed(&error))?;
            }
            if self.calls[index].verdict.is_some_and(|verdict| verdict != WELCOME) {
                let why = "the listener there refused our token: the handle is stale or damaged";
                return Err(Error::new(ErrorKind::Closed, format!("{}: {why}", self.doing())));
            }
        }
        if self.calls.iter().any(|call| call.verdict.is_none()) {
            return Ok(None);
        }
        let mut sockets = self.calls.drain(..).map(|call| call.socket);
        let Some(socket) = sockets.next() else { return Ok(None) };
        let Invitation { address, striping, .. } = self.invitation;
        Ok(Some(Box::new(Sending::new(socket, address, sockets.collect(), striping)?)))
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use ferrule_net::Token;

    use super::*;
    use crate::stripes::Striping;

    #[test]
    fn a_connection_leaves_from_the_chosen_interfaces_address() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let invitation = Invitation {
            token: Token::random().unwrap(),
            address: listener.local_addr().unwrap(),
            striping: Striping::new(0, 1).unwrap(),
        };
        // Left to itself, the kernel would choose 127.0.0.1.
        let interface = Interface { name: "lo".into(), address: ([127, 0, 0, 2], 0).into() };
        let _call = Connecting::start(&interface, invitation).unwrap();
        // The receive time-out also limits `accept`.
        let deadline = Some(std::time::Duration::from_secs(60));
        socket2::SockRef::from(&listener).set_read_timeout(deadline).unwrap();
        assert_eq!(listener.accept().unwrap().1.ip(), interface.address.ip());
    }
}
