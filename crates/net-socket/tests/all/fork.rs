use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrule_net::ErrorKind;

use super::*;

#[test]
fn a_child_neither_keeps_nor_harms_its_parents_connections_and_starts_afresh() {
    for settings in [&[], STRIPED] {
        let mut ends = pair(settings);
        let (mut to_child, mut to_parent) = UnixStream::pair().unwrap();
        // SAFETY: the child runs the closure below, under an alarm, and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: no memory is involved.
            unsafe { libc::alarm(60) };
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                // These take over the numbers of the inherited descriptors.
                let mut fresh = pair(&[]);
                let error = receive(&mut *ends.1, 8).unwrap_err();
                assert!(error.message().contains("parent of this fork"));
                let (_kept, dropped) = ends;
                drop(dropped);
                assert_carries(&mut fresh);
                to_parent.write_all(b"!").unwrap();
                to_parent.read_exact(&mut [0]).unwrap();
            }));
            // SAFETY: ends only the child.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        drop(to_parent);
        to_child.read_exact(&mut [0]).expect("the child failed");
        assert_carries(&mut ends);
        let (sender, mut receiver) = ends;
        drop(sender);
        assert_eq!(receive(&mut *receiver, 8).unwrap_err().kind(), ErrorKind::Closed);

        // The child was alive, and held its copy of the sender, all along.
        to_child.write_all(b"!").unwrap();
        let mut status = -1;
        // SAFETY: `status` is a valid place.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
    }
}
