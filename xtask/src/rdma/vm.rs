//! A virtual machine with Soft-RoCE, which sees this machine's files and has no other network.
//!
//! It runs Debian's kernel under QEMU's own emulation, so it needs neither root nor KVM.

use crate::debian::{self, Apt};
use crate::{shell, tools};
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const QEMU: &str = "qemu-system-x86_64";
const MODULES: &str =
    "virtio_pci virtio_console 9pnet_virtio 9p veth sch_netem crc32_generic rdma_rxe";
const DEADLINE_SECONDS: u32 = 1200;

pub(super) struct Vm {
    /// Holds `vmlinuz`, and under `initramfs`, all of that but `init`.
    guest: PathBuf,
    /// Where QEMU was unpacked, unless the system has it.
    qemu: Option<PathBuf>,
}

impl Vm {
    pub(super) fn install() -> Result<Self> {
        let guest = tools::cached("rdma-guest", &["Linux, busybox and", MODULES], prepare_guest)?;
        let has_qemu = Command::new(QEMU).arg("--version").output().is_ok();
        let unpack = |folder: &Path| {
            let apt = Apt::update()?;
            apt.unpack(&apt.with_missing_dependencies("qemu-system-x86")?, folder)
        };
        let qemu = (!has_qemu).then(|| tools::cached("qemu", &["QEMU"], unpack)).transpose()?;
        Ok(Self { guest, qemu })
    }

    /// Boots, runs `words` in `folder`, and gives the exit status. All output goes to ours.
    pub(super) fn run(&self, folder: &Path, words: &[OsString]) -> Result<i32> {
        let job = shell::target_dir().join(format!("tmp/vm-{}", std::process::id()));
        fs::create_dir_all(&job)?;
        let status = self.run_job(&job, folder, words);
        fs::remove_dir_all(job)?;
        status
    }

    fn run_job(&self, job: &Path, folder: &Path, words: &[OsString]) -> Result<i32> {
        let words: Vec<_> = words.iter().map(|word| quote(word)).collect();
        let command = format!("cd {} && exec {}", quote(folder.as_ref()), words.join(" "));
        fs::write(job.join("command"), command)?;
        fs::write(job.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(job.join("init"), Permissions::from_mode(0o755))?;
        // The kernel unpacks archives that are laid end to end.
        let initramfs = File::create(job.join("initramfs"))?;
        for (from, names) in [(&*self.guest.join("initramfs"), "."), (job, "init")] {
            let mut pack = Command::new("sh");
            pack.arg("-c").arg(format!("find {names} | \"$0\" cpio -o -H newc 2> /dev/null"));
            pack.arg(self.guest.join("initramfs/bin/busybox")).current_dir(from);
            shell::run(pack.stdout(initramfs.try_clone()?))?;
        }

        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--kill-after=5", &DEADLINE_SECONDS.to_string()]);
        match &self.qemu {
            None => qemu.arg(QEMU),
            Some(root) => {
                qemu.arg(root.join("usr/bin").join(QEMU));
                qemu.env("LD_LIBRARY_PATH", debian::library_path(root));
                qemu.env("QEMU_MODULE_DIR", root.join("usr/lib/x86_64-linux-gnu/qemu"));
                qemu.args(["-L".into(), root.join("usr/share/qemu")]);
                qemu.args(["-L".into(), root.join("usr/share/seabios")])
            }
        };
        let machine = "-accel tcg -cpu max -smp 2 -m 2048 -nodefaults -nic none -display none \
            -no-reboot -initrd initramfs -serial file:console -chardev file,id=output,path=/dev/stdout \
            -device virtio-serial-pci -device virtserialport,chardev=output,nr=1 \
            -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
            -virtfs local,path=.,mount_tag=job,security_model=none";
        let options =
            "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check";
        qemu.args(machine.split_whitespace()).args(["-append", options]);
        qemu.arg("-kernel").arg(self.guest.join("vmlinuz")).current_dir(job).stdin(Stdio::null());
        // Through a pipe: QEMU opens its output anew, which would empty a file.
        let mut running = qemu.stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
        let mut output = running.stdout.take().context("QEMU has no output")?;
        let copied = std::io::copy(&mut output, &mut std::io::stdout());
        let ended = running.wait()?;
        copied?;

        if let Ok(status) = fs::read_to_string(job.join("status")) {
            return Ok(status.trim().parse()?);
        }
        let console = fs::read(job.join("console")).unwrap_or_default();
        let console = String::from_utf8_lossy(&console[..console.len().min(4000)]);
        match ended.code() {
            Some(124 | 137) => bail!("the VM ran for over {DEADLINE_SECONDS} s:\n{console}"),
            _ => bail!("the VM ended before its command did (QEMU: {ended}):\n{console}"),
        }
    }
}

fn quote(word: &OsStr) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}

