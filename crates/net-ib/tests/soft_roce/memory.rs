//! Registration, its limits, and flushes.

use ferrule_net::{Buffer, ErrorKind, Memory, MemoryKind, Region};

use crate::machine::{Undo, assert_says, dist, outcome, program, shell, wait};
use crate::rig::{PLUGIN, connect, start};

const PAGE: usize = 4096;

/// New pages full of `byte`, at `place` unless that is null.
fn map(place: *mut u8, len: usize, byte: u8) -> *mut u8 {
    let fixed = if place.is_null() { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
    // SAFETY: `place` is null or was mapped here.
    unsafe {
        let pages = libc::mmap(place.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        assert_ne!(pages, libc::MAP_FAILED);
        pages.write_bytes(byte, len);
        pages.cast()
    }
}

/// The registrations of this length that the kernel has on `rxe1`.
fn pinned(len: usize) -> usize {
    shell("rdma resource show mr dev rxe1").matches(&format!(" mrlen {len} ")).count()
}

#[test]
fn connections_share_a_registration_until_the_last_lets_go() {
    let (net, _) = start(&[]);
    let [mut first, mut second] = [(); 2].map(|()| connect(&*net, &*net).unwrap());
    let (len, memory) = (37 * PAGE, map(std::ptr::null_mut(), 37 * PAGE, 0));
    // SAFETY: the pages stay.
    let whole = unsafe {
        let whole = first.receiver.register(Memory::host(memory, len)).unwrap();
        second.receiver.register(Memory::host(memory, len)).unwrap();
        whole
    };
    assert_eq!(pinned(len), 1);
    // A region is good for the device's other connections too.
    let [from, _] = second.buffers(100, 7);
    second.transfer([from, Buffer::new(memory, 100, whole)]).unwrap();

    first.receiver.deregister(whole).unwrap();
    assert_eq!(first.receiver.deregister(whole).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(pinned(len), 1);
    drop(second);
    assert_eq!(pinned(len), 0);
}

#[test]
fn new_pages_at_an_address_that_was_deregistered_get_the_data() {
    let (net, _) = start(&[]);
    let mut pair = connect(&*net, &*net).unwrap();
    let memory = map(std::ptr::null_mut(), 2 * PAGE, 0);
    // SAFETY: each range stays mapped while it is registered.
    let into = unsafe {
        let both = pair.receiver.register(Memory::host(memory, 2 * PAGE)).unwrap();
        // This keeps the first registration alive, with the old second page in it.
        pair.receiver.register(Memory::host(memory, PAGE)).unwrap();
        pair.receiver.deregister(both).unwrap();
        let second = map(memory.add(PAGE), PAGE, 0);
        Buffer::new(second, PAGE, pair.receiver.register(Memory::host(second, PAGE)).unwrap())
    };
    let [from, _] = pair.buffers(PAGE, 7);
    pair.transfer([from, into]).unwrap();
}

#[test]
fn constants_can_be_sent_and_memory_that_is_not_registered_cannot() {
    static TEXT: &[u8] = b"this lies in a page that cannot be written";
    let (net, _) = start(&[]);
    let mut pair = connect(&*net, &*net).unwrap();
    let [_, into] = pair.buffers(100, 0);
    // SAFETY: the text stays.
    unsafe {
        let refused = pair.sender.isend(Buffer::new(TEXT.as_ptr(), TEXT.len(), Region::NONE));
        assert_says(refused.unwrap_err(), &["not within a registered region"]);
        let region = pair.sender.register(Memory::host(TEXT.as_ptr(), TEXT.len())).unwrap();
        pair.transfer([Buffer::new(TEXT.as_ptr(), TEXT.len(), region), into]).unwrap();
    }
}

#[test]
fn a_low_memlock_limit_names_ulimit() {
    // Root is not held to the limit unless it gives that up.
    let mut check = program("setpriv");
    check.args(["--bounding-set=-ipc_lock,-sys_resource", "prlimit", "--memlock=65536"]);
    check.arg(dist("bin/ferrule")).args(["plugin", "check"]).arg(dist(PLUGIN));
    let (passed, report) = outcome(check.args(["--abi", "ferrule", "--only", "huge-message"]));
    assert!(!passed);
    assert_says(report, &["on rxe0:1", "limited to 64 KiB", "`ulimit -l unlimited`"]);
}

/// With no GPU, ordinary pages stand in for its memory, as the module would present it.
#[test]
fn gpu_memory_needs_a_way_to_be_pinned_and_is_flushed_by_a_read() {
    let pages = map(std::ptr::null_mut(), PAGE, 0);
    let memory = Memory { ptr: pages, len: PAGE, kind: MemoryKind::Gpu };
    let (net, _) = start(&[]);
    assert!(!net.devices()[0].gpu_memory && !net.devices()[0].dmabuf);
    // SAFETY: the pages stay.
    let refused = unsafe { connect(&*net, &*net).unwrap().receiver.register(memory) };
    assert_says(refused.unwrap_err(), &["load nvidia-peermem"]);

    let _unload = Undo("umount /sys/module");
    shell("mount -t tmpfs tmpfs /sys/module; mkdir /sys/module/nvidia_peermem");
    let (net, _) = start(&[]);
    assert!(net.devices()[0].gpu_memory);
    let mut pair = connect(&*net, &*net).unwrap();
    // SAFETY: likewise.
    let into = Buffer::new(pages, PAGE, unsafe { pair.receiver.register(memory) }.unwrap());
    for byte in 0..150 {
        let [from, _] = pair.buffers(10, byte);
        pair.transfer([from, into]).unwrap();
        // SAFETY: the buffer is registered.
        let flushes = [(); 2].map(|()| unsafe { pair.receiver.iflush(into) }.unwrap().unwrap());
        for flush in flushes {
            wait(|| pair.receiver.test(flush).unwrap());
        }
    }
}
