//! A program written for cudarc's `nccl` module. It uses the `result` layer, since the safe one
//! takes only GPU memory. cudarc searches `LD_LIBRARY_PATH`, so this runs as a process of its own.

use cudarc::nccl::result as nccl;
use cudarc::nccl::sys::ncclDataType_t::ncclInt32;
use cudarc::nccl::sys::ncclRedOp_t::{ncclMax, ncclSum};
use cudarc::nccl::sys::{ncclResult_t, ncclUniqueId};
use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::{fs, thread};

/// Makes the test program run [`main`] instead of the tests.
pub(crate) const ARGUMENT: &str = "--be-cudarc-client";
pub(crate) const RANKS: i32 = 3;

pub(crate) fn main() {
    assert_eq!(nccl::get_nccl_version().unwrap(), 23207);
    let id = nccl::get_uniqueid().unwrap();
    thread::scope(|scope| {
        for rank in 0..RANKS {
            scope.spawn(move || run_rank(id, rank).unwrap_or_else(|error| panic!("{:?}", error.0)));
        }
    });
}

fn run_rank(id: ncclUniqueId, rank: i32) -> Result<(), nccl::NcclError> {
    const COUNT: usize = 30_000;
    let input: Vec<i32> = (0..COUNT as i32).map(|index| index * (rank + 1)).collect();
    let (mut sum, mut largest) = (vec![0; COUNT], vec![0; COUNT / 3]);
    let (mut gathered, mut from_left) = ([0; 3], -1);
    let (mut comm, stream) = (null_mut(), null_mut());
    let (from, own) = (input.as_ptr().cast(), (&raw const rank).cast());

    // SAFETY: each buffer holds what its call's count asks for, and is left alone until that call
    // or its group ends, when a host rank's work is done.
    unsafe {
        nccl::comm_init_rank(&mut comm, RANKS, id, rank)?;
        assert_eq!((nccl::comm_user_rank(comm)?, nccl::comm_count(comm)?), (rank, RANKS));
        nccl::all_reduce(from, sum.as_mut_ptr().cast(), COUNT, ncclInt32, ncclSum, comm, stream)?;
        let to = largest.as_mut_ptr().cast();
        nccl::reduce_scatter(from, to, COUNT / 3, ncclInt32, ncclMax, comm, stream)?;
        nccl::all_gather(own, gathered.as_mut_ptr().cast(), 1, ncclInt32, comm, stream)?;
        nccl::group_start()?;
        nccl::send(own, 1, ncclInt32, (rank + 1) % RANKS, comm, stream)?;
        nccl::recv((&raw mut from_left).cast(), 1, ncclInt32, (rank + 2) % RANKS, comm, stream)?;
        nccl::group_end()?;
        let refusal = nccl::send(own, 1, ncclInt32, RANKS, comm, stream).err();
        assert_eq!(refusal.map(|error| error.0), Some(ncclResult_t::ncclInvalidArgument));
        nccl::comm_destroy(comm)?;
    }

    assert!((0..).zip(sum).all(|(index, value)| value == index * 6));
    assert!((rank * COUNT as i32 / 3..).zip(largest).all(|(index, value)| value == index * 3));
    assert_eq!((gathered, from_left), ([0, 1, 2], (rank + 2) % RANKS));

    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    for library in files.filter(|file| file.contains("/libnccl.so")).collect::<BTreeSet<_>>() {
        println!("answered by {library}");
    }
    Ok(())
}