fn prepare_guest(folder: &Path) -> Result<()> {
    let (apt, unpacked) = (Apt::update()?, folder.join("unpacked"));
    apt.unpack(&[apt.resolve("linux-image-amd64")?, "busybox-static".into()], &unpacked)?;
    let files = shell::output(Command::new("find").arg(&unpacked).args(["-type", "f"]))?;
    let by_stem = files.lines().map(Path::new).filter_map(|file| {
        let name = file.file_name()?.to_str()?;
        let stem = name.split_once(".ko").map(|(stem, _)| stem.replace('-', "_"));
        let is_kernel = name.starts_with("vmlinuz-");
        let is_busybox = file.ends_with("bin/busybox");
        Some((
            stem.or(is_kernel.then(|| "vmlinuz".into())).or(is_busybox.then(|| name.into()))?,
            file,
        ))
    });
    let files: HashMap<_, _> = by_stem.collect();
    let busybox = folder.join("initramfs/bin/busybox");
    for subfolder in ["initramfs/bin", "initramfs/modules"] {
        fs::create_dir_all(folder.join(subfolder))?;
    }
    for (name, place) in [("vmlinuz", &folder.join("vmlinuz")), ("busybox", &busybox)] {
        fs::copy(files.get(name).with_context(|| format!("the packages hold no {name}"))?, place)?;
    }

    let mut modules = Modules { files, busybox, in_order: Vec::new() };
    MODULES.split(' ').try_for_each(|name| modules.add(name))?;
    ensure!(modules.has("rdma_rxe"), "this kernel has no Soft-RoCE");
    for (place, (name, image)) in modules.in_order.iter().enumerate() {
        fs::write(folder.join(format!("initramfs/modules/{place:02}-{name}.ko")), image)?;
    }
    Ok(fs::remove_dir_all(&unpacked)?)
}

struct Modules<'a> {
    files: HashMap<String, &'a Path>,
    busybox: PathBuf,
    /// Each one's name and image, after those that it depends on.
    in_order: Vec<(String, Vec<u8>)>,
}

impl Modules<'_> {
    fn has(&self, name: &str) -> bool {
        self.in_order.iter().any(|(other, _)| other == name)
    }

    /// One that has no file is built into the kernel.
    fn add(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let Some(file) = self.files.get(&name).filter(|_| !self.has(&name)) else { return Ok(()) };
        let applet = if file.extension() == Some("xz".as_ref()) { "xzcat" } else { "cat" };
        let image = Command::new(&self.busybox).arg(applet).arg(file).output()?.stdout;
        let mut strings = image.split(|&byte| byte == 0);
        let depends = strings.find_map(|string| string.strip_prefix(b"depends="));
        let depends = depends.with_context(|| format!("cannot read {}", file.display()))?;
        String::from_utf8_lossy(depends).split(',').try_for_each(|other| self.add(other))?;
        self.in_order.push((name, image));
        Ok(())
    }
}
