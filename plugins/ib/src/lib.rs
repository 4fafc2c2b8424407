//! `libnccl-net-ib.so`: the InfiniBand and RoCE back end as a plugin, with TCP for its handshakes.

#[cfg(feature = "verbs")]
ferrule_net::export_plugin!(ferrule_net_ib::Ib<ferrule_net_socket::Tcp>);
