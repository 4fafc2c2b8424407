//! The machine's NICs, as the network plugin `sim`: TCP underneath, but with access to GPU memory.
//!
//! As RDMA does, it refuses a buffer outside its registration. What it receives into a GPU stays
//! unseen there until a flush has ended.

use crate::driver::{Call, with_driver};
use crate::machine::Machine;
use crate::memory::{Physical, Region as Mapped};
use crate::settings::Settings;
use ferrule_net::{
    Buffer, Connection, Connector, Error, ErrorKind, Handle, Host, Listener, Memory, MemoryKind,
    Net, Plugin, Properties, Receiver, Region, Request, Result, Sender,
};
use ferrule_net_socket::Tcp;
use std::collections::{HashMap, VecDeque};
use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

ferrule_net::export_plugin!(Nics);

const FLUSH: Request = Request(u64::MAX);

struct Nics {
    tcp: Tcp,
    devices: Vec<Properties>,
    ports: Vec<Arc<Port>>,
}

struct Port {
    number: usize,
    /// The messages that it will send from GPU memory. At 0 it sends and connects no more.
    life: AtomicU64,
    is_silent: bool,
}

impl Port {
    fn check(&self) -> Result<()> {
        match self.life.load(Relaxed) {
            0 => Err(Error::new(ErrorKind::System, format!("port {} is down", self.number))),
            _ => Ok(()),
        }
    }

    fn count(&self, memory: &Physical, verb: &'static str, bytes: usize) {
        let key = (self.number, memory.gpu, verb);
        with_driver(|driver| *driver.system.counters.dma.entry(key).or_default() += bytes as u64);
    }
}

fn refusal(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidArgument, why.to_string())
}

fn reported(error: crate::error::Error) -> Error {
    error.print();
    refusal("the simulator refuses")
}

impl Plugin for Nics {
    const NAME: &'static CStr = c"Sim";

    fn init(host: Host) -> Result<Self> {
        let settings = Settings::from_environment().map_err(reported)?;
        let described = Machine::new(&settings).map_err(reported)?.ports;
        let mut devices = Vec::from_iter(described.iter().map(|port| Properties::new(&port.name)));
        if devices.is_empty() {
            devices.push(Properties::new("sim0"));
        }
        let mut ports = Vec::new();
        for (number, device) in devices.iter_mut().enumerate() {
            (device.gpu_memory, device.dmabuf, device.registration_pins) = (true, true, true);
            device.guid = number as u64;
            let fault = settings.nic_fault.filter(|(port, _)| *port == number);
            let life = fault.map_or(u64::MAX, |(_, messages)| messages).into();
            ports.push(Arc::new(Port { number, life, is_silent: settings.nic_silent }));
        }
        Ok(Self { tcp: Tcp::init(host)?, devices, ports })
    }
}

impl Nics {
    fn port(&self, device: usize) -> Result<Arc<Port>> {
        let port = self.ports.get(device).ok_or_else(|| refusal(format!("no device {device}")))?;
        port.check().map(|()| port.clone())
    }
}

impl Net for Nics {
    fn name(&self) -> &str {
        "Sim"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)> {
        let (port, (handle, listener)) = (self.port(device)?, self.tcp.listen(0)?);
        Ok((handle, Box::new(Opening(port, listener))))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>> {
        Ok(Box::new(Opening(self.port(device)?, self.tcp.connect(0, handle)?)))
    }
}

struct Opening<T>(Arc<Port>, T);

impl Listener for Opening<Box<dyn Listener>> {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        Ok(self.1.accept()?.map(|tcp| Box::new(End::new(&self.0, tcp)) as _))
    }
}

impl Connector for Opening<Box<dyn Connector>> {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        Ok(self.1.poll()?.map(|tcp| Box::new(End::new(&self.0, tcp)) as _))
    }
}

struct Registered {
    start: usize,
    len: usize,
    /// The device memory, and where in it the registration starts.
    device: Option<(Arc<Physical>, usize)>,
}

/// A message for GPU memory, still in the NIC.
struct Held {
    request: Request,
    data: Vec<u8>,
    place: (Arc<Physical>, usize),
}

struct End<T: ?Sized> {
    /// First, so that it is closed before its buffers go.
    tcp: Box<T>,
    port: Arc<Port>,
    regions: HashMap<Region, Registered>,
    registrations: u64,
    posted: VecDeque<Held>,
    unflushed: Vec<Held>,
}

