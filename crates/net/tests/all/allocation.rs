use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ferrule_net::{Abi, Buffer, Region, load, load_through};

use super::*;

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the same arguments.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the same arguments.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A loaded library has its own allocator, so for those this sees the host's side only.
#[test]
fn requests_allocate_nothing() {
    let _turn = c_logger();
    for net in [
        ferrule_net_socket::init(host(&[])),
        load(built("socket"), &host(&[])),
        load_through(built("example"), Abi::Nccl(12), &host(&[])),
    ] {
        let (outbox, mut inbox) = ([7; 100], [0; 100]);
        let from = Buffer::new(outbox.as_ptr(), 100, Region::NONE);
        let into = Buffer::new(inbox.as_mut_ptr(), 100, Region::NONE);
        let (mut sender, mut receiver) = pair(&*net.unwrap());
        let before = ALLOCATIONS.get();
        for _ in 0..100 {
            // SAFETY: the buffers outlive the ends, and these back ends pin nothing.
            let (send, receive) = unsafe { (sender.isend(from), receiver.irecv(into)) };
            let (send, receive) = (send.unwrap().unwrap(), receive.unwrap().unwrap());
            wait(|| sender.test(send)).unwrap();
            wait(|| receiver.test(receive)).unwrap();
        }
        assert_eq!((ALLOCATIONS.get(), inbox), (before, outbox));
    }
}
