#!/usr/bin/env bash
# Prepares what scripts/rdma-guest.sh boots, on Debian for x86-64. It installs nothing on the host.
#
#   scripts/rdma-env.sh FOLDER
#
# FOLDER/vmlinuz, FOLDER/initramfs   Debian's kernel, with Soft-RoCE, and scripts/rdma-init.sh
# FOLDER/ucx                         conda-forge's UCX, with its own libibverbs and providers
# FOLDER/providers                   Debian's verbs providers. With this folder in LD_LIBRARY_PATH,
#                                    NIXL's wheel finds libefa, and then crashes at exit.
set -euo pipefail

ucx=1.22
# Soft-RoCE asks for crc32 by name at run time, so no dependency brings that module in.
modules=(virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe rdma_ucm dummy)

folder=$(realpath --canonicalize-missing -- "${1:?expected the folder to make}")
PATH=$PATH:/usr/sbin:/sbin
for program in apt-get dpkg cpio depmod modprobe micromamba qemu-system-x86_64 ip rdma; do
  command -v $program >/dev/null || { echo "$0: $program is not installed" >&2 && exit 1; }
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The host's package lists may be absent, or name a kernel that the mirror has dropped.
apt=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
mkdir -p "$work"/{lists,cache} "$folder"
apt-get "${apt[@]}" -qq update

# unpack NAME PACKAGE...: puts the packages' files under $work/NAME.
unpack() (
  mkdir "$work/$1"
  cd "$work/$1"
  apt-get "${apt[@]}" -qq download "${@:2}"
  for package in *.deb; do dpkg -x "$package" .; done
)

unpack kernel "$(apt-cache "${apt[@]}" depends linux-image-amd64 | sed -n 's/^ *Depends: //p')"
release=$(ls "$work/kernel/lib/modules")
depmod --basedir "$work/kernel" "$release"
cp "$work/kernel/boot/vmlinuz-$release" "$folder/vmlinuz"

unpack busybox busybox-static
mkdir -p "$work"/initramfs/{bin,modules}
cp "$work/busybox/bin/busybox" "$work/initramfs/bin/"
install "$(dirname "$0")/rdma-init.sh" "$work/initramfs/init"
modprobe --config /dev/null --dirname "$work/kernel" --set-version "$release" --show-depends --all "${modules[@]}" |
  sed -n 's/^insmod \(.*\.ko\) *$/\1/p' | awk '!seen[$0]++' | while read -r module; do
  cp "$module" "$work/initramfs/modules/"
  basename "$module"
done >"$work/initramfs/modules/order"
# Not compressed: an emulated CPU unpacks slowly.
(cd "$work/initramfs" && find . | cpio --quiet --create --format=newc --owner=0:0) >"$folder/initramfs"

unpack providers ibverbs-providers libibverbs1 libnl-3-200 libnl-route-3-200
rm -rf "$folder"/{providers,ucx}
mkdir "$folder/providers"
cp -a "$work"/providers/{,usr/}lib/x86_64-linux-gnu/* "$folder/providers/"

micromamba create --quiet --yes --prefix "$folder/ucx" --override-channels --channel conda-forge "ucx=$ucx"
