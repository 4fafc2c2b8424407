//! Times the TCP back end beside a bare loop over one plain socket, on loopback.
//!
//! Two threads send each other a message at once and wait for the other's, as two ranks do.
//! Run it as `cargo run --release -p ferrule-net-socket --example exchange`.

use std::error::Error;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use ferrule_net::{Buffer, Host, Net, Receiver, Region, Sender};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const SIZES: [usize; 5] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];
const REPETITIONS: usize = 15;

struct Peer {
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    bare: TcpStream,
}

impl Peer {
    fn through_the_back_end(&mut self, from: &[u8], into: &mut [u8]) -> Result<()> {
        let from = Buffer::new(from.as_ptr(), from.len(), Region::NONE);
        let into = Buffer::new(into.as_mut_ptr(), into.len(), Region::NONE);
        // SAFETY: both requests end here, unless an error ends the program.
        let (mut send, mut receive) =
            unsafe { (self.sender.isend(from)?, self.receiver.irecv(into)?) };
        while send.is_some() || receive.is_some() {
            if let Some(request) = send
                && self.sender.test(request)?.is_some()
            {
                send = None;
            }
            if let Some(request) = receive
                && self.receiver.test(request)?.is_some()
            {
                receive = None;
            }
        }
        Ok(())
    }

    fn through_the_bare_socket(&mut self, mut from: &[u8], mut into: &mut [u8]) -> Result<()> {
        let moved = |result: std::io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            result => result,
        };
        while !from.is_empty() || !into.is_empty() {
            if !from.is_empty() {
                from = &from[moved(self.bare.write(from))?..];
            }
            if !into.is_empty() {
                let count = moved(self.bare.read(into))?;
                into = &mut into[count..];
            }
        }
        Ok(())
    }

    /// For each size, the median microseconds of an exchange: ours, then the bare socket's.
    fn measure(mut self) -> Result<Vec<[f64; 2]>> {
        self.bare.set_nodelay(true)?;
        self.bare.set_nonblocking(true)?;
        let ways = [Self::through_the_back_end, Self::through_the_bare_socket];
        let mut medians = Vec::new();
        for size in SIZES {
            let (from, mut into) = (vec![1; size], vec![2; size]);
            let (rounds, mut times) = (((32 << 20) / size).min(1000), [vec![], vec![]]);
            for turn in 0..2 * REPETITIONS {
                let start = Instant::now();
                (0..rounds).try_for_each(|_| ways[turn % 2](&mut self, &from, &mut into))?;
                times[turn % 2].push(start.elapsed().as_secs_f64() * 1e6 / rounds as f64);
                assert!(from == into);
                into.fill(2);
            }
            times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
            medians.push(times.map(|times| times[REPETITIONS / 2]));
        }
        Ok(medians)
    }
}

fn connect(net: &dyn Net) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
    let (handle, mut listener) = net.listen(0)?;
    let (mut connector, mut receiver) = (net.connect(0, &handle)?, None);
    loop {
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
        if let Some(sender) = connector.poll()? {
            return Ok((sender, receiver.ok_or("connected before being accepted")?));
        }
    }
}

fn main() -> Result<()> {
    let net = ferrule_net_socket::init(Host::with_settings(&[("NCCL_SOCKET_IFNAME", "=lo")]))?;
    let (there, back) = (connect(&*net)?, connect(&*net)?);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let bare = TcpStream::connect(listener.local_addr()?)?;
    let one = Peer { sender: there.0, receiver: back.1, bare };
    let other = Peer { sender: back.0, receiver: there.1, bare: listener.accept()?.0 };

    let other = thread::spawn(|| other.measure());
    println!("{:>10} {:>12} {:>12} {:>7}", "bytes", "Socket µs", "bare µs", "ratio");
    for (size, [ours, bare]) in SIZES.iter().zip(one.measure()?) {
        println!("{size:>10} {ours:>12.1} {bare:>12.1} {:>7.2}", ours / bare);
    }
    other.join().map_err(|_| "the other thread panicked")?.map(drop)
}
