//! NVIDIA's driver: its kernel module, its library, and the peer access that it allows.

use super::report::{Area, Host, some_of, tally};
use super::system::{System, field, read};
use crate::topo::counted;
use ferrule_cuda::{Driver, Error};
use std::path::Path;

/// What the kernel says, which takes none of the driver's code.
pub(super) fn examine_files(system: &System, host: &mut Host) {
    let banner = system.read("proc/driver/nvidia/version").unwrap_or_default();
    let mut words = banner.lines().next().unwrap_or_default().split_whitespace();
    let is_version =
        |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
    if let Some(version) = words.find(is_version) {
        host.fact("NVIDIA driver", version);
        host.on(Area::Driver).ok(format!("NVIDIA's kernel module is version {version}"));
    }
    let gpus = system.list("proc/driver/nvidia/gpus").into_iter();
    let firmware = gpus.filter_map(|(_, folder)| {
        field(&read(folder.join("information"))?, "Video BIOS").map(String::from)
    });
    host.fact("GPU firmware", tally("with", firmware));

    for gpu in system.gpus() {
        let owner = gpu.function.path("driver").read_link().ok();
        let mut notes = host.on(Area::Driver);
        match owner.as_ref().and_then(|owner| owner.file_name()?.to_str()) {
            Some("nvidia") => {}
            Some("nouveau") => notes.error(
                format!("{gpu} is held by nouveau, which has no CUDA"),
                "blacklist nouveau, install NVIDIA's driver and reboot",
            ),
            Some(other) => notes.note(
                format!("{gpu} is held by {other}"),
                "unless it is meant for a virtual machine, bind it to nvidia",
            ),
            None => notes.warning(
                format!("{gpu} has no kernel driver"),
                "install NVIDIA's driver 535 or later; if it is installed, `dmesg | grep NVRM` says \
                 why it passed this GPU over",
            ),
        }
    }
}

pub(super) fn examine_library(system: &System, host: &mut Host) {
    let path = system.variables.get("FERRULE_CUDA_DRIVER").map(Path::new);
    let outcome = Driver::load(path).and_then(|driver| match driver {
        Some(driver) => examine_devices(driver, system, host),
        None if system.gpus().count() == 0 => {
            host.on(Area::Driver).ok("no NVIDIA GPU: ranks work on host memory");
            Ok(())
        }
        None => {
            let on_bus = counted(system.gpus().count(), "GPU");
            host.on(Area::Driver).warning(
                format!("the PCI bus has {on_bus}, but CUDA finds none: ranks will work on host memory"),
                "check that libcuda.so.1 is installed and CUDA_VISIBLE_DEVICES hides nothing; start a \
                 container with `--gpus all`",
            );
            Ok(())
        }
    });
    if let Err(error) = outcome {
        host.on(Area::Driver).error(&error, remedy(&error));
    }
}

fn remedy(error: &Error) -> &'static str {
    const SYSTEM_NOT_READY: i32 = 802;
    const SYSTEM_DRIVER_MISMATCH: i32 = 803;
    const COMPAT_NOT_SUPPORTED_ON_DEVICE: i32 = 804;
    match error {
        Error::TooOld(_) | Error::Missing(_) => "upgrade the driver, or set FERRULE_DEVICE=host",
        Error::Load(_) => "reinstall the driver's libraries, or correct FERRULE_CUDA_DRIVER",
        Error::Call { code: SYSTEM_NOT_READY, .. } => {
            "start nvidia-fabricmanager, of the driver's own version: NVSwitch systems need it"
        }
        Error::Call { code: SYSTEM_DRIVER_MISMATCH | COMPAT_NOT_SUPPORTED_ON_DEVICE, .. } => {
            "libcuda.so.1 is not of the kernel module's version: reboot after an upgrade, or take a \
             stale `compat` folder off the library path"
        }
        _ => "see `nvidia-smi` and `dmesg | grep NVRM`, and check that nvidia_uvm is loaded",
    }
}

fn examine_devices(driver: Driver, system: &System, host: &mut Host) -> ferrule_cuda::Result<()> {
    let devices = (0..driver.device_count()?).map(|ordinal| driver.device(ordinal));
    let devices = devices.collect::<Result<Vec<_>, _>>()?;
    let names = devices.iter().map(|device| Ok(device.properties()?.name));
    let gpus = tally("x", names.collect::<Result<Vec<_>, Error>>()?);
    let version = driver.version()?;
    let version = format!("{}.{}", version / 1000, version % 1000 / 10);
    host.on(Area::Driver).ok(format!("the driver has CUDA {version}, and {gpus}"));
    host.fact("CUDA version", version);
    host.fact("GPUs", gpus);
    let (seen, on_bus) = (devices.len(), system.gpus().count());
    if seen < on_bus {
        host.on(Area::Driver).note(
            format!("CUDA sees {seen} of the {on_bus} GPUs on the PCI bus"),
            "unless CUDA_VISIBLE_DEVICES or a container hides the rest, look for Xid errors in `dmesg`",
        );
    }

    let mut refused = Vec::new();
    for (i, &one) in devices.iter().enumerate() {
        for (j, &other) in devices.iter().enumerate().skip(i + 1) {
            if !(one.can_access(other)? && other.can_access(one)?) {
                refused.push(format!("{i}-{j}"));
            }
        }
    }
    match refused.len() {
        0 if seen < 2 => {}
        0 => host.on(Area::P2p).ok("the driver allows peer access between all GPUs"),
        _ => host.on(Area::P2p).note(
            format!("the driver allows no peer access between GPUs {}", some_of(&refused)),
            "they will go through other GPUs or host memory; that is usual for GeForce cards and \
             between sockets, and otherwise `nvidia-smi topo -p2p r` gives the reason",
        ),
    }
    Ok(())
}
