//! Latency and bandwidth, with a thread or a host at each end.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::link::Message;
use super::rig::{Checked, Rig, Role};
use super::{Options, Outcome, Peer, supervise};
use crate::{Error, ErrorKind, Net, Result};

const SIZES: [usize; 5] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];
/// A figure is the median of this many batches, each at least this long.
const BATCHES: usize = 3;
const BATCH: Duration = Duration::from_millis(20);

/// How fast messages of one size go.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Speed {
    /// Their size.
    pub bytes: usize,
    /// Half the time of one message there and one back, in microseconds.
    pub latency_us: f64,
    /// In GB/s, one way, with up to eight messages in flight.
    pub bandwidth: f64,
}

/// Measures sizes from 8 bytes to 16 MiB, and checks what arrives. With a [`Peer`], each host gets
/// the bandwidth that it received.
pub fn measure(net: Arc<dyn Net>, options: &Options) -> Result<Vec<Speed>> {
    let mut options = options.clone();
    let mut follower = None;
    if options.peer.is_none() {
        let [leader, other] = Peer::pair().map_err(|error| Error::io("making a line", &error))?;
        let device = options.peer_device.take().unwrap_or(options.device);
        let (net, theirs) = (net.clone(), Options { device, peer: Some(other), ..options.clone() });
        let started = thread::Builder::new().spawn(move || measure(net, &theirs));
        follower = Some(started.map_err(|error| Error::io("starting a thread", &error))?);
        options.peer = Some(leader);
    }
    let (ending, speeds) = supervise(Rig::new(net, options, Role::Both), |rig| {
        let limit = rig.at_most(usize::MAX)?;
        SIZES.into_iter().filter(|&size| size <= limit).map(|size| speed(rig, size)).collect()
    });
    let _ = follower.map(thread::JoinHandle::join);
    match ending.outcome {
        Outcome::Failed(why) => Err(Error::new(ErrorKind::System, why)),
        _ => Ok(speeds.unwrap_or_default()),
    }
}

fn speed(rig: &Rig, bytes: usize) -> Checked<Speed> {
    let window = ((8 << 20) / bytes).clamp(2, 8);
    let messages = vec![Message::exact(bytes); window];
    let [first, second] = rig.options.roles().map(|role| rig.link_as(role, &messages));
    let (mut links, mut moved) = ([first?, second?], [0; 2]);
    let mut advance = |way: usize, messages| {
        moved[way] += messages;
        links[way].aim_for(moved[way]);
        links[way].drive(rig)
    };
    let round_trip = time(rig, |count| (0..2 * count).try_for_each(|turn| advance(turn % 2, 1)))?;
    let streams = [time(rig, |count| advance(0, count))?, time(rig, |count| advance(1, count))?];
    links.iter_mut().try_for_each(|link| link.finish(rig).and_then(|()| link.deregister()))?;
    let received = streams[usize::from(links[1].receives.is_here())];
    Ok(Speed {
        bytes,
        latency_us: round_trip * 1e6 / 2.0,
        bandwidth: bytes as f64 / received / 1e9,
    })
}

/// The seconds for one of the repetitions that `batch` makes. Both ends make as many.
fn time(rig: &Rig, mut batch: impl FnMut(usize) -> Checked) -> Checked<f64> {
    let (mut count, mut times) = (1, Vec::new());
    rig.meet()?;
    while times.len() < BATCHES {
        let start = Instant::now();
        batch(count)?;
        let took = start.elapsed();
        if rig.at_either_end(took >= BATCH)? {
            times.push(took.as_secs_f64() / count as f64);
        } else {
            // Those before were slow for another reason, such as a connection made on first use.
            times.clear();
            count *= 2;
        }
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
