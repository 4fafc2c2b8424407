//! Strangers on the ports of a job that is running.

use super::job::{DEADLINE, Fabric, Job, Puppet, eventually};
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

const CROWD: usize = 1000;

/// The loopback ports on which this rank's own process listens.
fn ports(rank: &Puppet) -> Result<Vec<SocketAddr>> {
    const LISTENING: &str = "0A";
    let links = fs::read_dir(rank.file("fd"))?.flatten().flat_map(|fd| fs::read_link(fd.path()));
    let links: Vec<_> = links.collect();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_its = links.contains(&format!("socket:[{}]", fields.get(9)?).into());
        let port = u16::from_str_radix(fields[1].strip_prefix("0100007F:")?, 16).ok()?;
        (is_its && fields[3] == LISTENING).then_some((Ipv4Addr::LOCALHOST, port).into())
    };
    Ok(fs::read_to_string(rank.file("net/tcp"))?.lines().filter_map(port).collect())
}

/// Its descriptors, and the KiB of its heap and stacks.
fn burden(rank: &Puppet) -> Result<[usize; 2]> {
    let status = fs::read_to_string(rank.file("status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let kib = line.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?;
    Ok([fs::read_dir(rank.file("fd"))?.count(), kib])
}

/// Connects, and says as much of `words` as the kernel takes at once.
fn say(port: SocketAddr, words: &[u8]) -> Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&port, DEADLINE)?;
    stream.set_nonblocking(true)?;
    let _ = stream.write(words);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

fn is_turned_away(mut stream: TcpStream) -> Result<()> {
    stream.set_read_timeout(Some(DEADLINE))?;
    match stream.read_to_end(&mut Vec::new()) {
        Err(cause) if cause.kind() != ErrorKind::ConnectionReset => Err(cause.into()),
        _ => Ok(()),
    }
}

fn allow_a_crowd() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to one `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
}

pub(super) fn a_job_goes_on_among_strangers(fabric: Fabric) -> Result<()> {
    allow_a_crowd();
    let job = Job::new(fabric, 3, &[])?;
    let host = &job.ranks[0];
    let [control] = ports(host)?[..] else { bail!("a process has one control port") };
    job.all("work 5")?;
    let before = burden(host)?;

    job.ranks.iter().try_for_each(|rank| rank.tell("work 20"))?;
    let silent = (0..CROWD).map(|_| say(control, b"")).collect::<Result<Vec<_>>>()?;
    let huge_length = [&u64::MAX.to_le_bytes()[..], &vec![0; 4 << 20]].concat();
    is_turned_away(say(control, &huge_length)?)?;
    is_turned_away(say(control, &b"GET / HTTP/1.1\r\n".repeat(20))?)?;
    job.ranks.iter().try_for_each(|rank| rank.answer()?.ok().map(drop))?;
    // Those two came last, so the whole crowd has been accepted.
    let after = burden(host)?;
    let is_bounded = after[0] < before[0] + 600 && after[1] < before[1] + (8 << 10);
    ensure!(is_bounded, "descriptors and KiB went from {before:?} to {after:?}");

    // A data connection's port is open until its peer comes, so strangers can get ahead of that.
    job.all("abort")?;
    job.init()?;
    host.tell("recv 100000 1")?;
    let data = eventually(|| {
        let mut others = ports(host)?.into_iter().filter(|port| *port != control);
        others.next().context("it does not listen for data")
    })?;
    let lurking = (0..100).map(|_| say(data, b"")).collect::<Result<Vec<_>>>()?;
    let talker = say(data, &huge_length)?;
    job.ranks[1].must("send 100000 0")?;
    host.answer()?.ok()?;
    is_turned_away(talker)?;
    job.all("work 5")?;
    drop((silent, lurking));
    job.all("destroy")
}
