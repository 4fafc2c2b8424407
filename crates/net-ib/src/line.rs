//! A two-way line over another back end, on which the ends of a connection exchange [`Letter`]s.
//!
//! That back end proves the token and keeps strangers out. The line stays open after the
//! handshake, because RDMA does not tell an end that its peer has gone.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_net::{
    Buffer, Connector, Error, ErrorKind, Handle, Listener, Net, Receiver, Region, Request, Result,
    Sender,
};
use serde::{Deserialize, Serialize};

use crate::Gid;

/// Laid over the other back end's handle, so that neither network takes the other's handles for its
/// own. The last byte is the version of all that goes on the wire.
const DISGUISE: [u8; 8] = *b"FerrIB\0\x01";
const MAX_LETTER: usize = 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Letter {
    /// The caller's handle for the line's other direction.
    CallBack(Vec<u8>),
    Card(Card),
    /// The numbers of the queue pairs for the next route, and of their first packet.
    Pairs(Vec<u32>, u32),
    /// How a step of trying that route went.
    Verdict(Result<(), String>),
    /// The connection has failed at the writer's end.
    Failure {
        is_truncation: bool,
        cause: String,
    },
    /// The receiver closes, having had this many messages.
    Farewell(u64),
}

/// What one end tells the other of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    /// Its port, host and process, in words.
    pub(crate) name: String,
    pub(crate) gids: Vec<Gid>,
    pub(crate) lid: u16,
    pub(crate) needs_global_route: bool,
    pub(crate) mtu_bytes: u32,
    pub(crate) queue_pairs: u8,
    /// The address and key of its control block.
    pub(crate) control: (u64, u32),
}

impl Letter {
    pub(crate) fn failure(error: &Error) -> Self {
        // No character takes more than 4 bytes.
        let cause = error.message().chars().take(MAX_LETTER / 4 - 8).collect();
        Self::Failure { is_truncation: error.kind() == ErrorKind::Truncated, cause }
    }

    /// What it means to get this letter when another, or none, was due.
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Failure { is_truncation, cause } => {
                let kind = if is_truncation { ErrorKind::Truncated } else { ErrorKind::Closed };
                Error::new(kind, format!("the peer failed: {cause}"))
            }
            Self::Farewell(_) => Error::new(ErrorKind::Closed, "the peer has closed its end"),
            _ => Error::new(ErrorKind::Internal, "the peer's handshake is out of step"),
        }
    }
}

pub(crate) struct Line {
    net: Arc<dyn Net>,
    listener: Option<Box<dyn Listener>>,
    connector: Option<Box<dyn Connector>>,
    /// Before the buffers, so that they are closed first.
    sender: Option<Box<dyn Sender>>,
    receiver: Option<Box<dyn Receiver>>,
    outbox: VecDeque<Vec<u8>>,
    /// The request for the first of `outbox`.
    sending: Option<Request>,
    inbox: Vec<u8>,
    receiving: Option<Request>,
    peeked: Option<Letter>,
    /// The first error in receiving, after which the other back end is not asked again.
    lost: Result<()>,
}

impl Line {
    fn new(net: &Arc<dyn Net>) -> Result<(Handle, Self)> {
        let (handle, listener) = net.listen(0)?;
        let line = Self {
            net: net.clone(),
            listener: Some(listener),
            connector: None,
            sender: None,
            receiver: None,
            outbox: VecDeque::new(),
            sending: None,
            inbox: vec![0; MAX_LETTER],
            receiving: None,
            peeked: None,
            lost: Ok(()),
        };
        Ok((handle, line))
    }

    /// Waits for the holder of the handle to [`call`](Self::call).
    pub(crate) fn answer(net: &Arc<dyn Net>) -> Result<(Handle, Self)> {
        Self::new(net).map(|(handle, line)| (disguise(handle), line))
    }

