//! Both ABIs without a library in between, and the conformance checks against planted faults.

mod mock;

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use abi_stable::library::{AbiHeaderRef, LibHeader};

use crate::conformance::{self, Options, Outcome, Peer, Report};
use crate::nccl::{self, table::Table};
use crate::*;
use mock::{FAULTS, Fault, Mock};

fn through_ferrule() -> Arc<dyn Net> {
    static HEADER: LibHeader = abi::plugin::header::<Mock>();
    // SAFETY: this is the pointer that `dlsym` would give.
    let header = unsafe { std::mem::transmute::<&LibHeader, AbiHeaderRef>(&HEADER) };
    abi::host::Module::check(header).unwrap().init(&Host::with_settings(&[])).unwrap().into()
}

fn through_nccl<const V: u32>() -> Arc<dyn Net> {
    let table: &Table = &const { nccl::export::table::<Mock, V>() };
    // SAFETY: the table is of that version, and its code is this program's.
    unsafe { nccl::import::init(table, V, &Host::with_settings(&[])) }.unwrap().into()
}

fn each_abi() -> [Arc<dyn Net>; 4] {
    [through_ferrule(), through_nccl::<6>(), through_nccl::<9>(), through_nccl::<12>()]
}

fn device(fault: Fault) -> usize {
    FAULTS.iter().position(|&each| each == fault).unwrap()
}

fn pair(net: &dyn Net, fault: Fault) -> (Box<dyn Sender>, Box<dyn Receiver>) {
    let (handle, mut listener) = net.listen(device(fault)).unwrap();
    let sender = net.connect(device(fault), &handle).unwrap().poll().unwrap().unwrap();
    (sender, std::iter::repeat_with(|| listener.accept().unwrap()).flatten().next().unwrap())
}

/// The reports of two threads that each hold one end, as two hosts would.
fn apart(net: &Arc<dyn Net>, options: &Options) -> [Report; 2] {
    let ends = Peer::pair().unwrap().map(|peer| {
        let (net, options) = (net.clone(), Options { peer: Some(peer), ..options.clone() });
        std::thread::spawn(move || conformance::run(net, &options))
    });
    ends.map(|end| end.join().unwrap())
}

#[test]
fn a_sound_back_end_with_groups_conforms_through_both_abis() {
    for net in each_abi() {
        let options = Options { max_message: 100_000, ..Options::default() };
        for report in apart(&net, &options).into_iter().chain([conformance::run(net, &options)]) {
            assert!(report.findings.iter().all(|it| it.outcome == Outcome::Passed), "{report}");
            assert!(report.passed());
        }
    }
}

#[test]
fn properties_registrations_and_flushes_cross_both_abis() {
    let expected = Mock::init(Host::with_settings(&[])).unwrap().devices()[0].clone();
    assert_eq!(through_ferrule().devices()[0], expected);
    for net in [through_nccl::<9>(), through_nccl::<11>(), through_nccl::<12>()] {
        assert_eq!(net.devices()[0], Properties { max_requests: 32, ..expected.clone() });
    }
    for net in each_abi() {
        let (_sender, mut receiver) = pair(&*net, Fault::None);
        let kinds = [MemoryKind::Host, MemoryKind::Gpu, MemoryKind::DmaBuf { fd: 3, offset: 40 }];
        // SAFETY: the mock touches no memory to register it.
        let register =
            |kind| unsafe { receiver.register(Memory { ptr: null_mut(), len: 1, kind }) };
        assert_eq!(kinds.map(register), [1, 2, 43].map(|number| Ok(Region(number))));

        // SAFETY: nor to flush it.
        let mut flush = |region| unsafe { receiver.iflush(Buffer::new(null_mut(), 1, region)) };
        assert_eq!(flush(Region(1)), Ok(None));
        let request = flush(Region(2)).unwrap().unwrap();
        assert_eq!([(); 2].map(|()| receiver.test(request).unwrap().is_some()), [false, true]);
    }
}

#[test]
fn a_c_plugins_registrations_end_with_their_connection() {
    let (_sender, mut receiver) = pair(&*through_nccl::<9>(), Fault::None);
    // SAFETY: the mock touches no memory to register it.
    let register = |kind| unsafe { receiver.register(Memory { ptr: null_mut(), len: 1, kind }) };
    let [host, gpu, again] =
        [MemoryKind::Host, MemoryKind::Gpu, MemoryKind::Gpu].map(register).map(Result::unwrap);
    receiver.deregister(gpu).unwrap();
    drop(receiver);
    assert_eq!(mock::DEREGISTERED.take(), [gpu, host, again]);
}

#[test]
fn a_panic_stays_inside_the_plugin() {
    for net in each_abi() {
        let (mut sender, _receiver) = pair(&*net, Fault::Panics);
        // SAFETY: the message is empty.
        let error = unsafe { sender.isend(Buffer::new(null_mut(), 0, Region::NONE)) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(error.message().ends_with("the network plugin panicked: as planted"), "{error}");
    }
}

#[test]
fn each_planted_fault_fails_the_check_meant_for_it() {
    let net = through_ferrule();
    for (fault, check, words) in [
        (Fault::NoSpeed, "properties", "speed_mbps is 0"),
        (Fault::SameHandle, "listening", "the same handle"),
        (Fault::AcceptBlocks, "listening", "a call has not returned"),
        (Fault::LosesLastByte, "sizes", "is wrong at byte 65534"),
        (Fault::LosesLastByte, "huge message", "is wrong at byte 99999"),
        (Fault::DropsEmpty, "empty messages", "too long"),
        (Fault::Reorders, "order", "message 0, of 64 bytes into a receive of 64, is wrong"),
        (Fault::ReportsRoom, "oversized receives", "the receiver's test reported 100000"),
        (Fault::ClearsRoom, "oversized receives", "overwrote what lies after it"),
        (Fault::Overruns, "undersized receive", "overran"),
        (Fault::IgnoresTags, "tags", "is wrong at byte 0"),
        (Fault::FailsWhenFull, "full queues", "out of requests"),
        (Fault::FailsToDeregister, "registration", "still pinned"),
        (Fault::LosesSentOnClose, "close after send", "the sender has gone"),
        (Fault::WritesAfterClose, "close in flight", "written after its receiver was closed"),
        (Fault::InventsMessages, "lost peer", "succeeded after its sender had gone"),
        (Fault::Panics, "sizes", "panicked"),
    ] {
        let mut options =
            Options { device: device(fault), only: vec![check.into()], ..Options::default() };
        if fault == Fault::AcceptBlocks {
            options.patience = Duration::from_millis(100);
        }
        let report = conformance::run(net.clone(), &options);
        assert!(!report.passed() && report.to_string().contains(words), "{fault:?}: {report}");

        // Apart, the ends race: one may have read a message before the other spoils it.
        if !matches!(fault, Fault::Reorders | Fault::LosesSentOnClose) {
            for report in apart(&net, &options) {
                assert!(report.to_string().contains(words), "{fault:?}, apart: {report}");
            }
        }
    }
}
