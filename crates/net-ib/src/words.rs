//! Verbs' numbers in words, with what to do about them.

use std::io;

use ferrule_net::{Error, ErrorKind};

/// `IBV_WC_WR_FLUSH_ERR`, which follows another failure and says nothing of its cause.
pub(crate) const FLUSHED: u32 = 5;

const PATH: &str = "the peer has gone, or a link on the way is down or drops packets; check both \
    ports with `ferrule doctor`, or on a congested fabric raise NCCL_IB_TIMEOUT";
const LOCAL_MEMORY: &str = "the adapter could not use a local buffer; check that it is still \
    mapped, and for GPU memory that ACS and the IOMMU allow peer access (`ferrule doctor`)";
const REMOTE_MEMORY: &str = "the peer's adapter could not use the buffer that was offered; check \
    that it is still registered, and for GPU memory the peer's ACS and IOMMU (`ferrule doctor`)";
const MTU: &str = "check that both ports and the switches agree on the MTU";
const ADAPTER: &str = "see the kernel's log (dmesg) for the adapter's own account";

/// A failed completion. `status` is an `ibv_wc_status`.
pub(crate) fn completion(status: u32, vendor_error: u32) -> Error {
    use ErrorKind::{Closed, System};
    let (name, kind, meaning, advice) = match status {
        1 => ("LOC_LEN_ERR", System, "a length was wrong", MTU),
        2 => ("LOC_QP_OP_ERR", System, "the queue pair refused a request", ADAPTER),
        4 => ("LOC_PROT_ERR", System, "local memory was protected", LOCAL_MEMORY),
        FLUSHED => ("WR_FLUSH_ERR", Closed, "the queue pair had already failed", ADAPTER),
        7 => ("BAD_RESP_ERR", System, "the peer's answer made no sense", ADAPTER),
        8 => ("LOC_ACCESS_ERR", System, "the peer's write was refused here", LOCAL_MEMORY),
        9 => ("REM_INV_REQ_ERR", Closed, "the peer found a request invalid", MTU),
        10 => ("REM_ACCESS_ERR", Closed, "the peer refused access to memory", REMOTE_MEMORY),
        11 => ("REM_OP_ERR", Closed, "the peer could not carry out a request", REMOTE_MEMORY),
        12 => ("RETRY_EXC_ERR", Closed, "the peer did not answer, after all retries", PATH),
        13 => ("RNR_RETRY_EXC_ERR", Closed, "the peer was never ready to receive", PATH),
        16 => ("REM_ABORT_ERR", Closed, "the peer aborted the operation", PATH),
        19 => ("FATAL_ERR", System, "the adapter had a fatal error", ADAPTER),
        20 => ("RESP_TIMEOUT_ERR", Closed, "the peer's response timed out", PATH),
        21 => ("GENERAL_ERR", System, "the adapter reported an error", ADAPTER),
        _ => {
            let codes = format!("status {status}, vendor error {vendor_error:#x}");
            return Error::new(System, format!("a request failed ({codes}); {ADAPTER}"));
        }
    };
    let codes = format!("IBV_WC_{name}, status {status}, vendor error {vendor_error:#x}");
    Error::new(kind, format!("{meaning} ({codes}); {advice}"))
}

/// A call that pins memory has failed. `limit` is `RLIMIT_MEMLOCK` in bytes, unless unlimited.
pub(crate) fn pinning(doing: &str, error: &io::Error, limit: Option<u64>) -> Error {
    let failure = Error::io(doing, error);
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => {
            let remedy = format!(
                "locked memory is limited to {} KiB: raise it with `ulimit -l unlimited`, or for a \
                 container with `--ulimit memlock=-1`",
                limit >> 10
            );
            Error::new(ErrorKind::System, format!("{failure}; {remedy}"))
        }
        _ => failure,
    }
}

/// An adapter's asynchronous event, as far as it concerns us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    PortDown,
    PortUp,
    GidsChanged,
    /// The subnet manager has changed this about a port.
    Managed(&'static str),
    /// The adapter is lost, with all its connections.
    Fatal,
    /// A queue has failed, and its connection will say more.
    Queue(&'static str),
    Harmless,
}

impl Event {
    /// `kind` is an `ibv_event_type`.
    pub(crate) fn new(kind: u32) -> Self {
        match kind {
            0 => Self::Queue("a completion queue overran (IBV_EVENT_CQ_ERR)"),
            1 => Self::Queue("a queue pair failed (IBV_EVENT_QP_FATAL)"),
            2 => Self::Queue("a peer sent an invalid request (IBV_EVENT_QP_REQ_ERR)"),
            3 => Self::Queue("a peer was refused access to memory (IBV_EVENT_QP_ACCESS_ERR)"),
            8 => Self::Fatal,
            9 => Self::PortUp,
            10 => Self::PortDown,
            11 => Self::Managed("has a new LID"),
            12 => Self::Managed("has a new table of partition keys"),
            13 | 17 => Self::Managed("has a new or restarted subnet manager"),
            18 => Self::GidsChanged,
            _ => Self::Harmless,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_peer_is_a_closed_connection_and_names_the_setting() {
        let error = completion(12, 0x81);
        assert_eq!(error.kind(), ErrorKind::Closed);
        for words in ["did not answer", "IBV_WC_RETRY_EXC_ERR", "0x81", "NCCL_IB_TIMEOUT"] {
            assert!(error.message().contains(words), "{error}");
        }
        assert!(completion(99, 0).message().contains("status 99"));
    }

    #[test]
    fn the_memlock_limit_is_blamed_only_where_it_may_be_the_cause() {
        let blames = |code, limit| {
            let error = pinning("registering", &io::Error::from_raw_os_error(code), limit);
            error.message().contains("limited to 64 KiB: raise it with `ulimit -l unlimited`")
        };
        assert!(blames(libc::ENOMEM, Some(65536)));
        assert!(!blames(libc::ENOMEM, None));
        assert!(!blames(libc::EFAULT, Some(65536)));
    }
}
