//! A whole network plugin, over Unix sockets: it reaches processes on the same host. Copy it and
//! put your own network in place of the socket. `docs/plugins.md` walks through it.
//!
//! A connection starts with the token. After that, a message is its length and then its bytes.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::slice;

use ferrule_net::{
    Buffer, Connection, Connector, Error, ErrorKind, Handle, Host, Listener, Net, Plugin,
    Properties, Receiver, Request, Result, Sender, Token,
};

ferrule_net::export_plugin!(Example);

const MAX_REQUESTS: usize = 32;
const MAX_STRANGERS: usize = 16;

struct Example {
    devices: [Properties; 1],
}

impl Plugin for Example {
    const NAME: &'static CStr = c"Example";

    fn init(host: Host) -> Result<Self> {
        let mut device = Properties::new(host.setting("EXAMPLE_DEVICE").unwrap_or("unix".into()));
        device.max_requests = MAX_REQUESTS;
        host.info(format_args!("Example: using {}", device.name));
        Ok(Self { devices: [device] })
    }
}

/// A handle is the token, then a random name for the socket, which anyone on the host can see.
fn address(device: usize, handle: &Handle) -> Result<SocketAddr> {
    if device != 0 {
        return Err(Error::new(ErrorKind::InvalidArgument, format!("no device {device}")));
    }
    SocketAddr::from_abstract_name(&handle.0[Token::SIZE..2 * Token::SIZE]).map_err(failed)
}

fn failed(error: io::Error) -> Error {
    Error::io("Unix socket", &error)
}

impl Net for Example {
    fn name(&self) -> &str {
        "Example"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let (token, name, mut handle) = (Token::random()?, Token::random()?, Handle::default());
        handle.0[..2 * Token::SIZE].copy_from_slice(&[token.0, name.0].concat());
        let socket = UnixListener::bind_addr(&address(device, &handle)?).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        Ok((handle, Box::new(Listening { socket, token, callers: VecDeque::new() })))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        // A Unix socket connects, and takes a few bytes, without waiting for the listener. A real
        // network would only begin here, and carry on in `poll`.
        let mut socket = UnixStream::connect_addr(&address(device, handle)?).map_err(failed)?;
        socket.write_all(&handle.0[..Token::SIZE]).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        Ok(Box::new(Connected(Some(socket))))
    }
}

struct Connected(Option<UnixStream>);

impl Connector for Connected {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        Ok(self.0.take().map(|socket| Box::new(End::new(socket, true)) as _))
    }
}

struct Listening {
    socket: UnixListener,
    token: Token,
    /// Callers that have said nothing yet. A silent one must not hold up the rest.
    callers: VecDeque<UnixStream>,
}

impl Listener for Listening {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        if let Some((caller, _)) = ready(self.socket.accept())? {
            caller.set_nonblocking(true).map_err(failed)?;
            self.callers.truncate(MAX_STRANGERS);
            self.callers.push_front(caller);
        }
        for _ in 0..self.callers.len() {
            let Some(mut caller) = self.callers.pop_front() else { break };
            let mut token = [0; Token::SIZE];
            match ready(caller.read(&mut token)) {
                Ok(None) => self.callers.push_back(caller),
                Ok(Some(count)) if self.token.matches(&token[..count]) => {
                    return Ok(Some(Box::new(End::new(caller, false))));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

/// `None` if the call would have had to wait.
fn ready<T>(result: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::{Interrupted, WouldBlock};
    match result {
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
        result => result.map(Some).map_err(failed),
    }
}

/// Either end of a connection. Requests are tested in order, so only the oldest is ever worked on.
struct End {
    socket: UnixStream,
    sends: bool,
    queue: VecDeque<Buffer>,
    /// The oldest request's length as it is on the wire, and how much of that and its bytes has moved.
    header: [u8; 8],
    moved: usize,
}

impl End {
    fn new(socket: UnixStream, sends: bool) -> Self {
        Self {
            socket,
            sends,
            queue: VecDeque::with_capacity(MAX_REQUESTS),
            header: [0; 8],
            moved: 0,
        }
    }

    fn post(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        if self.queue.len() == MAX_REQUESTS {
            return Ok(None);
        }
        self.queue.push_back(buffer);
        // The number is ours to choose, and we need none.
        Ok(Some(Request(0)))
    }
}

impl Connection for End {
    fn test(&mut self, _oldest: Request) -> Result<Option<usize>> {
        let Some(&buffer) = self.queue.front() else {
            return Err(Error::new(ErrorKind::InvalidArgument, "no request is in flight"));
        };
        if self.sends {
            self.header = (buffer.len as u64).to_le_bytes();
        }
        loop {
            let size = u64::from_le_bytes(self.header) as usize;
            let (next, left) = match self.moved.checked_sub(8) {
                None => (self.header[self.moved..].as_mut_ptr(), 8 - self.moved),
                Some(_) if size > buffer.len => {
                    let message = format!("{size} bytes came for a receive of {}", buffer.len);
                    return Err(Error::new(ErrorKind::Truncated, message));
                }
                Some(done) if done < size => (buffer.ptr.wrapping_add(done), size - done),
                Some(_) => {
                    self.queue.pop_front();
                    self.moved = 0;
                    return Ok(Some(size));
                }
            };
            let result = if self.sends {
                // SAFETY: the bytes are in the header, or in a buffer lent to us to read.
                self.socket.write(unsafe { slice::from_raw_parts(next, left) })
            } else {
                // SAFETY: the bytes are in the header, or in a buffer lent to us to write.
                self.socket.read(unsafe { slice::from_raw_parts_mut(next, left) })
            };
            match ready(result)? {
                None => return Ok(None),
                Some(0) => return Err(Error::new(ErrorKind::Closed, "the peer has closed")),
                Some(count) => self.moved += count,
            }
        }
    }
}

impl Sender for End {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        self.post(buffer)
    }
}

impl Receiver for End {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        self.post(buffer)
    }
}