    pub(crate) fn call(net: &Arc<dyn Net>, handle: &Handle) -> Result<Self> {
        let connector = net.connect(0, &disguise(*handle)).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument => Error::new(
                ErrorKind::InvalidArgument,
                "the peer does not use this version of the IB network: does every host have an \
                 active RDMA port, and the same library, NCCL_NET and NCCL_IB_DISABLE?",
            ),
            _ => error,
        })?;
        let (Handle(back), mut line) = Self::new(net)?;
        line.connector = Some(connector);
        line.post(&Letter::CallBack(back.into()));
        Ok(line)
    }

    /// Queues a letter, for [`flush`](Self::flush) or [`receive`](Self::receive) to send.
    pub(crate) fn post(&mut self, letter: &Letter) {
        self.outbox.push_back(postcard::to_stdvec(letter).expect("letters are plain data"));
    }

    /// Sends a last letter if that takes no waiting.
    pub(crate) fn post_last(&mut self, letter: &Letter) {
        self.post(letter);
        // If it is lost, the peer still sees the line close.
        let _ = self.flush();
    }

    /// Whether all letters have gone.
    pub(crate) fn flush(&mut self) -> Result<bool> {
        if let Some(connector) = &mut self.connector
            && let Some(sender) = connector.poll()?
        {
            (self.connector, self.sender) = (None, Some(sender));
        }
        while let (Some(sender), Some(letter)) = (&mut self.sender, self.outbox.front()) {
            if self.sending.is_none() {
                let buffer = Buffer::new(letter.as_ptr(), letter.len(), Region::NONE);
                // SAFETY: the letter stays in `outbox` until it is sent or `sender` is dropped.
                self.sending = unsafe { sender.isend(buffer) }?;
            }
            match self.sending {
                Some(request) if sender.test(request)?.is_some() => self.sending = None,
                _ => break,
            }
            self.outbox.pop_front();
        }
        Ok(self.outbox.is_empty())
    }

    /// The next letter, if it has come. One from a peer that has since gone is still delivered.
    pub(crate) fn receive(&mut self) -> Result<Option<Letter>> {
        if let Some(letter) = self.peeked.take() {
            return Ok(Some(letter));
        }
        self.lost.clone()?;
        let letter = self.next_letter();
        letter.inspect_err(|error| self.lost = Err(error.clone()))
    }

    fn next_letter(&mut self) -> Result<Option<Letter>> {
        let flushed = self.flush();
        match self.read()? {
            Some(Letter::CallBack(handle)) => {
                let handle = Handle(handle.try_into().map_err(|_| garbled())?);
                self.connector = Some(self.net.connect(0, &handle)?);
                Ok(None)
            }
            None => flushed.map(|_| None),
            letter => Ok(letter),
        }
    }

    /// Sees that the peer is still there, keeping a letter for [`receive`](Self::receive).
    pub(crate) fn peek(&mut self) -> Result<()> {
        self.peeked = self.receive()?;
        self.flush().map(drop)
    }

    fn read(&mut self) -> Result<Option<Letter>> {
        if let Some(listener) = &mut self.listener
            && let Some(receiver) = listener.accept()?
        {
            (self.listener, self.receiver) = (None, Some(receiver));
        }
        let Some(receiver) = &mut self.receiver else { return Ok(None) };
        if self.receiving.is_none() {
            let buffer = Buffer::new(self.inbox.as_mut_ptr(), MAX_LETTER, Region::NONE);
            // SAFETY: `inbox` outlives `receiver`, and is read only once the request is done.
            self.receiving = unsafe { receiver.irecv(buffer) }?;
        }
        let Some(request) = self.receiving else { return Ok(None) };
        let Some(len) = receiver.test(request)? else { return Ok(None) };
        self.receiving = None;
        postcard::from_bytes(&self.inbox[..len]).map(Some).map_err(|_| garbled())
    }
}

/// Doing it twice undoes it.
fn disguise(Handle(bytes): Handle) -> Handle {
    Handle(std::array::from_fn(|i| bytes[i] ^ DISGUISE[i % DISGUISE.len()]))
}

fn garbled() -> Error {
    Error::new(ErrorKind::Internal, "the peer's handshake is garbled")
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ferrule_net::Host;

    use super::*;

    fn loopback() -> Arc<dyn Net> {
        let host = Host::with_settings(&[("NCCL_SOCKET_IFNAME", "=lo")]);
        ferrule_net_socket::init(host).unwrap().into()
    }

    fn wait<T>(mut poll: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(60);
        std::iter::repeat_with(|| assert!(Instant::now() < deadline)).find_map(|()| poll()).unwrap()
    }

    #[test]
    fn letters_go_both_ways_and_the_last_one_outlives_its_writer() {
        let net = loopback();
        let (handle, mut answerer) = Line::answer(&net).unwrap();
        let mut caller = Line::call(&net, &handle).unwrap();
        let pairs = || Letter::Pairs(vec![0xFF_FFFF; 128], 7);
        answerer.post(&pairs());
        let first = wait(|| {
            assert_eq!(answerer.receive().unwrap(), None);
            caller.receive().unwrap()
        });
        assert_eq!(first, pairs());

        caller.post_last(&Letter::failure(&Error::new(ErrorKind::Truncated, "🦀".repeat(9000))));
        drop(caller);
        let error = wait(|| answerer.receive().unwrap()).into_error();
        assert_eq!(error.kind(), ErrorKind::Truncated);
        assert!(error.message().starts_with("the peer failed: 🦀"));
        assert_eq!(wait(|| answerer.receive().err()).kind(), ErrorKind::Closed);
    }

    #[test]
    fn a_rank_that_fell_back_to_tcp_and_one_that_did_not_refuse_each_other() {
        let net = loopback();
        let error = Line::call(&net, &net.listen(0).unwrap().0).err().unwrap();
        assert!(error.message().contains("does every host have an active RDMA port"), "{error}");
        assert!(net.connect(0, &Line::answer(&net).unwrap().0).is_err());
    }
}