impl<T: ?Sized> End<T> {
    fn new(port: &Arc<Port>, tcp: Box<T>) -> Self {
        let (regions, posted, unflushed) = Default::default();
        Self { tcp, port: port.clone(), regions, registrations: 0, posted, unflushed }
    }

    /// The device memory of `buffer` and its offset there, unless it is the host's.
    fn locate(&self, buffer: Buffer) -> Result<Option<(Arc<Physical>, usize)>> {
        if buffer.len == 0 {
            return Ok(None);
        }
        let outside = || refusal(format!("{buffer:?} is outside its registration"));
        let region = self.regions.get(&buffer.region).ok_or_else(outside)?;
        let offset = buffer.ptr.addr().checked_sub(region.start);
        let offset =
            offset.filter(|offset| offset + buffer.len <= region.len).ok_or_else(outside)?;
        Ok(region.device.clone().map(|(memory, start)| (memory, start + offset)))
    }
}

fn pin(memory: Memory) -> Result<(Arc<Physical>, usize)> {
    let name = if memory.kind == MemoryKind::Gpu { "nicRegister" } else { "nicRegisterDmaBuf" };
    let (call, start) = (Call::enter(name, false).map_err(reported)?, memory.ptr.addr() as u64);
    let holds = |region: &&Mapped| start + memory.len as u64 <= region.end();
    let region = call.system.memory.find(start).filter(holds);
    let found = region.and_then(|region| Some((region.for_nics()?, start - region.start)));
    let (physical, at) = found.ok_or_else(|| refusal("no NIC can reach this memory"))?;
    if let MemoryKind::DmaBuf { fd, offset } = memory.kind {
        let inode = std::fs::metadata(format!("/proc/self/fd/{fd}")).map_err(refusal)?.ino();
        if (inode, offset) != (physical.inode, at) {
            return Err(refusal("the dma-buf and its offset are not those of the address"));
        }
    }
    Ok((physical.clone(), at as usize))
}

impl<T: Connection + ?Sized> Connection for End<T> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        let device = (memory.kind != MemoryKind::Host).then(|| pin(memory)).transpose()?;
        self.registrations += 1;
        let (region, start) = (Region(self.registrations), memory.ptr.addr());
        self.regions.insert(region, Registered { start, len: memory.len, device });
        Ok(region)
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        self.regions.remove(&region).map(drop).ok_or_else(|| refusal("no such registration"))
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        if request == FLUSH {
            for Held { data, place: (memory, offset), .. } in self.unflushed.drain(..) {
                let place = (memory.mapping.address + offset) as *mut u8;
                // SAFETY: the buffer was found to lie in that memory.
                unsafe { data.as_ptr().copy_to_nonoverlapping(place, data.len()) };
                self.port.count(&memory, "write", data.len());
            }
            return Ok(Some(0));
        }
        let done = self.tcp.test(request)?;
        if let Some(bytes) = done
            && self.posted.front().is_some_and(|held| held.request == request)
        {
            self.posted[0].data.truncate(bytes);
            self.unflushed.extend(self.posted.pop_front());
        }
        Ok(done)
    }
}

impl Sender for End<dyn Sender> {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        match self.port.check() {
            Err(_) if self.port.is_silent => return Ok(None),
            state => state?,
        }
        let place = self.locate(buffer)?;
        let on_device = |(memory, at): &(Arc<Physical>, _)| (memory.mapping.address + at) as _;
        let ptr = place.as_ref().map_or(buffer.ptr, on_device);
        // SAFETY: it is the caller's buffer, where the simulator keeps it.
        let request = unsafe { self.tcp.isend(Buffer { ptr, region: Region::NONE, ..buffer }) }?;
        if let (Some(_), Some((memory, _))) = (request, place) {
            self.port.count(&memory, "read", buffer.len);
            let _ = self.port.life.fetch_update(Relaxed, Relaxed, |life| life.checked_sub(1));
        }
        Ok(request)
    }
}

impl Receiver for End<dyn Receiver> {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        let place = self.locate(buffer)?;
        let mut data = vec![0; if place.is_some() { buffer.len } else { 0 }];
        let ptr = if place.is_some() { data.as_mut_ptr() } else { buffer.ptr };
        // SAFETY: it is the caller's buffer, or one that is kept until the request is done.
        let request = unsafe { self.tcp.irecv(Buffer { ptr, region: Region::NONE, ..buffer }) }?;
        self.posted.extend(request.zip(place).map(|(request, place)| Held {
            request,
            data,
            place,
        }));
        Ok(request)
    }

    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        Ok(self.locate(buffer)?.map(|_| FLUSH))
    }
}
