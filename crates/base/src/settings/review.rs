//! What becomes of a variable that someone has set.

use super::{Invalid, Setting, Settings, TABLE};

/// NCCL's settings that Ferrule knows of and does not act on, less their `NCCL_`.
const NOT_ACTED_ON: &str = "ALLOC_P2P_NET_LL_BUFFERS ASYNC_ERROR_HANDLING BLOCKING_WAIT \
    CGA_CLUSTER_SIZE CHECK_POINTERS CHECKS_DISABLE \
    COMM_SPLIT_SHARE_RESOURCES CTA_POLICY CUMEM_HOST_ENABLE \
    DEBUG_TIMESTAMP_FORMAT DEBUG_TIMESTAMP_LEVELS GDR_READ \
    GRAPH_REGISTER HOME IB_ADDR_FAMILY IB_ADDR_RANGE IB_AR_THRESHOLD \
    IB_CUDA_SUPPORT IB_ECE_ENABLE IB_FIFO_TC IB_MERGE_NICS \
    IB_ROCE_VERSION_NUM \
    IB_SPLIT_DATA_ON_QPS IB_USE_INLINE IGNORE_CPU_AFFINITY IGNORE_DISABLED_P2P \
    LAUNCH_MODE LAUNCH_ORDER_IMPLICIT LL_BUFFSIZE LL128_BUFFSIZE MAX_NRINGS \
    MAX_P2P_NCHANNELS MEM_SYNC_DOMAIN MIN_NRINGS MIN_P2P_NCHANNELS MNNVL_ENABLE \
    NCHANNELS_PER_NET_PEER NET_GDR_C2C NET_GDR_READ NET_SHARED_BUFFERS NET_SHARED_COMMS \
    NVB_DISABLE NVLS_ENABLE OOB_NET_ENABLE OOB_NET_IFNAME P2P_DIRECT_DISABLE P2P_LL_THRESHOLD \
    P2P_NET_CHUNKSIZE P2P_PXN_LEVEL PARAM_DUMP_ALL PROFILER_PLUGIN RAS_ADDR RAS_ENABLE \
    RUNTIME_CONNECT SET_STACK_SIZE SET_THREAD_NAME SOCKET_RETRY_CNT SOCKET_RETRY_SLEEP_MSEC \
    VERSION WIN_ENABLE";

/// What Ferrule makes of one variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It takes effect.
    Used,
    /// It is one of NCCL's that has no effect here.
    Ignored,
    /// No such setting is known; perhaps this one was meant.
    Unknown(Option<String>),
    /// The setting does not take this value.
    Invalid(Invalid),
}

impl Verdict {
    /// Judges `name=value`.
    pub fn of(name: &str, value: &str) -> Self {
        if let Some(setting) = Setting::find(name) {
            return setting
                .set(&mut Settings::blank(), value)
                .map_or_else(Self::Invalid, |()| Self::Used);
        }
        let ignored = NOT_ACTED_ON.split_whitespace().map(|name| format!("NCCL_{name}"));
        if ignored.clone().any(|known| known == name) {
            return Self::Ignored;
        }
        let upper = name.to_ascii_uppercase();
        let distance = |known: &str| match stem(known) == stem(&upper) {
            true => 0,
            false => strsim::damerau_levenshtein(known, &upper),
        };
        let known = TABLE.iter().map(|setting| setting.name.to_owned()).chain(ignored);
        let nearest = known.min_by_key(|known| distance(known));
        Self::Unknown(
            nearest.filter(|known| distance(known) <= (stem(known).len() / 4).clamp(1, 3)),
        )
    }
}

/// A name without its `NCCL_` or `FERRULE_`, which people mix up.
fn stem(name: &str) -> &str {
    name.split_once('_').map_or(name, |(_, stem)| stem)
}

/// Whether `name` starts with `NCCL_` or `FERRULE_`, or with a slip of the hand for either.
pub(super) fn is_meant_for_us(name: &str) -> bool {
    let Some((prefix, _)) = name.split_once('_') else { return false };
    // Other libraries' prefixes, such as RCCL and ONECCL, are near misses that are no mistake.
    let ours = ["NCCL", "NCL", "NCLL", "NCCCL", "FERRULE", "FERULE", "FERRUL"];
    ours.iter().any(|ours| ours.eq_ignore_ascii_case(prefix))
}
