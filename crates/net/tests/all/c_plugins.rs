use ferrule_net::{Buffer, ErrorKind, Memory, Region, load};

use super::*;

fn load_quirky(version: u32, quirk: &str, log: &Log) -> Result<Box<dyn Net>> {
    let folder = folder(&format!("v{version} {quirk}"));
    load(quirky(&folder, "quirky", version, quirk), &log.host(&[]))
}

#[test]
fn the_example_conforms() {
    let _turn = c_logger();
    let path = compile("../../plugins/example-c/example.c", folder("c").join("example.so"), &[]);
    assert_conforms(load(path, &host(&[])).unwrap());
}

#[test]
fn every_version_is_read_by_its_own_layout_and_conforms() {
    let _turn = c_logger();
    for version in 6..=12 {
        let log = Log::default();
        let net = load_quirky(version, "", &log).unwrap();
        assert_eq!(log.at(Level::Info), format!("Quirky v{version}, 2.5, 1099511627776\n"));
        assert_eq!(net.name(), "Quirky");

        let it = &net.devices()[0];
        assert_eq!((&*it.name, it.pci_path.as_deref()), ("quirk0", Some(Path::new("/sys"))));
        let numbers = (it.guid, it.speed_mbps, it.port, it.latency_us, it.max_connections);
        assert_eq!(numbers, (11, 12, 13, 14.0, 15));
        // It claims dma-bufs, but has no entry to register them with.
        assert_eq!((it.gpu_memory, it.dmabuf, it.registration_pins), (true, false, true));
        assert_eq!((it.registration_is_global, it.force_flush), (version >= 8, version >= 9));
        assert_eq!(it.max_requests, if version == 6 { 8 } else { 32 });
        assert_eq!(it.max_message, if version >= 9 { 3 << 20 } else { 1 << 30 });
        assert_conforms(net);
    }
}

#[test]
fn known_quirks_are_tolerated() {
    let _turn = c_logger();
    for (version, quirk) in [
        (6, "accept blocks"),
        (6, "fails when full"),
        (6, "one receive"),
        (8, "not now"),
        (9, "null regions"),
        (11, "state in handle"),
        (12, "bare properties"),
    ] {
        assert_conforms(load_quirky(version, quirk, &Log::default()).unwrap());
    }
}

#[test]
fn a_listener_dropped_while_its_accept_blocks_is_still_closed() {
    let (_turn, log) = (c_logger(), Log::default());
    let net = load_quirky(7, "accept blocks", &log).unwrap();
    let (_, mut listener) = net.listen(0).unwrap();
    assert!(listener.accept().unwrap().is_none());
    drop(listener);
    wait(|| Ok(log.at(Level::Info).contains("closed a listener").then_some(()))).unwrap();
}

#[test]
fn where_test_writes_no_size_the_posted_one_stands() {
    let _turn = c_logger();
    let report = check(load_quirky(6, "no sizes", &Log::default()).unwrap());
    let failed = report.findings.iter().filter(|finding| finding.outcome != Outcome::Passed);
    assert_eq!(failed.map(|finding| finding.check).collect::<Vec<_>>(), ["oversized receives"]);
}

#[test]
fn an_error_carries_the_plugins_warning_and_its_context_ends_last() {
    let (_turn, log) = (c_logger(), Log::default());
    let mut inbox = [0; 8];
    let (sender, mut receiver) = pair(&*load_quirky(12, "null regions", &log).unwrap());
    drop(sender);
    // SAFETY: `inbox` outlives the receiver.
    let request = unsafe {
        assert_eq!(receiver.register(Memory::host(inbox.as_mut_ptr(), 8)), Ok(Region::NONE));
        let buffer = Buffer::new(inbox.as_mut_ptr(), 8, Region::NONE);
        assert_eq!(receiver.iflush(buffer), Ok(None), "the table has no iflush");
        receiver.irecv(buffer).unwrap().unwrap()
    };
    let error = wait(|| receiver.test(request)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
    assert_eq!(error.message(), "Quirky's test returned ncclRemoteError (6): the peer has closed");

    assert!(!log.at(Level::Info).contains("finalized"));
    drop(receiver);
    assert_holds(log.at(Level::Info), "finalized");
}

#[test]
fn what_cannot_be_used_is_refused_by_name() {
    let _turn = c_logger();
    let refusal = |version, quirk| load_quirky(version, quirk, &Log::default()).err().unwrap();
    assert_holds(refusal(7, "offload"), "Quirky needs device offload (netDeviceType 1 on quirk0)");
    assert_holds(refusal(10, "init fails"), "init returned ncclSystemError (2): no fabric found");

    for (symbol, expected) in [
        ("ncclNetPlugin_v5", "it exports ncclNetPlugin_v5, but this host needs"),
        ("ncclNetPlugin_v13", "it exports ncclNetPlugin_v13, but this host needs"),
        ("ferruleNetPlugin_v2", "it exports ferruleNetPlugin_v2, but this host needs"),
        ("ferruleNetPlugin_v1", "its module was not made by abi_stable"),
        ("ncclProfiler_v4", "it is a profiler plugin (ncclProfiler_v4)"),
        ("somethingElse", "it is no network plugin"),
    ] {
        let (source, output) = ("../../plugins/example-c/example.c", folder(symbol).join("x.so"));
        let path = compile(source, output, &[&format!("-DncclNetPlugin_v12={symbol}")]);
        assert_holds(load(path, &host(&[])).err().unwrap(), expected);
    }
}
