//! Accepting the one sender that holds the token, whoever else knocks.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use ferrule_net::{Error, Host, Listener, Receiver, Result, Token};

use crate::bind_listener;
use crate::receive::Receiving;
use crate::socket::Socket;
use crate::stripes::Striping;
use crate::wire::{HELLO_SIZE, Invitation, REFUSED, WELCOME};

/// The most callers kept waiting for their hello, beyond the connection's own sockets. The oldest
/// makes room for a newcomer; if it was our peer after all, it calls again.
const MAX_STRANGERS: usize = 32;

pub(crate) struct Listening {
    host: Host,
    socket: Socket,
    invitation: Invitation,
    /// Callers that have not said a whole hello, oldest first.
    waiting: VecDeque<Caller>,
    /// The connection's sockets, by index.
    admitted: Vec<Option<Caller>>,
    told_of_strangers: bool,
}

struct Caller {
    socket: Socket,
    address: SocketAddr,
    hello: [u8; HELLO_SIZE],
    heard: usize,
}

impl Listening {
    pub(crate) fn start(
        host: &Host,
        address: SocketAddr,
        ports: Option<&RangeInclusive<u16>>,
        striping: Striping,
    ) -> Result<Self> {
        let socket = Socket::open(|| bind_listener(address, ports).map(Into::into))?;
        let bound = socket.get().and_then(|socket| socket.local_addr());
        let bound = bound.map_err(|error| Error::io("reading a listener's port", &error))?;
        let address = bound.as_socket().unwrap_or(address);
        Ok(Self {
            host: host.clone(),
            socket,
            invitation: Invitation { token: Token::random()?, address, striping },
            waiting: VecDeque::new(),
            admitted: (0..=striping.sockets()).map(|_| None).collect(),
            told_of_strangers: false,
        })
    }

    pub(crate) fn invitation(&self) -> &Invitation {
        &self.invitation
    }

    fn is_complete(&self) -> bool {
        self.admitted.iter().all(Option::is_some)
    }

    /// Takes a bounded number of new callers, so that a flood cannot keep us here.
    fn answer(&mut self) -> io::Result<()> {
        for _ in 0..MAX_STRANGERS {
            if self.is_complete() {
                break;
            }
            let (listener, mut address) = (self.socket.get()?, self.invitation.address);
            let accepted = Socket::open(|| {
                let (socket, peer) = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
                address = peer.as_socket().unwrap_or(address);
                io::Result::Ok(socket)
            });
            match accepted {
                Ok(socket) => {
                    self.hear(Caller { socket, address, hello: [0; HELLO_SIZE], heard: 0 })
                }
                Err(error) => match error.raw_os_error().unwrap_or(0) {
                    libc::EAGAIN => break,
                    // Strangers must not use up the descriptors that our peer needs.
                    libc::EMFILE | libc::ENFILE if self.waiting.len() > self.admitted.len() => {
                        self.waiting.pop_front();
                    }
                    // These few may be the peer itself, whose hello is on its way.
                    libc::EMFILE | libc::ENFILE if !self.waiting.is_empty() => break,
                    // accept(2) passes on errors that belong to the caller's connection.
                    libc::EINTR | libc::ECONNABORTED | libc::EPROTO | libc::ENETDOWN => {}
                    libc::EHOSTDOWN | libc::EHOSTUNREACH | libc::ENETUNREACH => {}
                    _ => return Err(error),
                },
            }
        }
        Ok(())
    }

    /// Reads more of a caller's hello, then admits it, keeps it waiting or drops it.
    fn hear(&mut self, mut caller: Caller) {
        let Ok(count) = caller.socket.read(&mut caller.hello[caller.heard..]) else { return };
        caller.heard += count;
        if caller.heard < HELLO_SIZE {
            if self.waiting.len() >= MAX_STRANGERS + self.admitted.len() {
                self.waiting.pop_front();
            }
            return self.waiting.push_back(caller);
        }
        let index = self.invitation.admit(&caller.hello);
        if let Some(place @ None) = index.and_then(|index| self.admitted.get_mut(index)) {
            let _ = caller.socket.tune(caller.address);
            if matches!(caller.socket.write(&[WELCOME]), Ok(1)) {
                *place = Some(caller);
            }
            return;
        }
        let _ = caller.socket.write(&[REFUSED]);
        if !std::mem::replace(&mut self.told_of_strangers, true) {
            let (stranger, here) = (caller.address, self.invitation.address);
            self.host.info(format_args!("Socket: turned away {stranger}, a stranger to {here}"));
        }
    }
}

impl Listener for Listening {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        for _ in 0..self.waiting.len() {
            if let Some(caller) = self.waiting.pop_front() {
                self.hear(caller);
            }
        }
        let address = self.invitation.address;
        self.answer().map_err(|error| Error::io(format_args!("accepting at {address}"), &error))?;
        if !self.is_complete() {
            return Ok(None);
        }
        self.waiting.clear();
        let mut callers = self.admitted.iter_mut().filter_map(Option::take);
        let Some(Caller { socket, address: peer, .. }) = callers.next() else { return Ok(None) };
        let extra = callers.map(|caller| caller.socket).collect();
        Ok(Some(Box::new(Receiving::new(socket, peer, extra, self.invitation.striping)?)))
    }
}
