//! A back end in memory with all that the real ones lack: grouped receives, flushes, and faults.
//! Device `i` has the fault `FAULTS[i]`.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice, thread};

use crate::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    None,
    NoSpeed,
    SameHandle,
    AcceptBlocks,
    LosesLastByte,
    DropsEmpty,
    Reorders,
    ReportsRoom,
    ClearsRoom,
    Overruns,
    IgnoresTags,
    FailsWhenFull,
    FailsToDeregister,
    LosesSentOnClose,
    WritesAfterClose,
    InventsMessages,
    Panics,
}

pub(super) const FAULTS: [Fault; 17] = {
    use Fault::*;
    [
        None,
        NoSpeed,
        SameHandle,
        AcceptBlocks,
        LosesLastByte,
        DropsEmpty,
        Reorders,
        ReportsRoom,
        ClearsRoom,
        Overruns,
        IgnoresTags,
        FailsWhenFull,
        FailsToDeregister,
        LosesSentOnClose,
        WritesAfterClose,
        InventsMessages,
        Panics,
    ]
};

const MAX_REQUESTS: usize = 4;
const FLUSH: Request = Request(u64::MAX);

#[derive(Default)]
struct Pipe {
    connected: bool,
    sender_closed: bool,
    messages: VecDeque<(i32, Vec<u8>)>,
    /// A receive that its closed receiver should have forgotten.
    abandoned: Option<Buffer>,
}

pub(super) struct Mock {
    devices: Vec<Properties>,
    pipes: Mutex<Vec<Arc<Mutex<Pipe>>>>,
}

impl Plugin for Mock {
    const NAME: &'static CStr = c"Mock";

    fn init(_: Host) -> Result<Self> {
        let devices = FAULTS.map(|fault| Properties {
            pci_path: Some("/sys".into()),
            guid: 1,
            port: 2,
            speed_mbps: if fault == Fault::NoSpeed { 0 } else { 3 },
            latency_us: 4.0,
            gpu_memory: true,
            dmabuf: true,
            registration_pins: true,
            registration_is_global: true,
            force_flush: true,
            max_requests: MAX_REQUESTS,
            max_group: 5,
            max_message: 100_000,
            max_connections: 6,
            ..Properties::new(format!("{fault:?}"))
        });
        Ok(Self { devices: devices.into(), pipes: Mutex::default() })
    }
}

impl Net for Mock {
    fn name(&self) -> &str {
        "Mock"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let missing = || Error::new(ErrorKind::InvalidArgument, "no such device");
        let fault = *FAULTS.get(device).ok_or_else(missing)?;
        let (mut pipes, mut handle, pipe) =
            (self.pipes.lock().unwrap(), Handle::default(), Arc::default());
        if fault != Fault::SameHandle {
            handle.0[..8].copy_from_slice(&pipes.len().to_le_bytes());
        }
        pipes.push(Arc::clone(&pipe));
        Ok((handle, Box::new(Opening { pipe, fault })))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        let index = usize::from_le_bytes(*handle.0.first_chunk().unwrap());
        let pipe = self.pipes.lock().unwrap()[index].clone();
        Ok(Box::new(Opening { pipe, fault: FAULTS[device] }))
    }
}

struct Opening {
    pipe: Arc<Mutex<Pipe>>,
    fault: Fault,
}

impl Opening {
    fn end(&self, sends: bool) -> Box<End> {
        let (pipe, fault) = (self.pipe.clone(), self.fault);
        Box::new(End { pipe, fault, sends, posted: VecDeque::new(), flushes: 0 })
    }
}

impl Connector for Opening {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        self.pipe.lock().unwrap().connected = true;
        Ok(Some(self.end(true)))
    }
}

impl Listener for Opening {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        if self.fault == Fault::AcceptBlocks {
            thread::sleep(Duration::from_secs(3600));
        }
        Ok(self.pipe.lock().unwrap().connected.then(|| self.end(false) as _))
    }
}

struct End {
    pipe: Arc<Mutex<Pipe>>,
    fault: Fault,
    sends: bool,
    posted: VecDeque<Vec<Buffer>>,
    flushes: usize,
}

impl End {
    fn post(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        assert!(self.fault != Fault::Panics, "as planted");
        if self.posted.len() < MAX_REQUESTS {
            self.posted.push_back(buffers.to_vec());
            return Ok(Some(Request(0)));
        }
        match self.fault {
            Fault::FailsWhenFull => Err(Error::new(ErrorKind::Internal, "out of requests")),
            _ => Ok(None),
        }
    }

