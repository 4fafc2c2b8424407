//! The checks, one function for each promise of the contract.

use std::time::Duration;

use super::link::{BLANK, Link, Message};
use super::rig::{Checked, Rig, ensure};
use super::{Outcome, victim};
use crate::{Error, Memory, MemoryKind, Region};

pub(super) type Check = fn(&Rig) -> Checked;

pub(super) const ALL: &[(&str, Check)] = &[
    ("properties", properties),
    ("listening", listening),
    ("sizes", sizes),
    ("empty messages", empty_messages),
    ("huge message", huge_message),
    ("order", order),
    ("oversized receives", oversized_receives),
    ("undersized receive", undersized_receive),
    ("tags", tags),
    ("full queues", full_queues),
    ("registration", registration),
    ("close after send", close_after_send),
    ("close in flight", close_in_flight),
    ("lost peer", lost_peer),
    (KILLED_PEER, victim::killed_peer),
];

pub(super) const KILLED_PEER: &str = "killed peer";

/// How long to watch for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(30);

fn properties(rig: &Rig) -> Checked {
    let device = rig.device()?;
    ensure!(!rig.net.name().is_empty(), "the network has no name");
    ensure!(!device.name.is_empty(), "the device has no name");
    for (field, value) in [
        ("speed_mbps", device.speed_mbps as usize),
        ("max_requests", device.max_requests),
        ("max_group", device.max_group),
        ("max_message", device.max_message),
        ("max_connections", device.max_connections),
    ] {
        ensure!(value > 0, "{field} is 0");
    }
    if let Some(path) = &device.pci_path {
        ensure!(path.exists(), "its PCI path {} does not exist", path.display());
    }
    let beyond = rig.net.devices().len();
    ensure!(
        rig.net.listen(beyond).is_err(),
        "it listens on device {beyond}, which it does not have"
    );
    Ok(())
}

fn listening(rig: &Rig) -> Checked {
    let (first, mut listener) = rig.net.listen(rig.options.device)?;
    let (second, _other) = rig.net.listen(rig.options.device)?;
    ensure!(first != second, "two listeners have the same handle");
    let accepted = rig.poll_for(A_WHILE, || listener.accept())?;
    ensure!(accepted.is_none(), "accept gave a connection that nobody made");
    Ok(())
}

fn sizes(rig: &Rig) -> Checked {
    let limit = rig.at_most(2 << 20)?;
    let around_powers = (1..=20).flat_map(|power| (1 << power) - 1..=(1 << power) + 1);
    let messages = around_powers.filter(|&size| size <= limit).map(Message::exact);
    rig.transfer(&messages.collect::<Vec<_>>())
}

fn empty_messages(rig: &Rig) -> Checked {
    rig.transfer(&[0, 0, 5, 0, 9, 0].map(Message::exact))
}

fn huge_message(rig: &Rig) -> Checked {
    rig.transfer(&[rig.at_most(usize::MAX)?, 1].map(Message::exact))
}

/// Equal sizes can be swapped without any size being wrong; small ones may overtake large ones.
fn order(rig: &Rig) -> Checked {
    let large = rig.at_most(300_000)?;
    let messages = (0..300).map(|i| Message::exact(if i % 50 == 49 { large } else { 64 }));
    rig.transfer(&messages.collect::<Vec<_>>())
}

fn oversized_receives(rig: &Rig) -> Checked {
    let room = rig.at_most(1 << 20)?;
    let sizes = [0, 1, 1, room / 1000, room / 2, 7, room - 1];
    rig.transfer(&sizes.map(|size| Message { size, room, tag: 0 }))
}

fn undersized_receive(rig: &Rig) -> Checked {
    let mut link = rig.link(&[Message { size: 48, room: 32, tag: 0 }])?;
    let is_received = |link: &Link| !link.receives.done.is_empty();
    let outcome = rig.poll_for(rig.options.patience, || {
        link.step()?;
        Ok::<_, Error>((is_received(&link) || rig.is_awaited()).then_some(()))
    });
    let is_reported = rig.at_either_end(outcome.is_err())?;
    link.receiver = None;
    ensure!(link.is_blank_from(32)?, "48 bytes overran a receive of 32");
    ensure!(!is_received(&link), "a receive of 32 bytes succeeded with a message of 48");
    ensure!(is_reported, "neither end reported a message of 48 bytes to a receive of 32");
    Ok(())
}

