use std::ptr::null_mut;

use ferrule_net::{
    Abi, Buffer, ErrorKind, Memory, MemoryKind, Properties, Region, load, load_through,
};

use super::*;

#[test]
fn tcp_conforms_built_in_and_as_a_plugin_with_and_without_threads() {
    for settings in [&[][..], &[("NCCL_SOCKET_NTHREADS", "2"), ("NCCL_NSOCKS_PERTHREAD", "2")]] {
        assert_conforms(ferrule_net_socket::init(host(settings)).unwrap());
        assert_conforms(load(built("socket"), &host(settings)).unwrap());
    }
}

/// Through NCCL's ABI, settings come from the environment, so this test runs itself again.
#[test]
fn tcp_conforms_as_an_nccl_plugin() {
    if env::var("NCCL_SOCKET_IFNAME").as_deref() != Ok("=lo") {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", "rust_plugins::tcp_conforms_as_an_nccl_plugin"]);
        let output = again.env("NCCL_SOCKET_IFNAME", "=lo").output().unwrap();
        return assert_holds(String::from_utf8_lossy(&output.stdout), "ok. 1 passed");
    }
    let _turn = c_logger();
    for version in [6, 12] {
        assert_conforms(load_through(built("socket"), Abi::Nccl(version), &host(&[])).unwrap());
    }
}

#[test]
fn the_example_conforms_through_every_abi() {
    let _turn = c_logger();
    assert_eq!(Abi::supported().count(), 8);
    for abi in Abi::supported() {
        let net = load_through(built("example"), abi, &host(&[])).unwrap();
        assert_eq!((net.name(), &*net.devices()[0].name), ("Example", "unix"), "{abi}");
        assert_conforms(net);
    }
}

#[test]
fn a_plugin_logs_and_reads_settings_through_its_host() {
    let log = Log::default();
    let net = load(built("example"), &log.host(&[("EXAMPLE_DEVICE", " mine ")])).unwrap();
    assert_eq!(net.devices(), [Properties::new("mine")]);
    assert_eq!(log.at(Level::Info), "Example: using mine\n");
}

#[test]
fn a_plugin_built_against_the_first_abi_still_means_the_same() {
    let log = Log::default();
    let net = load(built("first_abi"), &log.host(&[("FIRST_NAME", "old")])).unwrap();
    assert_eq!((net.name(), &*log.at(Level::Info)), ("First", "started\n"));
    for (bit, it) in net.devices().iter().enumerate() {
        assert_eq!((&*it.name, it.pci_path.as_deref()), ("old", Some(Path::new("/sys"))));
        assert_eq!((it.guid, it.port, it.speed_mbps, it.latency_us), (1, 2, 3, 4.0));
        assert_eq!(
            [it.max_requests, it.max_group, it.max_message, it.max_connections],
            [5, 6, 7, 8]
        );
        let Properties { gpu_memory, dmabuf, registration_pins, force_flush, .. } = *it;
        let flags = [gpu_memory, dmabuf, registration_pins, it.registration_is_global, force_flush];
        assert_eq!(flags, [0, 1, 2, 3, 4].map(|each| each == bit));
    }
    assert_eq!(net.listen(4).unwrap().0.0, [4; 128]);

    let (mut sender, mut receiver) = pair(&*net);
    let kinds = [MemoryKind::Host, MemoryKind::Gpu, MemoryKind::DmaBuf { fd: 0, offset: 0 }];
    for (number, kind) in (0..).zip(kinds) {
        // SAFETY: this plugin touches no memory.
        let region = unsafe { sender.register(Memory { ptr: null_mut(), len: 0, kind }) };
        assert_eq!(region, Ok(Region(number)));
    }
    use ErrorKind::*;
    let kinds = [Internal, Closed, System, InvalidArgument, InvalidUsage, Truncated, Internal];
    for (number, kind) in (0..).zip(kinds) {
        assert_eq!(sender.deregister(Region(number)).unwrap_err().kind(), kind);
    }
    let buffer = Buffer::new(null_mut(), 21, Region::NONE);
    // SAFETY: this plugin touches no memory.
    let (send, receive) = unsafe { (sender.isend(buffer), receiver.irecv_group(&[buffer; 2])) };
    assert_eq!(sender.test(send.unwrap().unwrap()), Ok(Some(21)));
    assert_eq!(receiver.test(receive.unwrap().unwrap()), Ok(Some(42)));
}

#[test]
fn another_version_or_layout_is_refused_in_one_line() {
    let original = fs::read(built("first_abi")).unwrap();
    for (from, to, expected) in [
        ("1.0.0", "2.0.0", "it has ABI version 2.0.0, and this host has 1.0.0; rebuild"),
        ("speed_mbps", "speed_gbps", "`speed_gbps` stands for `speed_mbps` in `init`; rebuild"),
        ("deregister", "unregister", "this host's: `unregister` stands for `deregister`; rebuild"),
    ] {
        let mut bytes = original.clone();
        let (first, len) = (from.as_bytes()[0], from.len());
        // Constants come early in the file; what follows is code and debugging information.
        for at in 0..(1 << 20).min(bytes.len() - len) {
            if original[at] == first && original[at..at + len] == *from.as_bytes() {
                bytes[at..at + len].copy_from_slice(to.as_bytes());
            }
        }
        let path = folder(to).join("libnccl-net-changed.so");
        fs::write(&path, bytes).unwrap();
        let error = load(&path, &host(&[])).err().unwrap();
        assert_holds(&error, expected);
        assert!(
            !error.message().contains('\n') && error.message().len() < 200 + path.as_os_str().len()
        );
    }
}
