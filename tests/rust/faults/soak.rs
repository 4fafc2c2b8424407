//! The soak: job after job, a random rank is killed at a random moment.
//!
//! Every survivor must get an error that names it, with no wrong result before; shrink and carry
//! on; be told when they then disagree; abort; and be left holding what they held at the start.

use super::job::{Answer, Fabric, Job, Puppet, ask_all, ask_each, code, must_all};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::IsTerminal;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

/// Makes the test program run [`main`] instead of the tests. Rounds, seed and fabrics follow.
pub(crate) const ARGUMENT: &str = "--soak";

/// What is timed, in order, with the seconds that are promised for it.
const TIMED: [(&str, Option<f64>); 4] = [
    ("death to every survivor's error", Some(1.0)),
    ("shrink", None),
    ("disagreement to every rank's error", Some(5.0)),
    ("abort", Some(1.0)),
];

/// By the place in [`TIMED`].
type Times = BTreeMap<(usize, Fabric), Vec<Duration>>;

pub(crate) fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(2).collect();
    let number = |place: usize| arguments[place].parse().expect("xtask gives numbers");
    let is_wanted =
        |fabric: &Fabric| arguments.len() == 2 || arguments.contains(&fabric.name().into());
    let fabrics: Vec<_> = Fabric::ALL.into_iter().filter(is_wanted).collect();
    match run(&fabrics, number(0), number(1)) {
        Ok(times) => {
            println!("{} kills: no hang, no wrong result, nothing left behind\n", number(0));
            report(times);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn report(times: Times) {
    println!("{:36} {:9} {:>5} {:>10} {:>10}", "", "", "times", "median ms", "most ms");
    for ((place, fabric), mut times) in times {
        times.sort();
        let ((what, promise), most) = (TIMED[place], times[times.len() - 1].as_secs_f64());
        let median = times[times.len() / 2].as_secs_f64();
        let late =
            promise.filter(|&promise| most > promise).map(|promise| format!("  over {promise} s"));
        let figures = format_args!("{:5} {:10.1} {:10.1}", times.len(), 1e3 * median, 1e3 * most);
        println!("{what:36} {:9} {figures}{}", fabric.name(), late.unwrap_or_default());
    }
}

pub(super) fn run(fabrics: &[Fabric], rounds: u64, seed: u64) -> Result<Times> {
    let mut times = Times::new();
    for (round, &fabric) in (0..rounds).zip(fabrics.iter().cycle()) {
        if std::io::stderr().is_terminal() {
            eprint!("kill {} of {rounds}\r", round + 1);
        }
        let below = |what: &str, limit: usize| {
            let mut hasher = DefaultHasher::new();
            (seed, round, what).hash(&mut hasher);
            hasher.finish() as usize % limit
        };
        let size = 2 + below("size", 3);
        let plan = Plan {
            fabric,
            size,
            victim: below("victim", size),
            is_in_init: below("moment", 4) == 0,
            // From microseconds to a quarter of a second, each scale as likely as the next.
            delay: Duration::from_micros(below("delay", 64 << below("scale", 13)) as u64),
            algorithm: ["Auto", "Ring", "Tree"][below("algorithm", 3)],
            protocol: ["Auto", "LL", "Simple"][below("protocol", 3)],
        };
        let mut note = |place: usize, time: Duration| {
            let (what, promise) = TIMED[place];
            if promise.is_some_and(|promise| time.as_secs_f64() > promise) {
                eprintln!("round {round}: {what} took {time:.1?}: {plan:?}");
            }
            times.entry((place, fabric)).or_default().push(time);
        };
        plan.play(&mut note).with_context(|| format!("round {round} of seed {seed}: {plan:?}"))?;
    }
    Ok(times)
}

#[derive(Debug)]
struct Plan {
    fabric: Fabric,
    size: usize,
    victim: usize,
    /// Whether the delay counts from the start of the survivors' init, or of everyone's work.
    is_in_init: bool,
    delay: Duration,
    algorithm: &'static str,
    protocol: &'static str,
}

const ENDLESS_WORK: &str = "work 1000000000";

impl Plan {
    fn play(&self, note: &mut impl FnMut(usize, Duration)) -> Result<()> {
        let job = Job::start(
            self.fabric,
            self.size,
            &[("NCCL_ALGO", self.algorithm), ("NCCL_PROTO", self.protocol)],
        )?;
        let (victim, survivors) = (&job.ranks[self.victim], job.all_but(self.victim));
        let before = survivors.iter().map(|rank| rank.settle()).collect::<Result<Vec<_>>>()?;

        if self.is_in_init {
            // A rank that dies before it has said a word is only late, for all that others know.
            let invitations = job.invitations((self.victim + 1) % self.size)?;
            victim.tell(&format!("{}\n{ENDLESS_WORK}", invitations[self.victim]))?;
            victim.await_joining()?;
            let others =
                job.ranks.iter().zip(&invitations).filter(|(rank, _)| rank.pid() != victim.pid());
            others.into_iter().try_for_each(|(rank, invitation)| rank.tell(invitation))?;
        } else {
            job.init()?;
            job.ranks.iter().try_for_each(|rank| rank.tell(ENDLESS_WORK))?;
        }
        thread::sleep(self.delay);
        let killed = Instant::now();
        victim.signal(libc::SIGKILL);

        let mut answers = survivors.iter().map(|rank| rank.answer()).collect::<Result<Vec<_>>>()?;
        let mut members = survivors.clone();
        if self.is_in_init {
            members = (0..answers.len())
                .filter(|&at| answers[at].code == 0)
                .map(|at| survivors[at])
                .collect();
            answers.retain(|answer| answer.code != 0);
            answers.extend(ask_all(members.clone(), ENDLESS_WORK)?);
        }
        let name = job.name(self.fabric, self.victim)?;
        answers.iter().try_for_each(|answer| answer.is(code::REMOTE, &[&name]))?;
        note(0, latest(&answers) - killed);

        if members.len() == survivors.len() {
            note(1, timed(&members, &format!("shrink {}", self.victim))?);
            must_all(members.clone(), "work 5")?;
            if members.len() > 1 {
                note(2, self.disagree(&members)?);
            }
        }
        if !members.is_empty() {
            note(3, timed(&members, "abort")?);
            must_all(members, "drain")?;
        }
        survivors.iter().zip(&before).try_for_each(|(rank, before)| rank.holds_only(before))?;
        let sockets = String::from_utf8_lossy(&std::fs::read("/proc/net/unix")?).into_owned();
        let is_ours = |line: &&str| {
            line.contains("@ferrule") && line.contains(&format!("-{}-", victim.pid()))
        };
        if let Some(socket) = sockets.lines().find(is_ours) {
            bail!("the dead rank has left a socket: {socket}");
        }
        Ok(())
    }

    /// By turns in a way that slices show, and in one that only a comparison of records may.
    fn disagree(&self, ranks: &[&Puppet]) -> Result<Duration> {
        let call = |rank: usize| match self.victim % 2 {
            0 => format!("allreduce {}", 100 + 100_000 * rank),
            _ => format!("broadcast 8 {rank}"),
        };
        let start = Instant::now();
        ask_each(ranks.iter().copied().zip((0..).map(call)))?;
        let answers = ask_all(ranks.iter().copied(), "await-error")?;
        ensure!(answers.iter().all(|answer| answer.code == code::USAGE), "{answers:?}");
        Ok(latest(&answers) - start)
    }
}

fn latest(answers: &[Answer]) -> Instant {
    answers.iter().map(|answer| answer.at).max().expect("someone has survived")
}

fn timed(ranks: &[&Puppet], command: &str) -> Result<Duration> {
    let start = Instant::now();
    must_all(ranks.iter().copied(), command).map(|()| start.elapsed())
}