    fn send(&mut self) -> usize {
        let (buffer, mut pipe) = (self.posted.pop_front().unwrap()[0], self.pipe.lock().unwrap());
        // SAFETY: the buffer is lent until now.
        let bytes = unsafe { slice::from_raw_parts(buffer.ptr, buffer.len) }.to_vec();
        if let Some(abandoned) = pipe.abandoned.take() {
            // SAFETY: the one check that meets this fault keeps the memory.
            unsafe { abandoned.ptr.write(0) };
        }
        match self.fault {
            Fault::DropsEmpty if bytes.is_empty() => {}
            Fault::Reorders if pipe.messages.iter().all(|it| it.1.len() == bytes.len()) => {
                pipe.messages.push_front((buffer.tag, bytes))
            }
            _ => pipe.messages.push_back((buffer.tag, bytes)),
        }
        buffer.len
    }

    fn deliver(&self, bytes: &[u8], buffer: Buffer) -> Result<usize> {
        let too_long = bytes.len() > buffer.len;
        let count = match self.fault {
            Fault::LosesLastByte if bytes.len() > 60_000 => bytes.len() - 1,
            _ if too_long && self.fault != Fault::Overruns => 0,
            _ => bytes.len(),
        };
        // SAFETY: the buffer is lent, and the checks leave room after it for an overrun.
        unsafe {
            if self.fault == Fault::ClearsRoom {
                buffer.ptr.write_bytes(0, buffer.len);
            }
            ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.ptr, count);
        }
        if too_long {
            return Err(Error::new(ErrorKind::Truncated, "too long"));
        }
        Ok(if self.fault == Fault::ReportsRoom { buffer.len } else { bytes.len() })
    }
}

thread_local!(pub(super) static DEREGISTERED: std::cell::RefCell<Vec<Region>> = Default::default());

impl Drop for End {
    fn drop(&mut self) {
        let mut pipe = self.pipe.lock().unwrap();
        pipe.sender_closed |= self.sends;
        match (self.fault, self.sends) {
            (Fault::LosesSentOnClose, true) => pipe.messages.clear(),
            (Fault::WritesAfterClose, false) => {
                pipe.abandoned = self.posted.front().map(|it| it[0])
            }
            _ => {}
        }
    }
}

impl Connection for End {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        Ok(Region(match memory.kind {
            MemoryKind::Host => 1,
            MemoryKind::Gpu => 2,
            MemoryKind::DmaBuf { fd, offset } => fd as u64 + offset,
        }))
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        DEREGISTERED.with_borrow_mut(|all| all.push(region));
        match self.fault {
            Fault::FailsToDeregister => Err(Error::new(ErrorKind::System, "still pinned")),
            _ => Ok(()),
        }
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        if request == FLUSH {
            // A flush takes two tests.
            self.flushes += 1;
            return Ok(self.flushes.is_multiple_of(2).then_some(0));
        }
        if self.sends {
            return Ok(Some(self.send()));
        }
        let mut size = [0];
        Ok(self.test_group(request, &mut size)?.then_some(size[0]))
    }
}

impl Sender for End {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        self.post(&[buffer])
    }
}

impl Receiver for End {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        self.post(&[buffer])
    }

    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        Ok((buffer.region == Region(2)).then_some(FLUSH))
    }

    unsafe fn irecv_group(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        self.post(buffers)
    }

    fn test_group(&mut self, _: Request, sizes: &mut [usize]) -> Result<bool> {
        let mut pipe = self.pipe.lock().unwrap();
        if pipe.messages.len() < self.posted[0].len() {
            return match (pipe.sender_closed, self.fault) {
                (false, _) => Ok(false),
                (true, Fault::InventsMessages) => Ok(self.posted.pop_front().is_some()),
                (true, _) => Err(Error::new(ErrorKind::Closed, "the sender has gone")),
            };
        }
        let buffers = self.posted.pop_front().unwrap();
        for (turn, (tag, bytes)) in pipe.messages.drain(..buffers.len()).enumerate() {
            let tagged = buffers.iter().position(|buffer| buffer.tag == tag).unwrap();
            let index = if self.fault == Fault::IgnoresTags { turn } else { tagged };
            sizes[index] = self.deliver(&bytes, buffers[index])?;
        }
        Ok(true)
    }
}
