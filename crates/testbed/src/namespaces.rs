//! A set of nameless namespaces, and the process that keeps them alive.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// The keeper waits for its input to end, as it does however this process dies. It then kills
/// what was started in its namespaces, until nothing is left that could have forked meanwhile.
const KEEPER: &str = r#"
[ /proc/$$/ns/net -ef /proc/$PPID/ns/net ] && exit 1
echo ready
read -r _
found=yes
while [ "$found" ]; do
    found=
    for process in /proc/[0-9]*; do
        if [ "$process" != /proc/$$ ] && [ "$process/ns/net" -ef /proc/$$/ns/net ]; then
            kill -KILL "${process#/proc/}" && found=yes
        fi
    done
done
"#;

pub(crate) struct Namespaces {
    keeper: Child,
    /// They belong to a user namespace, in which we are root.
    is_rootless: bool,
}

impl Namespaces {
    /// Namespaces made from this process's own: as root if that works, else as a user.
    pub(crate) fn outermost() -> io::Result<Self> {
        let as_user = || Self::keep(Command::new("unshare").arg("--map-root-user"), true);
        match std::fs::metadata("/proc/self")?.uid() {
            0 => Self::keep(&mut Command::new("unshare"), false).or_else(|_| as_user()),
            _ => as_user(),
        }
    }

    /// Namespaces made from these, whose mounts and host name they start with.
    pub(crate) fn inner(&self) -> io::Result<Self> {
        Self::keep(&mut self.command("unshare"), self.is_rootless)
    }

    fn keep(unshare: &mut Command, is_rootless: bool) -> io::Result<Self> {
        unshare.args(["--net", "--uts", "--ipc", "--mount", "sh", "-c", KEEPER]);
        // In a group of its own, it outlives a Ctrl-C or a time-out that ends ours.
        unshare.process_group(0);
        let keeper = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut made = Self { keeper: keeper.spawn()?, is_rootless };
        let mut words = String::new();
        BufReader::new(made.keeper.stdout.as_mut().expect("it is piped")).read_line(&mut words)?;
        if words != "ready\n" {
            made.keeper.stderr.as_mut().expect("it is piped").read_to_string(&mut words)?;
            return Err(io::Error::other(words.trim().to_owned()));
        }
        Ok(made)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.keeper.id()
    }

    /// The words that run the command after them in here, in the same process and folder.
    pub(crate) fn prefix(&self) -> Vec<String> {
        let user = if self.is_rootless { "--user --preserve-credentials" } else { "" };
        let enter = format!("nsenter --target {} {user} --net --uts --ipc --mount", self.pid());
        vec!["sh".into(), "-c".into(), format!(r#"exec {enter} env -C "$PWD" "$@""#), "sh".into()]
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let prefix = self.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    /// Runs a script, up to its first failure, and gives what it printed.
    pub(crate) fn shell(&self, script: &str) -> io::Result<String> {
        let with_ip = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
        let output = self.command("sh").args(["-ec", &with_ip]).output()?;
        if !output.status.success() {
            let words = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!("`{script}` failed: {}", words.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.keeper.wait();
    }
}
