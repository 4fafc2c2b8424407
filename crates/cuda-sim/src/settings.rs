//! The simulator's settings, read once from the environment.

use crate::error::{Code, Result};
use std::env;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) struct Settings {
    pub gpus: Option<usize>,
    pub topology: Option<PathBuf>,
    pub multiprocessors: Option<usize>,
    pub memory_bytes: usize,
    pub driver_version: i32,
    pub weak_seed: Option<u64>,
    /// How long kernels may do nothing but spin while they hold something else up.
    pub patience: Duration,
    pub hardware_queues: usize,
    pub vmm: bool,
    pub broken_p2p: bool,
    /// Calls that fail, by their name with or without its version.
    pub failures: Vec<(String, Code)>,
    /// A port that fails, and the messages that it sends from GPU memory before.
    pub nic_fault: Option<(usize, u64)>,
    /// Whether its connections then only stop moving, with no error.
    pub nic_silent: bool,
    pub print_counters: bool,
}

fn read<T>(name: &str, allowed: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let refuse = || Code::INVALID_VALUE.because(format_args!("{name}={value}: expected {allowed}"));
    let value = Some(value.trim()).filter(|value| !value.is_empty());
    value.map(|value| parse(value).ok_or_else(refuse)).transpose()
}

fn number<T>(name: &str, least: T, most: T) -> Result<Option<T>>
where
    T: FromStr + PartialOrd + std::fmt::Display,
{
    let parse = |text: &str| text.parse().ok().filter(|value| (&least..=&most).contains(&value));
    read(name, &format!("a number from {least} to {most}"), parse)
}

fn switch(name: &str, default: bool) -> Result<bool> {
    Ok(number(name, 0, 1)?.map_or(default, |value| value == 1))
}

fn failure(entry: &str) -> Option<(String, Code)> {
    let (call, code) = entry.split_once(':')?;
    Some((call.trim().to_owned(), Code(code.trim().parse().ok().filter(|&code| code > 0)?)))
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Settings> {
        let failures = |list: &str| list.split(',').map(failure).collect();
        let fault = |text: &str| {
            let (port, messages) = text.split_once(':')?;
            Some((port.parse().ok()?, messages.parse().ok()?))
        };
        let patience = number("FERRULE_SIM_PATIENCE", 0.01, 1e6)?.unwrap_or(10.0);
        Ok(Settings {
            gpus: number("FERRULE_SIM_GPUS", 0, 64)?,
            topology: env::var_os("FERRULE_SIM_TOPOLOGY").filter(|p| !p.is_empty()).map(Into::into),
            multiprocessors: number("FERRULE_SIM_SMS", 1, 1024)?,
            memory_bytes: number("FERRULE_SIM_MEMORY_MIB", 1, 1 << 20)?.unwrap_or(8192) << 20,
            driver_version: number("FERRULE_SIM_DRIVER_VERSION", 9000, 99990)?.unwrap_or(13000),
            weak_seed: number("FERRULE_SIM_WEAK", 0, u64::MAX)?,
            patience: Duration::from_secs_f64(patience),
            hardware_queues: number("CUDA_DEVICE_MAX_CONNECTIONS", 1, 32)?.unwrap_or(8),
            vmm: switch("FERRULE_SIM_VMM", true)?,
            broken_p2p: switch("FERRULE_SIM_BROKEN_P2P", false)?,
            failures: read("FERRULE_SIM_FAIL", "CALL:CODE,…", failures)?.unwrap_or_default(),
            nic_fault: read("FERRULE_SIM_NIC_FAULT", "PORT:MESSAGES", fault)?,
            nic_silent: switch("FERRULE_SIM_NIC_SILENT", false)?,
            print_counters: switch("FERRULE_SIM_COUNTERS", false)?,
        })
    }
}
