//! Completion queues and reliable queue pairs.

use std::mem::{self, MaybeUninit};
use std::net::Ipv6Addr;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::{array, io};

use rdma_sys::{self as sys, ibv_qp_attr_mask as mask, ibv_qp_state as state};

use super::{Context, done, made};

/// Bytes that we ask to be able to put in a request itself.
const INLINE_BYTES: u32 = 32;

pub(crate) struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    context: Arc<Context>,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: likewise.
unsafe impl Sync for CompletionQueue {}

#[derive(Clone, Copy)]
pub(crate) enum Completion {
    /// The work with this id is done.
    Done(u64),
    /// A write has come, and used up the receive with this id.
    Arrived { id: u64, immediate: u32, bytes: usize },
    /// `status` is an `ibv_wc_status`.
    Failed { status: u32, vendor_error: u32 },
}

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, entries: usize) -> io::Result<Arc<Self>> {
        let (adapter, entries) = (context.raw.as_ptr(), entries as i32);
        // SAFETY: the context is open.
        let raw = made(unsafe { sys::ibv_create_cq(adapter, entries, null_mut(), null_mut(), 0) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    /// Hands some of the completions to `take`, and says how many.
    #[inline]
    pub(crate) fn poll(&self, mut take: impl FnMut(Completion)) -> io::Result<usize> {
        const BATCH: usize = 16;
        let mut entries = MaybeUninit::<[sys::ibv_wc; BATCH]>::uninit();
        let entries = entries.as_mut_ptr().cast::<sys::ibv_wc>();
        // SAFETY: there is room for that many.
        let count = unsafe { sys::ibv_poll_cq(self.raw.as_ptr(), BATCH as i32, entries) };
        let count = usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))?;
        for entry in (0..count).map(|i| entries.wrapping_add(i)) {
            // SAFETY: only those fields are read that the status and opcode say are filled in.
            take(unsafe {
                if (*entry).status != sys::ibv_wc_status::IBV_WC_SUCCESS {
                    Completion::Failed {
                        status: (*entry).status,
                        vendor_error: (*entry).vendor_err,
                    }
                } else if (*entry).opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM {
                    Completion::Arrived {
                        id: (*entry).wr_id,
                        immediate: u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                        bytes: (*entry).byte_len as usize,
                    }
                } else {
                    Completion::Done((*entry).wr_id)
                }
            });
        }
        Ok(count)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: its queue pairs have gone, since they held this.
            unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) };
        }
    }
}

/// How many requests each queue of a pair holds.
#[derive(Clone, Copy)]
pub(crate) struct Depths {
    pub(crate) sends: usize,
    pub(crate) receives: usize,
}

/// The way from a queue pair's port to its peer's.
pub(crate) struct Path {
    pub(crate) port: u8,
    pub(crate) lid: u16,
    /// The index of our GID and the peer's GID, unless the LID is enough.
    pub(crate) global: Option<(u8, Ipv6Addr)>,
    pub(crate) mtu_bytes: u32,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
}

/// Registered memory on this host.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) key: u32,
}

/// One RDMA write or read.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    opcode: sys::ibv_wr_opcode::Type,
    local: Local,
    remote: (u64, u32),
    immediate: u32,
    may_inline: bool,
}

impl Work {
    /// `remote` is an address and its key.
    pub(crate) fn write(local: Local, remote: (u64, u32)) -> Self {
        let opcode = sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        Self { opcode, local, remote, immediate: 0, may_inline: false }
    }

    pub(crate) fn read(local: Local, remote: (u64, u32)) -> Self {
        Self { opcode: sys::ibv_wr_opcode::IBV_WR_RDMA_READ, ..Self::write(local, remote) }
    }

    pub(crate) fn with_immediate(self, immediate: u32) -> Self {
        Self { opcode: sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM, immediate, ..self }
    }

    /// The CPU can read the source, so a few bytes may be copied into the request.
    pub(crate) fn inlined(self) -> Self {
        Self { may_inline: true, ..self }
    }
}

