//! A host's plan as bytes, for sending to the other ranks.

use super::{Channels, HostPlan, MAX_CHANNELS, NodeChannel, NodePlan, Pattern, PlanError, Ports};

impl HostPlan {
    /// The plan as bytes that only the same version of this library reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut words = vec![self.nodes.len() as u32];
        let rate = |rate: f64| [rate.to_bits() as u32, (rate.to_bits() >> 32) as u32];
        for node in &self.nodes {
            for Channels { list, width } in Pattern::ALL.map(|pattern| node.channels(pattern)) {
                words.push(list.len() as u32);
                for channel in list {
                    words.push(channel.order.len() as u32);
                    words.extend(&channel.order);
                    words.push(channel.ports.is_some().into());
                    words.extend(channel.ports.iter().flat_map(|ports| [ports.entry, ports.exit]));
                }
                words.extend(rate(*width));
            }
            words.extend(rate(node.inside_bandwidth));
            words.extend([node.all_pairs, node.p2p].map(u32::from));
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// The plan that [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, PlanError> {
        let mut reader = Reader(bytes);
        let nodes = reader.list(Reader::node).filter(|_| reader.0.is_empty());
        nodes.map(|nodes| Self { nodes }).ok_or(PlanError::Invalid("its bytes are damaged".into()))
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn word(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn rate(&mut self) -> Option<f64> {
        self.take().map(f64::from_le_bytes).filter(|rate| rate.is_finite() && *rate >= 0.0)
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.word()?).map(|_| item(self)).collect()
    }

    fn channel(&mut self) -> Option<NodeChannel> {
        let order = self.list(Self::word)?;
        let ports = match self.word()? {
            0 => None,
            _ => Some(Ports { entry: self.word()?, exit: self.word()? }),
        };
        Some(NodeChannel { order, ports })
    }

    fn channels(&mut self) -> Option<Channels> {
        let list = self.list(Self::channel).filter(|list| list.len() <= MAX_CHANNELS)?;
        Some(Channels { list, width: self.rate()? })
    }

    fn node(&mut self) -> Option<NodePlan> {
        Some(NodePlan {
            rings: self.channels()?,
            trees: self.channels()?,
            collnet: self.channels()?,
            inside_bandwidth: self.rate()?,
            all_pairs: self.word()? != 0,
            p2p: self.word()? != 0,
        })
    }
}
