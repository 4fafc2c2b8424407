//! `libnccl-net-sharp.so`: the CollNet that `ferrule aggregator` serves. The TCP back end comes with
//! it, because NCCL takes a CollNet only from the library of its network.

ferrule_net::export_plugin!(ferrule_net_socket::Tcp);
ferrule_net::export_collnet!(ferrule_net_sharp::Aggregators);
