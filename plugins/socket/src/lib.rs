//! `libnccl-net-socket.so`: the TCP back end as a plugin.

ferrule_net::export_plugin!(ferrule_net_socket::Tcp);
