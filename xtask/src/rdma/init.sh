#!/bin/busybox sh
# The virtual machine's first process. It mounts the host's files, read-only, and makes two rails,
# each a veth pair with a Soft-RoCE device at either end:
#
#   rxe0 on veth0, 192.0.2.1      --   rxe1 on veth1, 192.0.2.2
#   rxe2 on veth2, 198.51.100.1   --   rxe3 on veth3, 198.51.100.2
#
# Then it runs /job/command, and leaves the exit status in /job/status.
/bin/busybox --install -s /bin
set -e
mkdir -p /proc /sys /dev /host /job
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose host /host
mount -t 9p -o trans=virtio,version=9p2000.L job /job
for folder in /proc /sys /dev; do mount --bind $folder /host$folder; done
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run

# Both ends of a rail are in this one namespace, so packets come from a local address.
echo 1 > /proc/sys/net/ipv4/conf/all/accept_local
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
ulimit -l unlimited
in_host() {
  chroot /host /usr/bin/env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/run "$@"
}
{
  echo link set lo up
  for rail in "veth0 veth1 192.0.2" "veth2 veth3 198.51.100"; do
    set -- $rail
    echo "link add $1 mtu 4200 type veth peer name $2 mtu 4200"
    echo "address add $3.1/24 dev $1"
    echo "address add $3.2/24 dev $2"
    echo "link set $1 up"
    echo "link set $2 up"
  done
} | in_host ip -batch -
for n in 0 1 2 3; do echo "link add rxe$n type rxe netdev veth$n"; done | in_host rdma -b -

{
  status=0
  in_host sh -c "$(cat /job/command)" < /dev/null 2>&1 || status=$?
  echo $status > /job/status
} | cat > "$(echo /dev/vport*p1)"
poweroff -f
