//! Settings, as seen in the list of devices and on the wire.

use std::collections::BTreeSet;

use crate::machine::{Packet, assert_says, packets_during};
use crate::rig::{connect, start, try_start};

const WRITE_FIRST: u8 = 0x06;
const WRITE_LAST: u8 = 0x08;
const WRITE_LAST_WITH_IMMEDIATE: u8 = 0x09;
const WRITE_ONLY: u8 = 0x0A;
const WRITE_ONLY_WITH_IMMEDIATE: u8 = 0x0B;

/// The writes that reach the receiver while a connection is made and carries these messages.
fn writes(settings: &[(&str, &str)], sizes: &[usize]) -> Vec<Packet> {
    let (net, warnings) = start(settings);
    let mut packets = packets_during(|| {
        let mut pair = connect(&*net, &*net).unwrap();
        sizes.iter().for_each(|&size| pair.send(size).unwrap());
    });
    assert_eq!(warnings.text(), "");
    packets.retain(|packet| (WRITE_FIRST..=WRITE_ONLY_WITH_IMMEDIATE).contains(&packet.opcode));
    packets
}

fn opcodes(packets: &[Packet]) -> Vec<u8> {
    let mut opcodes: Vec<_> = packets.iter().map(|packet| packet.opcode).collect();
    opcodes.retain(|&opcode| opcode >= WRITE_LAST);
    opcodes
}

#[test]
fn by_default_a_route_over_ipv4_is_proved_and_a_message_is_one_write_with_immediate() {
    let packets = writes(&[], &[10, 10_000]);
    assert_eq!(
        opcodes(&packets),
        [WRITE_ONLY, WRITE_ONLY_WITH_IMMEDIATE, WRITE_LAST_WITH_IMMEDIATE]
    );
    assert!(packets.iter().all(|packet| !packet.is_ipv6 && packet.traffic_class == 0));
}

#[test]
fn adaptive_routing_sends_the_body_of_a_large_message_as_a_plain_write() {
    let packets = writes(&[("NCCL_IB_ADAPTIVE_ROUTING", "1")], &[8192, 10_000]);
    let expected = [WRITE_ONLY, WRITE_LAST_WITH_IMMEDIATE, WRITE_LAST, WRITE_ONLY_WITH_IMMEDIATE];
    assert_eq!(opcodes(&packets), expected);
}

#[test]
fn messages_take_the_queue_pairs_in_turn() {
    let mut packets = writes(&[("NCCL_IB_QPS_PER_CONNECTION", "4")], &[8; 8]);
    packets.retain(|packet| packet.opcode == WRITE_ONLY_WITH_IMMEDIATE);
    let turns: Vec<_> = packets.iter().map(|packet| packet.queue_pair).collect();
    assert_eq!((BTreeSet::from_iter(&turns).len(), &turns[..4]), (4, &turns[4..]));
}

#[test]
fn ends_that_differ_in_queue_pairs_take_the_larger_number() {
    let (one, most) = (start(&[]).0, start(&[("NCCL_IB_QPS_PER_CONNECTION", "128")]).0);
    let mut pair = connect(&*one, &*most).unwrap();
    let buffers = pair.buffers(8, 1);
    (0..300).for_each(|_| pair.transfer(buffers).unwrap());
}

#[test]
fn the_gid_index_and_traffic_class_reach_the_wire() {
    let settings = [("NCCL_IB_GID_INDEX", "0"), ("NCCL_IB_TC", "104"), ("NCCL_IB_SL", "3")];
    let packets = writes(&settings, &[10]);
    assert_eq!(packets.len(), 2);
    assert!(packets.iter().all(|packet| packet.is_ipv6 && packet.traffic_class == 104));
}

#[test]
fn an_index_that_the_port_lacks_gets_a_warning_and_the_default() {
    let (net, warnings) = start(&[("NCCL_IB_GID_INDEX", "3"), ("NCCL_IB_PKEY", "0x8001")]);
    let gids = ["NCCL_IB_GID_INDEX=3 is ignored on rxe0:1", "GID 1 = 192.0.2.1 (RoCE v2 on veth0)"];
    assert_says(warnings.text(), &gids);
    assert_says(warnings.text(), &["NCCL_IB_PKEY=32769 is ignored on rxe0:1"]);
    connect(&*net, &*net).unwrap().send(10).unwrap();
}

#[test]
fn relaxed_ordering_may_be_off_or_required() {
    for value in ["0", "1"] {
        let (net, _) = start(&[("NCCL_IB_PCI_RELAXED_ORDERING", value)]);
        connect(&*net, &*net).unwrap().send(10).unwrap();
    }
}

#[test]
fn the_hca_list_chooses_devices() {
    for (list, expected) in [("", "rxe0 rxe1 rxe2 rxe3"), ("^=rxe0,rxe2", "rxe1 rxe3")] {
        let (net, _) = start(&[("NCCL_IB_HCA", list)]);
        let names: Vec<_> = net.devices().iter().map(|device| &*device.name).collect();
        assert_eq!(names.join(" "), expected);
    }
    let (net, warnings) = try_start(&[("NCCL_IB_HCA", "mlx5")]);
    assert_says(net.err().unwrap(), &["no RDMA port is usable", "left out by NCCL_IB_HCA"]);
    assert_says(warnings.text(), &["NCCL_IB_HCA=mlx5 leaves none of rxe0:1, rxe1:1"]);
}
