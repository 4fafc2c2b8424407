//! `NCCL_IB_HCA`.

/// A list of adapters and ports to use, or to leave out. The default admits all.
///
/// ```
/// let list = ferrule_net_ib::HcaList::parse("=mlx5_1:1,mlx5_4").unwrap();
/// assert!(list.admits("mlx5_1", 1) && !list.admits("mlx5_10", 1));
/// ```
#[derive(Clone, Debug, Default)]
pub struct HcaList {
    excludes: bool,
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl HcaList {
    /// Reads `[^][=]NAME[:PORT[:RAIL[:PLANE]]],...`, or gives `None` if a port is no number.
    /// Rails and planes have no effect.
    pub fn parse(list: &str) -> Option<Self> {
        fn mark(text: &str, mark: char) -> (bool, &str) {
            text.trim().strip_prefix(mark).map_or((false, text), |rest| (true, rest))
        }
        let (excludes, list) = mark(list, '^');
        let (is_exact, list) = mark(list, '=');
        let mut entries = Vec::new();
        for entry in list.split(',') {
            // People repeat the marks on each entry.
            let mut fields = entry.trim().trim_start_matches(['^', '=']).split(':').map(str::trim);
            let name = fields.next().filter(|name| !name.is_empty());
            let port = fields.next().filter(|port| !port.is_empty());
            let port = port.map(str::parse).transpose().ok()?;
            entries.extend(name.map(|name| (name.to_owned(), port)));
        }
        Some(Self { excludes, is_exact, entries })
    }

    /// Whether the list lets this port of this adapter be used.
    pub fn admits(&self, adapter: &str, port: u8) -> bool {
        let is_listed = self.entries.iter().any(|(name, only)| {
            let is_named = if self.is_exact { adapter == name } else { adapter.starts_with(name) };
            is_named && only.is_none_or(|only| only == port)
        });
        self.entries.is_empty() || is_listed != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_mean_what_they_mean_to_nccl() {
        let ports = [("mlx5_0", 1), ("mlx5_0", 2), ("mlx5_1", 1), ("mlx5_10", 1), ("bnxt_re0", 1)];
        for (list, expected) in [
            ("", "+++++"),
            ("mlx5", "++++-"),
            ("mlx5_1", "--++-"),
            ("=mlx5_1", "--+--"),
            ("=mlx5_0:1,mlx5_1:1", "+-+--"),
            ("mlx5:2", "-+---"),
            ("^mlx5_1", "++--+"),
            ("^=mlx5_1,mlx5_0:2", "+--++"),
            ("^mlx5_1,^bnxt", "++---"),
            (" = mlx5_0::0:1 , mlx5_1:1:0:0,", "+++--"),
            ("=mlx5", "-----"),
        ] {
            let parsed = HcaList::parse(list).unwrap();
            let signs = ports.map(|(name, port)| if parsed.admits(name, port) { '+' } else { '-' });
            assert_eq!(String::from_iter(signs), expected, "{list:?}");
        }
    }

    #[test]
    fn a_port_must_be_a_number() {
        assert!(HcaList::parse("mlx5_0:one").is_none());
        assert!(HcaList::parse("mlx5_0:256").is_none());
    }
}
