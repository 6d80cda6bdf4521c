#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the guest that scripts/rdma-guest.sh boots; scripts/rdma-env.sh packs it.
# A failure here ends the process, so the kernel panics and the host finds no status.
#
# The share "job" holds   settings   from the host: $reports, $shell, $rdma and, as "$@", folders to keep
#                         command    from the host: a script for $shell
#                         output     to the host: what the command prints
#                         status     to the host: the command's exit status
# shellcheck disable=SC2154 # The settings assign these variables.
set -eu
/bin/busybox --install -s /bin
export PATH=/bin

mkdir -p /dev /proc /host /guest /job
mount -t devtmpfs dev /dev
mount -t proc proc /proc
while read -r module; do insmod "/modules/$module"; done </modules/order

# share TAG OPTIONS FOLDER
share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$2" "$1" "$3"; }

share job cache=none /job
# shellcheck source=/dev/null
. /job/settings
# Without a cache, each of Python's many look-ups would be a round trip to the host.
share root ro,cache=loose /host
mount --bind /host /guest
mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount --bind /dev /guest/dev
mkdir /dev/shm /dev/pts
mount -t devpts pts /guest/dev/pts
mount -t tmpfs shm /guest/dev/shm
mount -t tmpfs tmp /guest/tmp
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# The empty /tmp and /dev/shm hide what the host has there, which may be the repository.
for folder; do
  [ ! -d "/guest$folder" ] || continue
  mkdir -p "/guest$folder"
  mount --bind "/host$folder" "/guest$folder"
done
mkdir -p "/guest$reports"
share reports cache=mmap "/guest$reports"

ip link set lo up
ip link add d0 type dummy
ip address add 192.0.2.1/24 dev d0
ip link set d0 mtu 9000 up # Room for RoCE's largest packet, of 4 KiB.
chroot /guest "$rdma" link add rxe0 type rxe netdev d0
# shellcheck disable=SC3045 # BusyBox has -l.
ulimit -l unlimited

# Through a pipe, since a command that opens /dev/stdout would truncate a file.
mkfifo /output
cat /output >>/job/output &
relay=$!
status=0
chroot /guest "$shell" -s </job/command >/output 2>&1 || status=$?

# Processes that the command left behind in the guest would hold the pipe open.
for process in /proc/[0-9]*; do
  case ${process#/proc/} in 1 | "$relay") ;; *) kill -KILL "${process#/proc/}" 2>/dev/null || true ;; esac
done
wait $relay
sync
echo $status >/job/status
poweroff -f
