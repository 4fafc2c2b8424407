//! Where memory comes from and what becomes of it, seen through the simulator's counters.

use crate::counting::allocations;
use crate::harness::is_simulated;
use cudarc::driver::sys as cu;
use ferrule::raw::{self, Handle, Kind, Request};
use ferrule::{Config, DataType, Device};
use ferrule_base::Collective;
use ferrule_cuda::{Buffer, Context, Driver, Stream};
use std::ffi::{CStr, c_char};
use std::time::{Duration, Instant};

const BYTES: usize = 64 << 10;
const GRANULE: usize = 2 << 20;

fn counter(name: &CStr) -> u64 {
    type Read = unsafe extern "C" fn(*const c_char, *mut u64) -> u32;
    let mut value = 0;
    // SAFETY: that is the simulator's signature.
    unsafe { cu::culib().get::<Read>(b"ferruleSimCounter").unwrap()(name.as_ptr(), &mut value) };
    value
}

#[track_caller]
fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came to hold");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn on(gpu: u32) -> Config {
    Config::default().device(Device::Cuda(gpu)).setting("NCCL_PROTO", "Simple")
}

/// Two ranks on two GPUs, of which the first broadcasts.
struct Pair {
    handles: Vec<Handle>,
    contexts: [Context; 2],
    streams: [Stream; 2],
    received: Buffer,
}

impl Pair {
    fn new() -> Self {
        let (driver, id) = (Driver::load(None).unwrap().unwrap(), on(0).unique_id().unwrap());
        let contexts = [0, 1].map(|gpu| driver.device(gpu).unwrap().primary_context().unwrap());
        contexts[0].make_current().unwrap();
        let join = |rank: u32| Handle::join(&[id], rank.into(), 2, &on(rank)).unwrap();
        let handles = vec![join(0), join(1)];
        Handle::finish_init(&handles).unwrap();
        let streams = contexts.each_ref().map(|context| Stream::new(context).unwrap());
        Self { handles, contexts, streams, received: Buffer::new(&contexts[1], BYTES).unwrap() }
    }

    fn launch(&self, from: u64) {
        raw::group_start();
        for (rank, address) in [from, self.received.address()].into_iter().enumerate() {
            let (kind, buffer) = (Kind::Collective(Collective::Broadcast), address as *mut u8);
            let mut request = Request::new(kind, buffer, buffer, BYTES, DataType::Uint8);
            request.stream.handle = self.streams[rank].handle().raw();
            // SAFETY: the buffers outlive the kernels.
            unsafe { self.handles[rank].submit(&request) }.unwrap();
        }
        raw::group_end().unwrap();
    }

    /// Broadcasts bytes of `value`, and says whether they were read in place rather than staged.
    fn broadcast(&self, from: u64, value: u8) -> bool {
        let stream = self.streams[0].handle().raw() as cu::CUstream;
        // SAFETY: the range is mapped.
        unsafe { cu::cuMemsetD8Async(from, value, BYTES, stream) }.result().unwrap();
        let traffic = || [c"peer.load.bytes", c"peer.store.bytes"].map(counter);
        let (before, mut found) = (traffic(), vec![0; BYTES]);
        self.launch(from);
        self.received.read(0, &mut found, &self.streams[1]).unwrap();
        self.streams[0].synchronize().unwrap();
        assert!(found.iter().all(|byte| *byte == value), "{value} arrived as {}", found[0]);
        let after = traffic();
        after[0] - before[0] == BYTES as u64 && after[1] - before[1] < BYTES as u64 / 16
    }
}

#[test]
fn the_librarys_own_allocations_are_read_in_place_until_they_are_freed() {
    if !is_simulated(&[]) {
        return;
    }
    let before = raw::allocate(BYTES, &on(0)).unwrap();
    let pair = Pair::new();
    for memory in [before, raw::allocate(BYTES, &on(0)).unwrap()] {
        until(|| pair.broadcast(memory as u64, 1));
        let unmapped = counter(c"calls.cuMemUnmap");
        // SAFETY: its last call has ended.
        unsafe { raw::free(memory) }.unwrap();
        until(|| counter(c"calls.cuMemUnmap") == unmapped + 2);
    }
}

