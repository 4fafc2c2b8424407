//! What a launcher's environment variables say of this process.

use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::stable_hash;
use ferrule_transport::Rendezvous;

/// Where rank 0's port comes from without `FERRULE_PORT_RANGE`: below those that Linux hands out by
/// itself, and below torchrun's and Kubernetes' own. Rank 0 takes the first of a few that is free.
const PORTS: (u16, u16) = (20000, 28999);
const PORTS_TRIED: u64 = 8;
/// In a range that the user chose, the job's own listeners are in the way too.
const PORTS_TRIED_IN_RANGE: u64 = 64;

/// A launcher, by the names of its variables. The first of them shows that it is the one.
struct Launcher {
    name: &'static str,
    marker: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Together, these tell one job from another.
    job: &'static [&'static str],
}

/// Innermost first: each may run under those after it, and inherit their variables.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        marker: "WORLD_SIZE",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        name: "Open MPI",
        marker: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "Hydra",
        marker: "MPI_LOCALNRANKS",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &["MASTER_PORT", "SLURM_JOB_ID"],
    },
    // A batch script has `SLURM_PROCID` too, but is no step.
    Launcher {
        name: "Slurm",
        marker: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        // On one node a plain number; on more, a list such as `4(x2),3`.
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// This process's place in a job that mpirun, srun or torchrun has started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// `torchrun`, `Open MPI`, `Hydra` (MPICH's and Intel MPI's) or `Slurm`.
    pub launcher: &'static str,
    /// This process's number.
    pub rank: u32,
    /// The number of processes.
    pub size: u32,
    /// Its number among those on its host, if the launcher says.
    pub local_rank: Option<u32>,
    /// Rank 0's host, if the launcher says.
    root: Option<String>,
    job: String,
}

impl Launch {
    /// Reads the environment. `None` if no launcher has left its variables there.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let get = |name: &str| {
            variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let is_it = |launcher: &&Launcher| get(launcher.marker).and(get(launcher.rank)).is_some();
        let Some(launcher) = LAUNCHERS.iter().find(is_it) else { return Ok(None) };
        let number = |name: &str| -> Result<u32> {
            let value = get(name).unwrap_or_default();
            value.parse().map_err(|_| {
                Error::usage(format_args!("{name}={value} is not valid: it takes a whole number"))
            })
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        if rank >= size {
            let Launcher { rank: rank_name, size: size_name, .. } = launcher;
            return Err(Error::usage(format_args!(
                "{rank_name}={rank} is out of range for {size_name}={size}"
            )));
        }
        let local_rank =
            get(launcher.local_rank).map(|_| number(launcher.local_rank)).transpose()?;
        let mut job =
            format!("{size} {:?}", Vec::from_iter(launcher.job.iter().map(|name| get(name))));
        let root = if size == 1 || number(launcher.local_size).is_ok_and(|local| local == size) {
            // Hydra does not name its jobs.
            job.extend(
                get("PMI_FD").filter(|_| launcher.name == "Hydra").and_then(|fd| other_end(&fd)),
            );
            Some("localhost".into())
        } else {
            let nodes = get(if launcher.name == "Slurm" {
                "SLURM_STEP_NODELIST"
            } else {
                "SLURM_JOB_NODELIST"
            });
            get("MASTER_ADDR").or(nodes.map(|nodes| first_node(&nodes)))
        };
        Ok(Some(Self { launcher: launcher.name, rank, size, local_rank, root, job }))
    }

    /// Where rank 0 is to be found.
    pub(crate) fn rendezvous(&self, settings: &Settings) -> Result<Rendezvous> {
        if let Some(named) = Rendezvous::from_settings(settings) {
            return Ok(named);
        }
        let host = self.root.as_ref().ok_or_else(|| {
            Error::usage(format_args!(
                "{} does not say where rank 0 runs: give all ranks NCCL_COMM_ID=HOST:PORT, with \
                 rank 0's host and a free port",
                self.launcher
            ))
        })?;
        let ((low, high), tried) =
            settings.port_range.map_or((PORTS, PORTS_TRIED), |range| (range, PORTS_TRIED_IN_RANGE));
        let count = u64::from(high - low) + 1;
        let first = stable_hash(self.job.as_bytes()) % count;
        let ports = (first..first + tried.min(count)).map(|place| low + (place % count) as u16);
        Ok(Rendezvous::new(host.trim_matches(['[', ']']), ports.collect(), &self.job))
    }
}

/// The first host of a Slurm list such as `gpu[07-12,15],login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut skips) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' | ']' => (in_brackets, skips) = (letter == '[', false),
            ',' | '-' if in_brackets => skips = true,
            ',' => break,
            _ if !skips => name.push(letter),
            _ => {}
        }
    }
    name
}

/// The id of the process that made the socket with this number.
fn other_end(descriptor: &str) -> Option<String> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (place, mut length) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes no more than `length` bytes, and refuses a wrong descriptor.
    let result = unsafe {
        libc::getsockopt(
            descriptor.parse().ok()?,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            place,
            &mut length,
        )
    };
    (result == 0).then(|| peer.pid.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Option<Launch>> {
        let pairs = || environment.split_whitespace().filter_map(|pair| pair.split_once('='));
        Launch::read(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2) \
        SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07,09] SLURM_JOB_NODELIST=gpu[03-09] PMI_RANK=5";

    #[test]
    fn the_innermost_launcher_counts() {
        for (inner, launcher, rank, root) in [
            ("", "Slurm", 5, "gpu07"),
            ("MASTER_ADDR=head", "Slurm", 5, "head"),
            ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4", "Open MPI", 2, "gpu03"),
            ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", "Hydra", 1, "localhost"),
            ("RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=::1", "torchrun", 9, "::1"),
        ] {
            let found = read(&format!("{inner} {SRUN}")).unwrap().unwrap();
            assert_eq!(
                (found.launcher, found.rank, found.root.as_deref()),
                (launcher, rank, Some(root))
            );
        }
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8 WORLD_SIZE=8").unwrap(), None);
    }

    #[test]
    fn what_is_wrong_or_lacking_is_named() {
        let refusal = |environment| {
            let launch = read(environment).map(Option::unwrap);
            launch
                .and_then(|launch| launch.rendezvous(&Settings::default()))
                .unwrap_err()
                .to_string()
        };
        assert!(refusal("RANK=one WORLD_SIZE=2").contains("RANK=one is not valid"));
        assert!(refusal("RANK=2 WORLD_SIZE=2").contains("RANK=2 is out of range for WORLD_SIZE=2"));
        assert!(refusal("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2").contains("NCCL_COMM_ID"));
    }

    #[test]
    fn slurm_lists_give_their_first_host() {
        for (list, first) in
            [("a", "a"), ("a-1,b", "a-1"), ("n[08-11,3],m", "n08"), ("r[1,2]-n[5-6].x", "r1-n5.x")]
        {
            assert_eq!(first_node(list), first);
        }
    }
}
