//! What one TCP stream carries between two hosts, with nothing else on the network.

use crate::shell;
use anyhow::{Context, Result};
use ferrule_testbed::Cluster;
use std::env;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::Stdio;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(300);
/// The best of these counts: a stall of the machine would lower the bound, and flatter us.
const WINDOWS: [Duration; 4] = [Duration::from_millis(400); 4];

/// The two ends are this program again, in the hosts.
#[derive(clap::Args)]
pub(super) struct Role {
    #[arg(long, hide = true)]
    stream_from: Option<IpAddr>,
    #[arg(long, hide = true)]
    stream_to: Option<SocketAddr>,
}

impl Role {
    /// Plays one end, and says whether that was asked for.
    pub(super) fn play(&self) -> io::Result<bool> {
        let mut data = vec![0; 1 << 20];
        if let Some(address) = self.stream_from {
            let listener = TcpListener::bind((address, 0))?;
            println!("{}", listener.local_addr()?);
            let (mut stream, _) = listener.accept()?;
            while stream.write_all(&data).is_ok() {}
        }
        if let Some(address) = self.stream_to {
            let mut stream = TcpStream::connect(address)?;
            stream.set_read_timeout(Some(Duration::from_secs(10)))?;
            let mut rate_over = |time| {
                let (started, mut bytes) = (Instant::now(), 0);
                while started.elapsed() < time {
                    bytes += stream.read(&mut data)?;
                }
                io::Result::Ok(bytes as f64 / started.elapsed().as_secs_f64())
            };
            rate_over(WARM_UP)?;
            let rates = WINDOWS.into_iter().map(rate_over).collect::<io::Result<Vec<_>>>()?;
            println!("{}", rates.into_iter().fold(0.0, f64::max));
        }
        Ok(self.stream_from.is_some() || self.stream_to.is_some())
    }
}

/// Bytes a second, from the first host to the second.
pub(super) fn measure(cluster: &Cluster) -> Result<f64> {
    let (program, source) = (env::current_exe()?, cluster.host(0));
    let mut sender = source.command(&program);
    sender.args(["cluster", "--stream-from", &source.address().to_string()]);
    let mut sender = sender.stdout(Stdio::piped()).spawn()?;
    let printed = sender.stdout.take().map(BufReader::new).and_then(|out| out.lines().next());
    let address = printed.context("the sender did not listen")??;
    let mut receiver = cluster.host(1).command(&program);
    let rate = shell::output(receiver.args(["cluster", "--stream-to", &address]))?;
    sender.wait()?;
    Ok(rate.trim().parse()?)
}
