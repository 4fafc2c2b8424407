//! How two hosts find each other, and make sure that they will run the same checks.

use super::args::Check;
use anyhow::{Context, Result, bail};
use ferrule_net::Abi;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

const GREETING: &str = "ferrule plugin check";
/// How long a caller has to greet, so that a stranger does not hold up the real one.
const GREETING_TIME: Duration = Duration::from_secs(2);
const LONGEST_GREETING: u64 = 1024;

/// The line to the other host, if there is to be one.
pub(super) fn meet(check: &Check, abis: &[Abi]) -> Result<Option<TcpStream>> {
    let abis: Vec<_> = abis.iter().map(Abi::to_string).collect();
    let terms = [
        ("Ferrule's version", env!("CARGO_PKG_VERSION").into()),
        ("the ABIs", abis.join(", ")),
        ("the checks", check.steps().join(", ")),
        ("--max-bytes", check.max_bytes.to_string()),
    ];
    let ours = terms.iter().fold(GREETING.to_owned(), |all, (_, term)| all + "\t" + term) + "\n";
    let (stream, theirs) = match (&check.listen, &check.connect) {
        (Some(at), _) => listen(at, &ours).with_context(|| format!("cannot listen at {at}"))?,
        (_, Some(to)) => {
            call(to, &ours, check.timeout).with_context(|| format!("cannot connect to {to}"))?
        }
        (None, None) => return Ok(None),
    };
    for ((what, here), there) in terms.iter().zip(theirs.split('\t').skip(1)) {
        if here != there {
            bail!(
                "the two hosts differ in {what}: {here} here, and {} there",
                there.escape_debug()
            );
        }
    }
    Ok(Some(stream))
}

fn listen(address: &str, ours: &str) -> io::Result<(TcpStream, String)> {
    let listener = TcpListener::bind(address)?;
    eprintln!("waiting for the other host at {}", listener.local_addr()?);
    loop {
        let (stream, from) = listener.accept()?;
        match greet(&stream, ours, GREETING_TIME) {
            Ok(theirs) => return Ok((stream, theirs)),
            Err(error) => eprintln!("turned {from} away: {error}"),
        }
    }
}

/// The other host may be started a little later than this one.
fn call(address: &str, ours: &str, patience: Duration) -> io::Result<(TcpStream, String)> {
    let start = Instant::now();
    let stream = loop {
        match TcpStream::connect(address) {
            Err(e)
                if e.kind() == io::ErrorKind::ConnectionRefused && start.elapsed() < patience =>
            {
                std::thread::sleep(Duration::from_millis(50));
            }
            connected => break connected?,
        }
    };
    greet(&stream, ours, patience).map(|theirs| (stream, theirs))
}

fn greet(mut stream: &TcpStream, ours: &str, patience: Duration) -> io::Result<String> {
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(ours.as_bytes())?;
    let mut line = Vec::new();
    #[expect(clippy::unbuffered_bytes, reason = "what follows the line is for the worker")]
    for byte in stream.take(LONGEST_GREETING).bytes() {
        match byte {
            Ok(b'\n') if line.starts_with(GREETING.as_bytes()) => {
                return Ok(String::from_utf8_lossy(&line).into());
            }
            Ok(byte) => line.push(byte),
            Err(_) => break,
        }
    }
    Err(io::Error::other(format!("it is not `{GREETING}`")))
}
