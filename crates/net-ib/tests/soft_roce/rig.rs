//! The plugin, loaded into this process, and a connection through it.

use std::sync::{Arc, Mutex};

use ferrule_net::{Buffer, Host, Level, Memory, Net, Receiver, Result, Sender};

use crate::machine::{dist, wait};

pub(crate) const PLUGIN: &str = "lib/libnccl-net-ib.so";

/// Makes a lost path an error within about a second.
pub(crate) const IMPATIENT: [(&str, &str); 2] =
    [("NCCL_IB_TIMEOUT", "16"), ("NCCL_IB_RETRY_CNT", "3")];

#[derive(Clone, Default)]
pub(crate) struct Warnings(Arc<Mutex<String>>);

impl Warnings {
    pub(crate) fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

pub(crate) fn try_start(settings: &[(&str, &str)]) -> (Result<Box<dyn Net>>, Warnings) {
    let values = Host::with_settings(&[&[("NCCL_SOCKET_IFNAME", "lo")], settings].concat());
    let warnings = Warnings::default();
    let Warnings(text) = warnings.clone();
    let log = move |level, line: &str| {
        if level == Level::Warn {
            text.lock().unwrap().extend([line, "\n"]);
        }
    };
    (ferrule_net::load(dist(PLUGIN), &Host::new(log, move |name| values.setting(name))), warnings)
}

pub(crate) fn start(settings: &[(&str, &str)]) -> (Box<dyn Net>, Warnings) {
    let (net, warnings) = try_start(settings);
    (net.unwrap(), warnings)
}

pub(crate) struct Pair {
    pub(crate) sender: Box<dyn Sender>,
    pub(crate) receiver: Box<dyn Receiver>,
}

/// From `rxe0` of one to `rxe1` of the other.
pub(crate) fn connect(from: &dyn Net, to: &dyn Net) -> Result<Pair> {
    let (handle, mut listener) = to.listen(1)?;
    let mut connector = from.connect(0, &handle)?;
    let (mut sender, mut receiver) = (None, None);
    wait(|| {
        sender = sender.take().or_else(|| connector.poll().transpose());
        receiver = receiver.take().or_else(|| listener.accept().transpose());
        (sender.is_some() && receiver.is_some()).then_some(())
    });
    Ok(Pair { sender: sender.unwrap()?, receiver: receiver.unwrap()? })
}

impl Pair {
    /// Registered buffers, the first full of `byte`. They are never freed, so no test need take care.
    pub(crate) fn buffers(&mut self, len: usize, byte: u8) -> [Buffer; 2] {
        let [from, into] = [byte, !byte].map(|byte| vec![byte; len].leak().as_mut_ptr());
        // SAFETY: the memory stays.
        unsafe {
            [
                Buffer::new(from, len, self.sender.register(Memory::host(from, len)).unwrap()),
                Buffer::new(into, len, self.receiver.register(Memory::host(into, len)).unwrap()),
            ]
        }
    }

    /// Moves one message between buffers that outlive the pair, and sees that it arrived.
    pub(crate) fn transfer(&mut self, [from, into]: [Buffer; 2]) -> Result<()> {
        // SAFETY: the buffers stay, and are read only once both ends are done.
        unsafe {
            let receive = wait(|| self.receiver.irecv(into).transpose())?;
            let send = wait(|| self.sender.isend(from).transpose())?;
            assert_eq!(wait(|| self.sender.test(send).transpose())?, from.len);
            assert_eq!(wait(|| self.receiver.test(receive).transpose())?, from.len);
            let bytes = |buffer: Buffer| std::slice::from_raw_parts(buffer.ptr, from.len);
            assert!(bytes(from) == bytes(into), "the message is wrong");
        }
        Ok(())
    }

    pub(crate) fn send(&mut self, len: usize) -> Result<()> {
        let buffers = self.buffers(len, len as u8);
        self.transfer(buffers)
    }
}
