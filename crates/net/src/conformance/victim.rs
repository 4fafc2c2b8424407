//! A sender in a process of its own, which is killed in the middle of a message.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;

use super::checks::expect_loss;
use super::link::Message;
use super::rig::{Checked, Rig, Role};
use super::{Options, Outcome};
use crate::{Error, Handle, Net};

/// The messages that the victim finishes. It starts one more, and never sends the last.
const FINISHED: usize = 2;

fn messages(rig: &Rig) -> Checked<[Message; FINISHED + 2]> {
    Ok([1000, 1000, rig.at_most(8 << 20)?, 1000].map(Message::exact))
}

/// Killed when it is dropped.
struct Victim {
    process: Child,
    /// Its standard input, on which it says that it has started the message.
    line: UnixStream,
}

impl Victim {
    fn start(rig: &Rig, handle: Handle) -> Result<Self, Error> {
        let start = || {
            let (mut line, theirs) = UnixStream::pair()?;
            line.write_all(&handle.0)?;
            line.set_nonblocking(true)?;
            let mut command = Command::new(&rig.options.victim[0]);
            command.args(&rig.options.victim[1..]).stdin(OwnedFd::from(theirs));
            Ok(Self { process: command.spawn()?, line })
        };
        start().map_err(|error| Error::io("starting a process to kill", &error))
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub(super) fn killed_peer(rig: &Rig) -> Checked {
    let (listener, handle) = rig.invite(rig.role)?;
    let victim = handle.map(|handle| Victim::start(rig, handle)).transpose()?;
    let mut link = rig.join(listener, None, &messages(rig)?)?;
    link.aim_for(FINISHED);
    link.drive(rig)?;
    link.aim_for(FINISHED + 2);
    link.post_receives()?;
    rig.meet()?;
    if let Some(mut victim) = victim {
        // Its last send may be waiting for a receiver that has stopped polling: that will do too.
        let has_started = || Ok::<_, Error>(victim.line.read(&mut [0]).ok());
        rig.poll_for(rig.options.patience / 4, has_started)?;
    }
    rig.meet()?;
    let loss = expect_loss(rig, &mut link);
    if let Err(Outcome::Failed(_)) = loss {
        return loss;
    }
    // A connection that has failed cannot be flushed.
    if rig.options.memory.is_none() {
        link.verify()?;
    }
    drop(link);
    rig.transfer(&[Message::exact(8)]).and(loss)
}

/// What the program named by [`Options::victim`] does: it reads a handle from standard input, sends
/// to it, and waits to be killed. It returns if that input ends, or with why it could not send.
pub fn act_as_victim(net: Arc<dyn Net>, options: &Options) -> Outcome {
    let rig = Rig::new(net, options.clone(), Role::Sender);
    let act = || {
        let unheard = |error| Error::io("reading a handle", &error);
        let mut line = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(unheard)?);
        let mut handle = Handle::default();
        line.read_exact(&mut handle.0).map_err(unheard)?;
        let mut link = rig.join(None, Some(handle), &messages(&rig)?)?;
        link.aim_for(FINISHED);
        link.drive(&rig)?;
        link.aim_for(FINISHED + 1);
        link.step()?;
        let _ = line.write_all(&[0]).and_then(|()| line.read_exact(&mut [0]));
        Ok(())
    };
    act().err().unwrap_or(Outcome::Passed)
}