pub(crate) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    completions: Arc<CompletionQueue>,
    inline_bytes: usize,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A pair that can take receives, but is not yet connected.
    pub(crate) fn new(
        completions: &Arc<CompletionQueue>,
        depths: Depths,
        (port, pkey_index): (u8, u16),
    ) -> io::Result<Self> {
        let create = |inline_bytes: u32| {
            // SAFETY: all zeros is valid for it.
            let mut wanted: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
            (wanted.send_cq, wanted.recv_cq) = (completions.raw.as_ptr(), completions.raw.as_ptr());
            wanted.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            wanted.cap = sys::ibv_qp_cap {
                max_send_wr: depths.sends as u32,
                // Not every driver takes 0.
                max_recv_wr: depths.receives.max(1) as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the queue are open.
            let raw = made(unsafe { sys::ibv_create_qp(completions.context.domain, &mut wanted) })?;
            let (completions, inline_bytes) = (completions.clone(), inline_bytes as usize);
            io::Result::Ok(Self { raw, completions, inline_bytes })
        };
        let pair = create(INLINE_BYTES).or_else(|_| create(0))?;
        let fields = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(state::IBV_QPS_INIT, fields, |to| {
            use sys::ibv_access_flags as access;
            (to.port_num, to.pkey_index) = (port, pkey_index);
            to.qp_access_flags =
                (access::IBV_ACCESS_REMOTE_WRITE | access::IBV_ACCESS_REMOTE_READ).0;
        })?;
        Ok(pair)
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the pair is alive.
        unsafe { self.raw.as_ref() }.qp_num
    }

    /// Connects to the pair numbered `peer`, given each side's first packet number. On RoCE the
    /// kernel first looks for the peer's hardware address, for up to a second.
    pub(crate) fn connect(
        &self,
        path: &Path,
        peer: u32,
        [ours, theirs]: [u32; 2],
    ) -> io::Result<()> {
        let addressing = mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU | mask::IBV_QP_DEST_QPN;
        let responding =
            mask::IBV_QP_RQ_PSN | mask::IBV_QP_MAX_DEST_RD_ATOMIC | mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(state::IBV_QPS_RTR, addressing | responding, |to| {
            to.path_mtu = path.mtu_bytes.max(256).ilog2() - 7;
            (to.dest_qp_num, to.rq_psn) = (peer, theirs);
            // The timer's code for 0.64 ms.
            (to.max_dest_rd_atomic, to.min_rnr_timer) = (1, 12);
            let way = &mut to.ah_attr;
            (way.port_num, way.dlid, way.sl) = (path.port, path.lid, path.service_level);
            if let Some((index, gid)) = path.global {
                way.is_global = 1;
                (way.grh.sgid_index, way.grh.dgid.raw) = (index, gid.octets());
                (way.grh.hop_limit, way.grh.traffic_class) = (255, path.traffic_class);
            }
        })?;
        let retrying = mask::IBV_QP_TIMEOUT | mask::IBV_QP_RETRY_CNT | mask::IBV_QP_RNR_RETRY;
        let requesting = mask::IBV_QP_SQ_PSN | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(state::IBV_QPS_RTS, retrying | requesting, |to| {
            (to.timeout, to.retry_cnt, to.rnr_retry) = (path.timeout, path.retries, 7);
            (to.sq_psn, to.max_rd_atomic) = (ours, 1);
        })
    }

    /// Ends all work in flight, and refuses the peer's.
    pub(crate) fn stop(&self) {
        if !self.completions.context.is_inherited() {
            // It fails only if the adapter has, which stops the pair too.
            let _ = self.enter(state::IBV_QPS_ERR, mask(0), |_| {});
        }
    }

    fn enter(
        &self,
        state: state::Type,
        fields: mask,
        fill: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: all zeros is valid for it.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        fill(&mut attributes);
        let fields = (fields | mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is alive.
        done(unsafe { sys::ibv_modify_qp(self.raw.as_ptr(), &mut attributes, fields) })
    }

    /// Posts a receive with no memory, for one write with immediate.
    #[inline]
    pub(crate) fn expect(&self, id: u64) -> io::Result<()> {
        let mut receive =
            sys::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: null_mut(), num_sge: 0 };
        // SAFETY: the pair is alive, and the request is copied.
        done(unsafe { sys::ibv_post_recv(self.raw.as_ptr(), &mut receive, &mut null_mut()) })
    }

    /// Posts `works` in order. The last one completes as `id`, and the others only if they fail.
    ///
    /// # Safety
    /// Their local memory stays registered and is left alone until then, or until the pair is gone.
    #[inline]
    pub(crate) unsafe fn post<const N: usize>(&self, id: u64, works: [Work; N]) -> io::Result<()> {
        use sys::ibv_send_flags as flags;
        let mut pieces = works.map(|Work { local, .. }| sys::ibv_sge {
            addr: local.address,
            length: local.bytes as u32,
            lkey: local.key,
        });
        // SAFETY: all zeros is valid for them.
        let mut requests: [sys::ibv_send_wr; N] = array::from_fn(|_| unsafe { mem::zeroed() });
        let (first, pieces) = (requests.as_mut_ptr(), pieces.as_mut_ptr());
        for (i, work) in works.into_iter().enumerate() {
            // SAFETY: there are as many requests as works.
            let request = unsafe { &mut *first.add(i) };
            (request.wr_id, request.opcode) = (id, work.opcode);
            // To an adapter, a piece of length 0 is one of 2 GiB.
            (request.sg_list, request.num_sge) =
                (pieces.wrapping_add(i), i32::from(work.local.bytes > 0));
            request.wr.rdma = sys::rdma_t { remote_addr: work.remote.0, rkey: work.remote.1 };
            request.imm_data_invalidated_rkey_union.imm_data = work.immediate.to_be();
            if work.may_inline && work.local.bytes <= self.inline_bytes {
                request.send_flags |= flags::IBV_SEND_INLINE.0;
            }
            match i + 1 == N {
                true => request.send_flags |= flags::IBV_SEND_SIGNALED.0,
                false => request.next = first.wrapping_add(i + 1),
            }
        }
        // SAFETY: the pair is alive, the requests are copied, and the caller vouches for the memory.
        done(unsafe { sys::ibv_post_send(self.raw.as_ptr(), first, &mut null_mut()) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.completions.context.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { sys::ibv_destroy_qp(self.raw.as_ptr()) };
        }
    }
}
