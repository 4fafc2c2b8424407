//! Unique ids, and the calls that make communicators.

use crate::boundary::{Out, Place, bad_argument, exports, given, given_array};
use crate::config::CommConfig;
use crate::handles::Comm;
use ferrule::raw::{self, Handle, Status};
use ferrule::{Config, Device, Result, UniqueId};
use std::ffi::c_int;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

/// `NCCL_SPLIT_NOCOLOR`.
const NO_COLOR: c_int = -1;
/// `NCCL_SHRINK_ABORT`.
const SHRINK_ABORT: c_int = 1;

/// Hands out the ranks that `start` begins, before their init is seen through, so that another
/// thread can abort it. After an error the places hold NULL.
fn create(places: &[Place<Comm>], start: impl FnOnce() -> Result<Vec<Handle>>) -> Result<Status> {
    let mut comms = Vec::new();
    places.iter().for_each(|place| place.set(Comm::NULL));
    let created = start().and_then(|ranks| {
        for (place, rank) in places.iter().zip(&ranks) {
            comms.push(Comm::new(rank.clone())?);
            place.set(comms[comms.len() - 1]);
        }
        Handle::finish_init(&ranks)
    });
    created.inspect_err(|error| {
        raw::fail_group(error);
        for (place, comm) in places.iter().zip(comms) {
            place.set(Comm::NULL);
            // It is an error only if another thread has aborted it already.
            let _ = comm.close(Handle::abort);
        }
    })
}

/// # Safety
/// `config` is as `nccl.h` asks.
unsafe fn join(
    place: Place<Comm>,
    ids: &[Id],
    rank: c_int,
    size: c_int,
    config: *const CommConfig,
) -> Result<Status> {
    create(&[place], || {
        // SAFETY: the caller's promise.
        let config = unsafe { CommConfig::choices(config)? }.unwrap_or_default();
        let ids = ids.iter().map(|id| UniqueId::from_bytes(&id.0)).collect::<Result<Vec<_>>>()?;
        Ok(vec![Handle::join(&ids, rank.into(), size.into(), &config)?])
    })
}

/// Makes a child of `parent`, and hands it out if there is a `place` for it.
///
/// # Safety
/// `config` is as `nccl.h` asks.
unsafe fn derive(
    parent: Comm,
    place: Option<Place<Comm>>,
    config: *const CommConfig,
    start: impl FnOnce(&Handle, Option<&Config>) -> Result<Handle>,
) -> Result<Status> {
    create(place.as_slice(), || {
        // SAFETY: the caller's promise.
        let config = unsafe { CommConfig::choices(config)? };
        Ok(vec![parent.with(|parent| start(parent, config.as_ref()))?])
    })
}

exports! {
    fn ncclGetUniqueId(id: Out<Id>) {
        let place = id.check("uniqueId")?;
        UniqueId::new().map(|id| place.set(Id(id.to_bytes())))
    }

    fn ncclCommGetUniqueId(comm: Comm, id: Out<Id>) {
        let place = id.check("uniqueId")?;
        comm.with(Handle::grow_id).map(|id| place.set(Id(id.to_bytes())))
    }

    fn ncclCommInitRank(comm: Out<Comm>, size: c_int, id: Id, rank: c_int) {
        // SAFETY: no config.
        unsafe { join(comm.check("comm")?, &[id], rank, size, std::ptr::null()) }
    }

    fn ncclCommInitRankConfig(comm: Out<Comm>, size: c_int, id: Id, rank: c_int, config: *const CommConfig) {
        // SAFETY: the header's promises.
        unsafe { join(comm.check("comm")?, &[id], rank, size, config) }
    }

    fn ncclCommInitRankScalable(comm: Out<Comm>, size: c_int, rank: c_int, count: c_int, ids: *const Id, config: *const CommConfig) {
        // SAFETY: the header's promises.
        unsafe { join(comm.check("newcomm")?, given_array("commIds", ids, "nId", count)?, rank, size, config) }
    }

    fn ncclCommInitAll(comms: Out<Comm>, size: c_int, devices: *const c_int) {
        let first = comms.check("comm")?;
        // SAFETY: the header's promises.
        let devices = (!devices.is_null()).then(|| unsafe { given_array("devlist", devices, "ndev", size) }).transpose()?;
        if let Some(device) = devices.into_iter().flatten().find(|&&device| device < 0) {
            return Err(bad_argument(format_args!("devlist holds the device number {device}")));
        }
        let device = |rank: u32| devices.map_or(Device::AutoByRank, |devices| Device::AutoNumbered(devices[rank as usize] as u32));
        let ranks = Handle::join_all(size.into(), |rank| Config::default().device(device(rank)))?;
        // SAFETY: the array has room for all ranks.
        let places: Vec<_> = (0..ranks.len()).map(|rank| unsafe { first.at(rank) }).collect();
        create(&places, || Ok(ranks))
    }

    fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, child: Out<Comm>, config: *const CommConfig) {
        let place = child.check("newcomm")?;
        place.set(Comm::NULL);
        let color = (color != NO_COLOR).then_some(color.cast_unsigned());
        // SAFETY: the header's promises.
        unsafe { derive(comm, color.map(|_| place), config, |parent, config| parent.split(color, key, config)) }
    }

    fn ncclCommShrink(comm: Comm, excluded: *const c_int, count: c_int, child: Out<Comm>, config: *const CommConfig, flags: c_int) {
        let shrink = |parent: &Handle, config: Option<&Config>| {
            // SAFETY: the header's promises.
            let excluded = unsafe { given_array("excludeRanksList", excluded, "excludeRanksCount", count)? };
            if flags & !SHRINK_ABORT != 0 {
                return Err(bad_argument(format_args!("shrinkFlags {flags:#x} is unknown")));
            }
            let excluded: Vec<i64> = excluded.iter().map(|&rank| rank.into()).collect();
            parent.shrink(&excluded, flags == SHRINK_ABORT, config)
        };
        // SAFETY: the header's promises.
        unsafe { derive(comm, Some(child.check("newcomm")?), config, shrink) }
    }

    fn ncclCommGrow(comm: Comm, size: c_int, id: *const Id, rank: c_int, child: Out<Comm>, config: *const CommConfig) {
        let place = child.check("newcomm")?;
        // SAFETY: the header's promises.
        let id = unsafe { given("a new rank's uniqueId", id) };
        if comm == Comm::NULL {
            // SAFETY: the header's promises.
            return unsafe { join(place, &[*id?], rank, size, config) };
        }
        let grow = |parent: &Handle, config: Option<&Config>| {
            if rank != -1 {
                return Err(bad_argument(format_args!("rank is {rank}, but a present rank must give -1")));
            }
            let id = id.ok().map(|id| UniqueId::from_bytes(&id.0)).transpose()?;
            parent.grow(size.into(), id.as_ref(), config)
        };
        // SAFETY: the header's promises.
        unsafe { derive(comm, Some(place), config, grow) }
    }
}
