//! The TCP back end over loopback.

mod fork;
mod messages;
mod set_up;

use std::time::{Duration, Instant};

use ferrule_net::{Buffer, Connector, Host, Listener, Net, Receiver, Region, Result, Sender};

const STRIPED: &[(&str, &str)] = &[("NCCL_SOCKET_NTHREADS", "2"), ("NCCL_NSOCKS_PERTHREAD", "3")];

fn start(settings: &[(&str, &str)]) -> Result<Box<dyn Net>> {
    let settings = [&[("NCCL_SOCKET_IFNAME", "=lo")], settings].concat();
    ferrule_net_socket::init(Host::with_settings(&settings))
}

/// Polls until there is an answer.
fn wait<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(answer) = poll()? {
            return Ok(answer);
        }
        assert!(Instant::now() < deadline, "no answer in 60 s");
        std::thread::yield_now();
    }
}

type Ends = (Box<dyn Sender>, Box<dyn Receiver>);

fn meet(connector: &mut dyn Connector, listener: &mut dyn Listener) -> Result<Ends> {
    let receiver = wait(|| connector.poll().and_then(|_| listener.accept()))?;
    Ok((wait(|| connector.poll())?, receiver))
}

fn pair(settings: &[(&str, &str)]) -> Ends {
    let net = start(settings).unwrap();
    let (handle, mut listener) = net.listen(0).unwrap();
    meet(&mut *net.connect(0, &handle).unwrap(), &mut *listener).unwrap()
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|i| (i + seed) as u8).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// The buffers below are leaked, so they outlive any request.
fn send(sender: &mut dyn Sender, bytes: &[u8]) -> Result<ferrule_net::Request> {
    let bytes = bytes.to_vec().leak();
    // SAFETY: the copy lives forever.
    wait(|| unsafe { sender.isend(Buffer::new(bytes.as_ptr(), bytes.len(), Region::NONE)) })
}

fn receive(receiver: &mut dyn Receiver, room: usize) -> Result<Vec<u8>> {
    let bytes = vec![0xEE; room].leak();
    let buffer = Buffer::new(bytes.as_mut_ptr(), room, Region::NONE);
    // SAFETY: the buffer lives forever, and is read only when done.
    let request = wait(|| unsafe { receiver.irecv(buffer) })?;
    let (message, rest) = bytes.split_at(wait(|| receiver.test(request))?);
    assert!(rest == vec![0xEE; rest.len()], "bytes beyond the message were written");
    Ok(message.to_vec())
}

fn assert_carries((sender, receiver): &mut Ends) {
    let request = send(&mut **sender, b"hello").unwrap();
    assert_eq!(wait(|| sender.test(request)).unwrap(), 5);
    assert_eq!(receive(&mut **receiver, 8).unwrap(), b"hello");
}