/// Tags leave the order of single receives alone, and choose the buffer within a group.
fn tags(rig: &Rig) -> Checked {
    rig.transfer(&[7, 3, i32::MAX, 0].map(|tag| Message { size: 16, room: 16, tag }))?;
    let count = rig.device()?.max_group.min(8);
    if count < 2 {
        return Ok(());
    }
    let group = (0..count).map(|i| Message { size: 10 + i, room: 32, tag: 100 + i as i32 });
    let mut link = rig.link(&group.collect::<Vec<_>>())?;
    if let Some(mut receiver) = link.receiver.take() {
        let reversed: Vec<_> = link.receives.buffers.iter().rev().copied().collect();
        // SAFETY: the buffers are registered, and `receiver` is dropped before `link`.
        let request =
            rig.wait("irecv_group", || Ok(unsafe { receiver.irecv_group(&reversed) }?))?;
        let mut sizes = vec![usize::MAX; count];
        rig.wait("a grouped receive", || {
            link.step()?;
            Ok(receiver.test_group(request, &mut sizes)?.then_some(()))
        })?;
        link.receives.done.extend(sizes.iter().rev());
        link.receiver = Some(receiver);
    }
    link.finish(rig)
}

/// A full queue says "not now"; it neither fails nor loses a message.
fn full_queues(rig: &Rig) -> Checked {
    let count = 4 * rig.device()?.max_requests.min(1024);
    let messages = vec![Message::exact(rig.at_most(4096)?); count];
    let mut link = rig.link(&messages)?;
    link.window = count;
    link.post_sends()?;
    rig.meet()?;
    link.post_receives()?;
    link.finish(rig)
}

fn registration(rig: &Rig) -> Checked {
    let mut link = rig.link(&[Message::exact(rig.at_most(10_000)?)])?;
    link.deregister()?;
    // Overlapping, unaligned regions come and go, leaving the one that is used.
    let (whole, mut regions) = (link.receives.block.memory(), Vec::new());
    if let Some(receiver) = &mut link.receiver {
        // SAFETY: the memory outlives the receiver.
        let register = |skip| unsafe { receiver.register(without_first(whole, skip)) };
        regions = (0..32).map(register).collect::<Result<_, _>>()?;
    }
    link.register()?;
    for region in regions {
        link.receiver.iter_mut().try_for_each(|receiver| receiver.deregister(region))?;
    }
    link.finish(rig)?;
    link.deregister()?;

    if !rig.at_either_end(rig.device()?.registration_pins || rig.options.memory.is_some())? {
        let mut link = rig.link(&[Message::exact(100)])?;
        link.deregister()?;
        for buffer in link.sends.buffers.iter_mut().chain(&mut link.receives.buffers) {
            buffer.region = Region::NONE;
        }
        link.finish(rig)?;
    }
    Ok(())
}

fn without_first(memory: Memory, bytes: usize) -> Memory {
    let kind = match memory.kind {
        MemoryKind::DmaBuf { fd, offset } => {
            MemoryKind::DmaBuf { fd, offset: offset + bytes as u64 }
        }
        kind => kind,
    };
    Memory { ptr: memory.ptr.wrapping_add(bytes), len: memory.len - bytes, kind }
}

/// A rank may leave as soon as its last send is done.
fn close_after_send(rig: &Rig) -> Checked {
    let mut link = rig.link(&[rig.at_most(1 << 20)?, 1000].map(Message::exact))?;
    rig.wait("the sends", || {
        link.step()?;
        Ok(link.sends.is_finished().then_some(()))
    })?;
    link.sender = None;
    link.sends.block.fill(0)?;
    link.finish(rig)
}

fn close_in_flight(rig: &Rig) -> Checked {
    let mut link = rig.link(&[Message::exact(rig.at_most(1 << 20)?); 4])?;
    link.post_receives()?;
    rig.meet()?;
    link.post_sends()?;
    rig.meet()?;
    link.receiver = None;
    link.receives.block.fill(BLANK)?;
    rig.meet()?;
    // The sender may or may not notice.
    let _ = rig.poll_for(A_WHILE, || link.step().map(|()| None::<()>));
    link.sender = None;
    rig.meet()?;
    ensure!(link.is_blank_from(0)?, "a buffer was written after its receiver was closed");
    rig.transfer(&[Message::exact(8)])
}

fn lost_peer(rig: &Rig) -> Checked {
    let mut link = rig.link(&[Message::exact(8)])?;
    link.post_receives()?;
    rig.meet()?;
    link.sender = None;
    rig.meet()?;
    expect_loss(rig, &mut link)
}

/// The sender of `link` has gone without sending its last message.
pub(super) fn expect_loss(rig: &Rig, link: &mut Link) -> Checked {
    if !link.receives.is_here() {
        return Ok(());
    }
    let outcome = rig.poll_for(rig.options.patience / 4, || {
        link.step().map(|()| link.receives.is_finished().then_some(()))
    });
    match outcome {
        Err(_) => Ok(()),
        Ok(Some(())) => {
            Err(Outcome::Failed("a receive succeeded after its sender had gone".into()))
        }
        // RDMA cannot tell. A host has other means of finding a dead rank.
        Ok(None) => Err(Outcome::Noted("a receive is not told that its sender has gone".into())),
    }
}