/// Maps new memory at `address`, as an allocator that grows its segments does.
fn map(address: u64) {
    let location =
        cu::CUmemLocation { type_: cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let flags = cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    // SAFETY: zeros are valid properties, the pointers are to locals, and the range is reserved.
    unsafe {
        let (mut memory, mut properties) = (0, std::mem::zeroed::<cu::CUmemAllocationProp>());
        properties.type_ = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes =
            cu::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        properties.location = location;
        cu::cuMemCreate(&mut memory, GRANULE, &properties, 0).result().unwrap();
        cu::cuMemMap(address, GRANULE, 0, memory, 0).result().unwrap();
        cu::cuMemRelease(memory).result().unwrap();
        let access = cu::CUmemAccessDesc { location, flags };
        cu::cuMemSetAccess(address, GRANULE, &access, 1).result().unwrap();
    }
}

#[test]
fn a_registration_does_not_outlive_the_memory_behind_it() {
    if !is_simulated(&[]) {
        return;
    }
    let (pair, mut start) = (Pair::new(), 0);
    // SAFETY: the pointer is to a local.
    unsafe { cu::cuMemAddressReserve(&mut start, 2 * GRANULE, 0, 0, 0) }.result().unwrap();
    let second = start + GRANULE as u64;
    [start, second].into_iter().for_each(map);
    let register = || {
        let number = pair.handles[0].register(start as usize + 256, 2 * GRANULE - 256).unwrap();
        until(|| pair.handles[0].readers(number).unwrap() == 1);
        number
    };
    let (first, twice) = (register(), register());
    pair.handles[0].deregister(first).unwrap();
    assert!(pair.broadcast(start + 256, 1) && pair.broadcast(second + 512, 2));

    // SAFETY: its last call has ended.
    unsafe { cu::cuMemUnmap(second, GRANULE) }.result().unwrap();
    map(second);
    assert!(!pair.broadcast(second + 512, 3));
    let again = register();
    pair.handles[0].deregister(twice).unwrap();
    assert!(pair.broadcast(second + 512, 4));
    pair.handles[0].deregister(again).unwrap();
    assert!(!pair.broadcast(second + 512, 5));

    // Memory that is no GPU's is accepted too.
    let number = pair.handles[0].register((&raw const start).addr(), 8).unwrap();
    pair.handles[0].deregister(number).unwrap();
}

#[test]
fn a_gpus_pool_serves_the_next_communicator_and_goes_with_the_last() {
    if !is_simulated(&[]) {
        return;
    }
    let first = Pair::new();
    let (held, context) = (first.handles[0].properties().unwrap().gpu_bytes, first.contexts[0]);
    let (made, (free, total)) = (counter(c"calls.cuMemCreate"), context.memory().unwrap());
    assert!(held <= (total - free) as u64 && total - free < 32 << 20, "{held}, {free} of {total}");
    first.handles.iter().for_each(Handle::abort);

    let second = Pair::new();
    assert_eq!(counter(c"calls.cuMemCreate"), made);
    let source = Buffer::new(&context, BYTES).unwrap();
    second.broadcast(source.address(), 1);
    second.handles.iter().for_each(Handle::destroy);
    drop(source);
    until(|| context.memory().unwrap().0 == total);
}

#[test]
fn a_repeated_call_allocates_nothing() {
    if !is_simulated(&[]) {
        return;
    }
    let (pair, memory) = (Pair::new(), raw::allocate(BYTES, &on(0)).unwrap() as u64);
    until(|| pair.broadcast(memory, 1));
    assert_eq!(allocations(|| (0..3).for_each(|_| pair.launch(memory))), 0);
    pair.handles.iter().for_each(Handle::destroy);
}
