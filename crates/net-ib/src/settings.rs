//! NCCL's `NCCL_IB_*` settings. A bad value gets a warning and the default.

use std::ops::RangeInclusive;
use std::time::Duration;

use ferrule_net::Host;

use crate::HcaList;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) is_disabled: bool,
    pub(crate) adapters: HcaList,
    pub(crate) gid_index: Option<u8>,
    /// A packet is sent again after 4.096 µs times two to this power; 0 means never.
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) pkey_index: u16,
    pub(crate) queue_pairs: u8,
    /// `None` means "where libibverbs has it".
    pub(crate) relaxed_ordering: Option<bool>,
    /// `None` means "on InfiniBand, and not on RoCE".
    pub(crate) adaptive_routing: Option<bool>,
}

impl Settings {
    pub(crate) fn read(host: &Host) -> Self {
        const ANY: RangeInclusive<i64> = i64::MIN..=i64::MAX;
        let number = |name, allowed| number(host, name, allowed);
        let adapters = host.setting("NCCL_IB_HCA").and_then(|list| {
            HcaList::parse(&list).or_else(|| {
                ignore(host, "NCCL_IB_HCA", &list, "a list such as =mlx5_0:1,mlx5_1");
                None
            })
        });
        // NCCL's own defaults, which scripts do spell out, are negative where they mean "choose".
        let chosen = |name, most| number(name, -2..=most).filter(|&value| value >= 0);
        Self {
            is_disabled: number("NCCL_IB_DISABLE", ANY).is_some_and(|value| value != 0),
            adapters: adapters.unwrap_or_default(),
            gid_index: chosen("NCCL_IB_GID_INDEX", 255).map(|index| index as u8),
            timeout: match number("NCCL_IB_TIMEOUT", 0..=i64::MAX).unwrap_or(20) {
                32.. => 0,
                exponent => exponent as u8,
            },
            retries: number("NCCL_IB_RETRY_CNT", 0..=7).unwrap_or(7) as u8,
            service_level: chosen("NCCL_IB_SL", 15).unwrap_or(0) as u8,
            traffic_class: chosen("NCCL_IB_TC", 255).unwrap_or(0) as u8,
            pkey_index: number("NCCL_IB_PKEY", 0..=0xFFFF).unwrap_or(0) as u16,
            queue_pairs: number("NCCL_IB_QPS_PER_CONNECTION", 1..=128).unwrap_or(1) as u8,
            relaxed_ordering: number("NCCL_IB_PCI_RELAXED_ORDERING", 0..=2)
                .and_then(|value| (value < 2).then_some(value == 1)),
            adaptive_routing: chosen("NCCL_IB_ADAPTIVE_ROUTING", 1).map(|value| value == 1),
        }
    }

    /// How long an adapter keeps trying a silent path, or `None` for ever.
    pub(crate) fn patience(&self) -> Option<Duration> {
        let one_try = Duration::from_nanos(4096 << self.timeout);
        (self.timeout > 0).then(|| one_try * (u32::from(self.retries) + 1))
    }
}

fn number(host: &Host, name: &str, allowed: RangeInclusive<i64>) -> Option<i64> {
    let text = host.setting(name)?.to_ascii_lowercase();
    let (digits, radix) = text.strip_prefix("0x").map_or((&*text, 10), |digits| (digits, 16));
    let value = i64::from_str_radix(digits, radix).ok().filter(|value| allowed.contains(value));
    if value.is_none() {
        let allowed = match allowed.into_inner() {
            (_, i64::MAX) => "a whole number".into(),
            (least, most) => format!("{} to {most}", least.max(0)),
        };
        ignore(host, name, &text, &allowed);
    }
    value
}

fn ignore(host: &Host, name: &str, value: &str, allowed: &str) {
    host.warn(format_args!("{name}={value} is not valid: it takes {allowed}; using the default"));
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;

    /// The settings, and the warnings that reading them gave.
    fn read(settings: &[(&str, &str)]) -> (Settings, Vec<String>) {
        let (values, log) = (Host::with_settings(settings), Arc::new(Mutex::new(Vec::new())));
        let lines = log.clone();
        let host = Host::new(
            move |_, line| lines.lock().unwrap().push(line.to_owned()),
            move |name| values.setting(name),
        );
        let settings = Settings::read(&host);
        (settings, log.lock().unwrap().clone())
    }

    #[test]
    fn the_defaults_are_nccls_and_may_be_spelled_out() {
        let (unset, _) = read(&[]);
        assert_eq!((unset.timeout, unset.retries, unset.queue_pairs), (20, 7, 1));
        assert_eq!(unset.patience().unwrap().as_secs(), 34);
        let (spelled, warnings) = read(&[
            ("NCCL_IB_DISABLE", "0"),
            ("NCCL_IB_GID_INDEX", "-1"),
            ("NCCL_IB_SL", "-1"),
            ("NCCL_IB_PCI_RELAXED_ORDERING", "2"),
            ("NCCL_IB_ADAPTIVE_ROUTING", "-2"),
        ]);
        assert_eq!((format!("{spelled:?}"), warnings), (format!("{unset:?}"), vec![]));
    }

    #[test]
    fn timeouts_of_0_and_above_31_are_infinite() {
        for (value, is_finite) in [("0", false), ("31", true), ("32", false), ("1000", false)] {
            assert_eq!(read(&[("NCCL_IB_TIMEOUT", value)]).0.patience().is_some(), is_finite);
        }
    }

    #[test]
    fn a_bad_value_gets_a_warning_and_the_default() {
        let (settings, warnings) = read(&[
            ("NCCL_IB_RETRY_CNT", "13"),
            ("NCCL_IB_TC", "0x6A"),
            ("NCCL_IB_QPS_PER_CONNECTION", "many"),
            ("NCCL_IB_HCA", "mlx5_0:x"),
        ]);
        assert_eq!((settings.retries, settings.traffic_class, settings.queue_pairs), (7, 106, 1));
        assert!(settings.adapters.admits("any", 1));
        assert_eq!(warnings.len(), 3);
        assert_eq!(
            warnings[1],
            "NCCL_IB_RETRY_CNT=13 is not valid: it takes 0 to 7; using the default"
        );
    }
}
