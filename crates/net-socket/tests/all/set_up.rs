use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use ferrule_net::{ErrorKind, Handle};
use ferrule_net_socket::bind_listener;

use super::*;

fn address_in(handle: &Handle) -> SocketAddr {
    ([127, 0, 0, 1], u16::from_le_bytes([handle.0[40], handle.0[41]])).into()
}

#[test]
fn ipv6_carries_messages() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this kernel has no IPv6 on loopback");
    }
    let (_, mut receiver) = pair(&[("NCCL_SOCKET_FAMILY", "AF_INET6")]);
    assert!(receive(&mut *receiver, 1).unwrap_err().message().contains("[::1]"));
    assert_carries(&mut pair(&[("NCCL_SOCKET_FAMILY", "AF_INET6")]));
}

#[test]
fn strangers_do_not_hold_up_the_peer() {
    let net = start(&[]).unwrap();
    let (handle, mut listener) = net.listen(0).unwrap();
    // The peer calls first but is slow to speak, so the strangers crowd it out and it calls again.
    let mut connector = net.connect(0, &handle).unwrap();
    let mut strangers = Vec::new();
    for says in [&b""[..], b"GET", &[0xFF; 4000]].repeat(40) {
        strangers.push(TcpStream::connect(address_in(&handle)).unwrap());
        strangers.last().unwrap().write_all(says).unwrap();
        assert!(listener.accept().unwrap().is_none());
    }
    assert_carries(&mut meet(&mut *connector, &mut *listener).unwrap());
}

#[test]
fn a_wrong_token_is_refused_and_the_right_one_still_works() {
    let net = start(&[]).unwrap();
    let (handle, mut listener) = net.listen(0).unwrap();
    let mut forged = handle;
    forged.0[10] ^= 1;
    let error = meet(&mut *net.connect(0, &forged).unwrap(), &mut *listener).err().unwrap();
    assert!(error.message().contains("refused our token"), "{error}");
    assert_carries(&mut meet(&mut *net.connect(0, &handle).unwrap(), &mut *listener).unwrap());
}

#[test]
fn a_listener_that_has_gone_is_a_closed_peer() {
    let net = start(&[]).unwrap();
    let (handle, listener) = net.listen(0).unwrap();
    let mut connector = net.connect(0, &handle).unwrap();
    drop(listener);
    assert_eq!(wait(|| connector.poll()).err().unwrap().kind(), ErrorKind::Closed);
}

#[test]
fn bad_handles_devices_and_settings_are_named() {
    let net = start(&[("FERRULE_NET_SPEED", " 25000 ")]).unwrap();
    assert_eq!(net.devices()[0].speed_mbps, 25_000);
    assert!(net.connect(0, &Handle::default()).err().unwrap().message().contains("the handle"));
    assert!(net.listen(1).err().unwrap().message().contains("no device 1"));
    for (name, value) in [
        ("FERRULE_NET_SPEED", "25G"),
        ("FERRULE_NET_SPEED", "0"),
        ("FERRULE_PORT_RANGE", "5000"),
        ("FERRULE_PORT_RANGE", "9-8"),
        ("FERRULE_PORT_RANGE", "1-65536"),
        ("NCCL_SOCKET_IFNAME", "nosuch"),
    ] {
        let error = start(&[(name, value)]).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        assert!(error.message().starts_with(&format!("{name}={value} ")), "{error}");
    }
}

#[test]
fn listeners_stay_within_the_port_range_until_it_is_full() {
    // Below the ports that the kernel hands out to other tests.
    let net = start(&[("FERRULE_PORT_RANGE", "21870-21877")]).unwrap();
    let listeners: Vec<_> = (0..20).map_while(|_| net.listen(0).ok()).collect();
    assert!((1..=8).contains(&listeners.len()));
    assert!(listeners.iter().all(|(h, _)| (21870..=21877).contains(&address_in(h).port())));

    let port = address_in(&listeners[0].0).port();
    let error = bind_listener(([127, 0, 0, 1], 0).into(), Some(&(port..=port))).unwrap_err();
    assert!(error.message().contains("no port of FERRULE_PORT_RANGE"), "{error}");
}
