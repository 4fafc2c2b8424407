//! Parsers for single values. Each gets trimmed text that is not empty.

use crate::Channel;
use std::time::Duration;

/// `FERRULE_DEVICE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU if there is one, else the host.
    #[default]
    Auto,
    /// Host memory.
    Host,
    /// A GPU.
    Cuda,
}

/// A decimal or `0x` integer.
pub fn parse_integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn word<T: Copy>(text: &str, words: &[(&str, T)]) -> Option<T> {
    words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
}

pub(super) fn text(text: &str) -> Option<String> {
    Some(text.into())
}

pub(super) fn device_kind(text: &str) -> Option<DeviceKind> {
    use DeviceKind::*;
    word(text, &[("auto", Auto), ("host", Host), ("cuda", Cuda)])
}

/// NCCL takes any integer but 0 as true.
pub(super) fn flag(text: &str) -> Option<bool> {
    parse_integer(text).map(|number| number != 0)
}

pub(super) fn strict_flag(text: &str) -> Option<bool> {
    word(text, &[("0", false), ("1", true)])
}

pub(super) fn count(text: &str) -> Option<u64> {
    u64::try_from(parse_integer(text)?).ok().filter(|&count| count > 0)
}

pub(super) fn within(least: i64, most: i64) -> impl Fn(&str) -> Option<i64> {
    move |text| parse_integer(text).filter(|number| (least..=most).contains(number))
}

pub(super) fn channels(text: &str) -> Option<u32> {
    Some(count(text)?.min(Channel::LIMIT.into()) as u32)
}

pub(super) fn buffer_size(text: &str) -> Option<u64> {
    count(text).filter(|bytes| (1 << 12..=1 << 30).contains(bytes))
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

/// One that a program can do without: not a fault, and not how launchers end a job.
pub(super) fn signal(text: &str) -> Option<i32> {
    use libc::{SIGHUP, SIGQUIT, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH};
    const NAMED: [(&str, i32); 6] = [
        ("USR1", SIGUSR1),
        ("USR2", SIGUSR2),
        ("HUP", SIGHUP),
        ("QUIT", SIGQUIT),
        ("URG", SIGURG),
        ("WINCH", SIGWINCH),
    ];
    let (text, real_time) = (text.to_ascii_uppercase(), libc::SIGRTMIN()..=libc::SIGRTMAX());
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let number = match name.strip_prefix("RTMIN") {
        Some("") => *real_time.start(),
        Some(rest) => real_time.start() + i32::from(rest.strip_prefix('+')?.parse::<u8>().ok()?),
        None => word(name, &NAMED).or_else(|| text.parse().ok())?,
    };
    (real_time.contains(&number) || NAMED.iter().any(|named| named.1 == number)).then_some(number)
}

pub(super) fn net_timeout(text: &str) -> Option<Duration> {
    seconds(text).filter(|time| (0.1..=86_400.0).contains(&time.as_secs_f64()))
}

pub(super) fn port_range(text: &str) -> Option<(u16, u16)> {
    let (low, high) = text.split_once('-')?;
    Some((low.trim().parse().ok()?, high.trim().parse().ok()?))
        .filter(|&(low, high)| 0 < low && low <= high)
}

pub(super) fn host_and_port(text: &str) -> Option<(String, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?,
        None if host.contains(':') => return None,
        None => host,
    };
    Some((host.to_owned(), port.parse().ok()?)).filter(|(host, port)| !host.is_empty() && *port > 0)
}

pub(super) fn socket_family(text: &str) -> Option<String> {
    Some(text.to_ascii_uppercase()).filter(|family| family == "AF_INET" || family == "AF_INET6")
}

pub(super) fn path_level(text: &str) -> Option<String> {
    const NAMES: [&str; 10] =
        ["LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"];
    Some(text.to_ascii_uppercase())
        .filter(|level| NAMES.contains(&level.as_str()) || level.parse::<u32>().is_ok())
}
