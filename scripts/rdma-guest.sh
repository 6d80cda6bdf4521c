#!/usr/bin/env bash
# Runs a command in an emulated machine that has a Soft-RoCE device, rxe0 at 192.0.2.1, and no network.
#
#   scripts/rdma-guest.sh FOLDER COMMAND...
#
# FOLDER comes from scripts/rdma-env.sh. The command runs as root in the current folder, with no
# input, and with only PATH and HOME of the environment. It sees the host's files, and can write to
# build/reports and to its own /tmp and /dev/shm. Both of its output streams arrive on stdout.
# The exit status is the command's; 124 after $RDMA_TIMEOUT seconds (900); 125 if the guest fails.
set -euo pipefail

fail() { echo "$0: $1" >&2 && exit "${2:-125}"; }

[ $# -ge 2 ] || fail "expected a folder from rdma-env.sh and a command"
[ -f "$1/initramfs" ] || fail "$1 has no guest; run scripts/rdma-env.sh first"
folder=$(realpath -- "$1")
shift
limit=${RDMA_TIMEOUT:-900}
[[ $limit =~ ^[1-9][0-9]*$ ]] || fail "RDMA_TIMEOUT must be a positive number of seconds"
command -v qemu-system-x86_64 >/dev/null || fail "qemu-system-x86_64 is not installed"
rdma=$(PATH=$PATH:/usr/sbin:/sbin command -v rdma) || fail "rdma is not installed"
here=$(pwd -P)
mkdir -p build/reports
reports=$(realpath build/reports)

job=$(mktemp -d)
children=()
trap 'kill "${children[@]}" 2>/dev/null || true; wait; rm -rf "$job"' EXIT

# The host's entries of /tmp and /dev/shm that the command needs, whole, so that `..` works too.
kept=()
IFS=: read -ra programs <<<"$PATH"
for needed in "$here" "$folder" "$HOME" "${programs[@]}"; do
  if [[ -d $needed && $(realpath -- "$needed") =~ ^/(tmp|dev/shm)/[^/]+ ]]; then kept+=("${BASH_REMATCH[0]}"); fi
done

# Unlike printf's %q, single quotes carry every character to any shell, in any locale.
quote() { for word; do printf "'%s' " "${word//\'/\'\\\'\'}"; done; }
cat >"$job/settings" <<SETTINGS
reports=$(quote "$reports")
shell=$(quote "$BASH")
rdma=$(quote "$rdma")
set -- $(quote "${kept[@]}")
SETTINGS
cat >"$job/command" <<COMMAND
export $(quote "PATH=$PATH" "HOME=$HOME")
cd $(quote "$here") && exec -- $(quote "$@") </dev/null
COMMAND
touch "$job"/{output,console}

# share TAG FOLDER [OPTIONS]: the argument of -virtfs, in which a comma is written twice.
share() { echo "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3:+,$3}"; }

# Any kernel fault ends QEMU at once. Defences against speculation only slow an emulated CPU down,
# and random addresses make QEMU translate the same code again for each process.
timeout --foreground --kill-after=5 "$limit" qemu-system-x86_64 \
  -accel tcg,thread=multi -cpu max -smp 2 -m 2560 -nodefaults -nic none -display none -no-reboot \
  -kernel "$folder/vmlinuz" -initrd "$folder/initramfs" -serial "file:$job/console" \
  -append 'console=ttyS0 quiet oops=panic panic=-1 mitigations=off norandmaps' \
  -virtfs "$(share root / readonly=on)" -virtfs "$(share reports "$reports")" -virtfs "$(share job "$job")" \
  </dev/null >"$job/qemu" 2>&1 &
guest=$!
# The output goes through a file, so that a slow reader neither loses any nor stalls the guest.
tail --lines=+1 --follow --sleep-interval=0.2 --pid=$guest "$job/output" &
children=("$guest" $!)
ended=0
wait $guest || ended=$?
wait
children=()

if [ -s "$job/status" ]; then exit "$(<"$job/status")"; fi
tail --quiet --lines=60 "$job"/{console,qemu} >&2
[ $ended != 124 ] || fail "the guest outlasted its limit of $limit s" 124
fail "the guest stopped before the command ended"
