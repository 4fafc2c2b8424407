//! Every setting. `ferrule env` and the manual's settings page are made from this table.

use super::lists::{self, Masks};
use super::values::*;
use super::{Setting, Variables};
use crate::log::Level;
use std::time::Duration;

macro_rules! settings {
    ($($name:literal $field:ident: $Type:ty = $default:literal, $parse:expr, $allowed:expr,
       $meaning:literal;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = concat!("`", $name, "`. ", $meaning)] pub $field: $Type,)*
            pub(super) variables: Variables,
        }

        impl Settings {
            pub(super) fn blank() -> Self {
                Self { $($field: Default::default(),)* variables: Variables::default() }
            }
        }

        /// Every setting that Ferrule acts on.
        pub static TABLE: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            allowed: $allowed,
            meaning: $meaning,
            apply: |settings, text| {
                settings.$field = $parse(text)?.into();
                Some(())
            },
        },)*];
    };
}

const FLAG: &str = "0 or 1";
const PATH: &str = "a path";
const CHANNELS: &str = "a positive integer; more than 64 counts as 64";
const PATH_LEVEL: &str = "LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS, or a number";

settings! {
    "FERRULE_DEVICE" device: DeviceKind = "auto", device_kind, "auto, host or cuda",
        "Where a communicator's buffers live. `auto` means the GPU if there is one.";
    "FERRULE_DETERMINISTIC" deterministic: bool = "0", strict_flag, FLAG,
        "1 makes a result's bits depend only on the inputs and the rank order.";
    "FERRULE_EXIT_ON_ERROR" exit_on_error: bool = "0", strict_flag, FLAG,
        "1 makes a failed communicator end the process, for programs that never ask for errors.";
    "FERRULE_CUDA_DRIVER" cuda_driver: Option<String> = "", text, PATH,
        "The CUDA driver library to load in place of `libcuda.so.1`.";
    "NCCL_CONF_FILE" conf_file: Option<String> = "", text, PATH,
        "The file of settings to read in place of `~/.nccl.conf`.";
    "NCCL_TIMEOUT" timeout: Option<Duration> = "", seconds, "seconds, or 0 for no limit",
        "How long init or a started operation may go without progress. Unset, init gets 1800 s \
         and operations only warn.";
    "FERRULE_STALL_WARNING" stall_warning: Duration = "60", seconds, "seconds, or 0 for never",
        "How long a wait lasts before the first warning. Each further one takes twice as long.";
    "FERRULE_PEER_TIMEOUT" peer_timeout: Duration = "60", seconds, "seconds, or 0 for no limit",
        "The time within which a host that has stopped answering is given up for lost. A process \
         that is only frozen or late never is.";
    "NCCL_COMM_ID" comm_id: Option<(String, u16)> = "", host_and_port,
        "HOST:PORT, with a name, an IPv4 address, or an IPv6 address in brackets",
        "Where rank 0 listens during init. Every process then makes the same unique id.";
    "FERRULE_SECRET" secret: Option<String> = "", text, "any text",
        "The job's secret, where `NCCL_COMM_ID` or a launcher takes the place of a unique id.";
    "FERRULE_SOCKET_DIR" socket_folder: Option<String> = "", text, PATH,
        "A folder, in place of `/dev/shm`, through which containers of one host reach each other. \
         Those that share it count as one host.";

    "NCCL_ALGO" algorithms: Masks = "Auto", lists::parse_algorithms, lists::ALGORITHMS,
        "The algorithms that may be chosen. `Direct` is `OneShot,TwoShot`.";
    "NCCL_PROTO" protocols: Masks = "Auto", lists::parse_protocols, lists::PROTOCOLS,
        "The protocols that may be chosen.";
    "NCCL_TUNER_PLUGIN" tuner_plugin: Option<String> = "", text, "none, a path or a name",
        "A plugin that overrules the cost model. The name `x` stands for `libnccl-tuner-x.so`.";
    "NCCL_BUFFSIZE" buffer_bytes: Option<u64> = "", buffer_size, "4096 to 1073741824 bytes",
        "The size of each direction of a connection, which bounds the size of a slice.";
    "NCCL_MIN_NCHANNELS" min_channels: Option<u32> = "", channels, CHANNELS,
        "The fewest channels that a collective uses.";
    "NCCL_MAX_NCHANNELS" max_channels: Option<u32> = "", channels, CHANNELS,
        "The most channels that a collective uses.";
    "NCCL_MIN_CTAS" min_ctas: Option<u32> = "", channels, CHANNELS,
        "As `NCCL_MIN_NCHANNELS`; overrides a config's `minCTAs`.";
    "NCCL_MAX_CTAS" max_ctas: Option<u32> = "", channels, CHANNELS,
        "As `NCCL_MAX_NCHANNELS`; overrides a config's `maxCTAs`.";
    "NCCL_COMM_BLOCKING" blocking: Option<bool> = "", flag, FLAG,
        "Overrides a config's `blocking`.";

    "NCCL_HOSTID" host_id: Option<String> = "", text, "any text",
        "This host's identity. Ranks with different values talk over the network.";
    "NCCL_P2P_DISABLE" p2p_disable: bool = "0", flag, FLAG,
        "1 stops ranks from reaching into each other's memory, on GPUs and on the host.";
    "NCCL_SHM_DISABLE" shm_disable: bool = "0", flag, FLAG,
        "1 turns off shared-memory connections.";
    "NCCL_CUMEM_ENABLE" cumem_enable: bool = "1", flag, FLAG,
        "0 shares GPU memory between processes by legacy IPC handles only.";
    "NCCL_LOCAL_REGISTER" local_register: bool = "1", flag, FLAG,
        "0 stops other GPUs and processes from reading registered GPU buffers in place.";
    "NCCL_LEGACY_CUDA_REGISTER" legacy_register: bool = "0", flag, FLAG,
        "1 lets other processes read registered `cudaMalloc` memory in place, by legacy IPC handles.";
    "NCCL_DMABUF_ENABLE" dmabuf_enable: bool = "1", flag, FLAG,
        "0 registers GPU memory with NICs by its address only, which needs nvidia-peermem.";
    "NCCL_GRAPH_MIXING_SUPPORT" graph_mixing: bool = "1", flag, FLAG,
        "0 drops the ordering between captured and uncaptured calls on one communicator.";
    "NCCL_NTHREADS" block_threads: Option<u64> = "", count, "a positive integer",
        "Threads in each block of a GPU kernel.";
    "NCCL_NET" net: Option<String> = "", text, "a back end's name, such as Socket",
        "The network back end that must be used; overrides a config's `netName`.";
    "NCCL_NET_PLUGIN" net_plugin: Option<String> = "", text, "none, or a list of paths or names",
        "Network plugins to try. The name `x` stands for `libnccl-net-x.so`.";
    "NCCL_SOCKET_IFNAME" socket_interfaces: Option<String> = "", text,
        "a list of name prefixes or subnets; a leading ^ excludes, a leading = matches exactly",
        "The interfaces for start-up and for TCP.";
    "NCCL_SOCKET_FAMILY" socket_family: Option<String> = "", socket_family, "AF_INET or AF_INET6",
        "Use only IPv4 or only IPv6.";
    "NCCL_SOCKET_NTHREADS" socket_threads: Option<u64> = "", count, "a positive integer",
        "Threads for each TCP connection. Unset, the calling thread moves the data.";
    "NCCL_NSOCKS_PERTHREAD" sockets_per_thread: Option<u64> = "", count, "a positive integer",
        "Sockets for each of those threads.";
    "FERRULE_PORT_RANGE" port_range: Option<(u16, u16)> = "", port_range,
        "LOW-HIGH, within 1-65535", "Every port that Ferrule listens on.";
    "FERRULE_NET_TIMEOUT" net_timeout: Duration = "10", net_timeout, "0.1 to 86400 seconds",
        "How long a network connection may deliver nothing to a peer that listens, before it moves \
         to another device. After six times as long with no way through, the call fails.";
    "FERRULE_NET_SPEED" net_speed: Option<u64> = "", count, "a positive number of Mb/s",
        "The network's speed, where an interface reports it wrongly.";
    "NCCL_CROSS_NIC" cross_nic: bool = "2", flag, "0, 1 or 2",
        "0 keeps each channel on the ports of one number on all hosts, even if some then idle.";

    "NCCL_COLLNET_ENABLE" collnet_enable: Option<bool> = "", flag, FLAG,
        "1 lets all-reduce use a network that reduces; overrides a config's `collnetEnable`. \
         Unset, only `NCCL_ALGO=CollNet` does.";
    "NCCL_COLLNET_NODE_THRESHOLD" collnet_threshold: u64 = "2", count, "a positive integer",
        "The fewest hosts for which a CollNet is used.";
    "FERRULE_AGGREGATORS" aggregators: Option<String> = "", text, "a list of HOST or HOST:PORT",
        "The `ferrule aggregator` servers that make up the CollNet.";
    "FERRULE_AGGREGATOR_SECRET" aggregator_secret: Option<String> = "", text, "any text",
        "What ranks and aggregators prove to each other. Unset, `FERRULE_SECRET` is used.";

    "NCCL_IB_DISABLE" ib_disable: bool = "0", flag, FLAG,
        "1 turns off InfiniBand and RoCE.";
    "NCCL_IB_HCA" ib_adapters: Option<String> = "", text,
        "a list of NAME or NAME:PORT; a leading ^ excludes, a leading = matches exactly",
        "The RDMA adapters and ports to use.";
    "NCCL_IB_GID_INDEX" ib_gid_index: i64 = "-1", within(-2, 255), "0 to 255, or -1",
        "The GID of RoCE ports. -1 chooses and proves one for each peer.";
    "NCCL_IB_TIMEOUT" ib_timeout: i64 = "20", within(0, i64::MAX), "1 to 31, or 0 for never",
        "A packet is sent again after 4.096 µs times two to this power.";
    "NCCL_IB_RETRY_CNT" ib_retries: i64 = "7", within(0, 7), "0 to 7",
        "How often a packet is sent again before its connection fails.";
    "NCCL_IB_SL" ib_service_level: i64 = "0", within(-2, 15), "0 to 15",
        "The service level.";
    "NCCL_IB_TC" ib_traffic_class: i64 = "0", within(-2, 255), "0 to 255",
        "The traffic class; on RoCE v2, the byte of DSCP and ECN.";
    "NCCL_IB_PKEY" ib_pkey_index: i64 = "0", within(0, 0xFFFF), "0 to 65535",
        "An index into the port's table of partition keys.";
    "NCCL_IB_QPS_PER_CONNECTION" ib_queue_pairs: i64 = "1", within(1, 128), "1 to 128",
        "Queue pairs that take a connection's messages in turn.";
    "NCCL_IB_PCI_RELAXED_ORDERING" ib_relaxed_ordering: i64 = "2", within(0, 2), "0, 1 or 2",
        "Relaxed ordering of an adapter's writes: off, required, or where available.";
    "NCCL_IB_ADAPTIVE_ROUTING" ib_adaptive_routing: Option<i64> = "", within(-2, 1), FLAG,
        "1 sends large messages so that a fabric may scatter them. Unset, only on InfiniBand.";

    "NCCL_TOPO_FILE" topology_file: Option<String> = "", text, PATH,
        "A description of the machine, laid over what is probed.";
    "NCCL_TOPO_DUMP_FILE" topology_dump_file: Option<String> = "", text, PATH,
        "Where rank 0 writes the machine's description.";
    "NCCL_GRAPH_FILE" graph_file: Option<String> = "", text, PATH,
        "Channels to use in place of the search.";
    "NCCL_GRAPH_DUMP_FILE" graph_dump_file: Option<String> = "", text, PATH,
        "Where rank 0 writes the channels that it found.";
    "NCCL_P2P_LEVEL" p2p_level: Option<String> = "", path_level, PATH_LEVEL,
        "The longest path over which GPUs use P2P.";
    "NCCL_NET_GDR_LEVEL" gdr_level: Option<String> = "", path_level, PATH_LEVEL,
        "The longest path between a GPU and a NIC over which GPUDirect RDMA is used.";
    "NCCL_PXN_DISABLE" pxn_disable: bool = "0", flag, FLAG,
        "1 stops a GPU from sending through the GPU that is next to a NIC.";

    "NCCL_DEBUG" debug: Option<Level> = "", Level::from_name, "NONE, VERSION, WARN, INFO or TRACE",
        "How much is logged. Unset, errors and warnings are printed.";
    "NCCL_DEBUG_SUBSYS" debug_subsystems: u32 = "INIT,BOOTSTRAP,ENV", lists::parse_subsystems,
        lists::SUBSYSTEMS, "The parts that log at `INFO`.";
    "NCCL_DEBUG_FILE" debug_file: Option<String> = "", text, PATH,
        "Where the log goes. `%h` stands for the host and `%p` for the process id.";
    "FERRULE_DUMP_SIGNAL" dump_signal: Option<i32> = "", signal,
        "USR1, USR2, HUP, QUIT, URG, WINCH, RTMIN+N, or the number of one",
        "The signal on which each rank of a process logs its latest calls and its progress.";
    "FERRULE_TRACE" trace_file: Option<String> = "", text, PATH,
        "Where a timeline for Perfetto goes. Processes may share it, or use `%h` and `%p`.";
}
