//! Links that go down, paths that lose everything, and addresses that lead nowhere.

use ferrule_net::ErrorKind;

use crate::machine::{Undo, assert_says, shell, wait};
use crate::rig::{IMPATIENT, connect, start};

#[test]
fn a_link_that_goes_down_fails_both_ends_and_can_be_used_again_when_it_is_back() {
    let (net, warnings) = start(&IMPATIENT);
    let mut pair = connect(&*net, &*net).unwrap();
    let [from, into] = pair.buffers(100, 1);
    // SAFETY: the buffers stay.
    let receive = unsafe { pair.receiver.irecv(into) }.unwrap().unwrap();
    // The offer is across once a later connection has been made.
    let mut idle = connect(&*net, &*net).unwrap();
    let [_, unfilled] = idle.buffers(100, 1);
    // SAFETY: likewise.
    let waiting = unsafe { idle.receiver.irecv(unfilled) }.unwrap().unwrap();

    let mend = Undo("ip link set veth0 up");
    shell("ip link set veth0 down");
    // SAFETY: likewise.
    let send = wait(|| unsafe { pair.sender.isend(from) }.transpose());
    let error = send.and_then(|send| wait(|| pair.sender.test(send).transpose())).unwrap_err();
    assert_says(&error, &["rxe0:1, GID 1 = 192.0.2.1", "sending to rxe1:1", "port rxe0:1 is down"]);
    let error = wait(|| pair.receiver.test(receive).transpose()).unwrap_err();
    assert_says(&error, &["receiving from rxe0:1", "is down"]);
    // This one has nothing in flight, so only the port's event can tell it.
    let error = wait(|| idle.receiver.test(waiting).transpose()).unwrap_err();
    assert_says(&error, &["port rxe1:1 is down", "NCCL_IB_TIMEOUT"]);
    assert_says(net.listen(0).err().unwrap(), &["RDMA port rxe0:1 is down"]);

    drop(mend);
    connect(&*net, &*net).unwrap().send(100).unwrap();
    assert_says(warnings.text(), &["port rxe0:1 went down", "port rxe0:1 is active again"]);
}

#[test]
fn a_failed_completion_names_the_device_the_peer_the_gids_and_the_status() {
    let (net, _) = start(&IMPATIENT);
    let mut pair = connect(&*net, &*net).unwrap();
    let _mend = Undo("tc qdisc del dev veth0 root");
    shell("tc qdisc add dev veth0 root netem loss 100%");
    let error = pair.send(100).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
    let peer = format!("(pid {}), GID 1 = 192.0.2.2", std::process::id());
    assert_says(&error, &["rxe0:1, GID 1 = 192.0.2.1", "sending to rxe1:1 of ", &peer]);
    assert_says(&error, &["did not answer", "IBV_WC_RETRY_EXC_ERR", "NCCL_IB_TIMEOUT"]);

    let error = connect(&*net, &*net).err().unwrap();
    assert_says(&error, &["no pair of GIDs carries a write", "192.0.2.2", "fe80::"]);
}

#[test]
fn a_route_that_carries_nothing_gives_way_to_the_next() {
    // The addresses come after the start, so they are also learnt from events.
    let (net, warnings) = start(&IMPATIENT);
    let _mend = Undo(
        "ip address del 203.0.113.2/24 dev veth0; ip address del 203.0.113.3/24 dev veth1
        ip neighbour del 203.0.113.3 dev veth0",
    );
    shell(
        "ip address add 203.0.113.2/24 dev veth0; ip address add 203.0.113.3/24 dev veth1
        ip neighbour add 203.0.113.3 dev veth0 lladdr 02:00:00:00:00:01",
    );
    let has_all = |port: &ferrule_net_ib::Port| port.gids.len() == 3;
    wait(|| ferrule_net_ib::ports("/sys".as_ref())[..2].iter().all(has_all).then_some(()));

    connect(&*net, &*net).unwrap().send(100).unwrap();
    let used = "IB: using rxe0:1, GID 1 = 192.0.2.1";
    assert_says(warnings.text(), &[used, "since GID 2 = 203.0.113.2", "NCCL_IB_GID_INDEX"]);
}

#[test]
fn ports_with_nothing_in_common_say_what_each_has() {
    let [v6, v4] = ["0", "1"].map(|index| start(&[("NCCL_IB_GID_INDEX", index)]).0);
    let error = connect(&*v6, &*v4).err().unwrap();
    assert_says(&error, &["no protocol and address family in common", "fe80::", "192.0.2.2"]);
}

#[test]
fn a_sender_that_waits_for_an_offer_learns_that_its_receiver_has_closed() {
    let (net, _) = start(&[]);
    let mut pair = connect(&*net, &*net).unwrap();
    let [from, _] = pair.buffers(100, 1);
    drop(pair.receiver);
    // SAFETY: the buffer stays.
    let error = wait(|| unsafe { pair.sender.isend(from) }.transpose()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
}

#[test]
fn a_send_whose_acknowledgement_is_lost_is_done_if_its_receiver_had_it() {
    let (net, _) = start(&[]);
    let mut pair = connect(&*net, &*net).unwrap();
    let [from, into] = pair.buffers(100, 1);
    // SAFETY: the buffers stay.
    let receive = unsafe { pair.receiver.irecv(into) }.unwrap().unwrap();
    // The offer is across once a later connection has been made.
    connect(&*net, &*net).unwrap();
    let _mend = Undo("tc qdisc del dev veth1 root");
    shell("tc qdisc add dev veth1 root netem loss 100%");
    // SAFETY: likewise.
    let send = wait(|| unsafe { pair.sender.isend(from) }.unwrap());
    assert_eq!(wait(|| pair.receiver.test(receive).unwrap()), 100);
    assert_eq!(pair.sender.test(send), Ok(None));
    drop(pair.receiver);
    assert_eq!(wait(|| pair.sender.test(send).unwrap()), 100);
}

#[test]
fn a_forked_child_that_drops_a_connection_leaves_it_working() {
    let (net, _) = start(&[]);
    let mut pair = connect(&*net, &*net).unwrap();
    let buffers = pair.buffers(100, 1);
    let mut status = -1;
    // SAFETY: no other thread is at work, and the child ends at once.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((pair, net));
            libc::_exit(0);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    pair.transfer(buffers).unwrap();
}
