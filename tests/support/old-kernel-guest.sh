#!/bin/sh
# PID 1 of a Linux 5.10 guest. Serves a mount over the ext4 disk ubdb, and prints "report NAME TEXT"
# lines. $BINARY is computerd, and $MODULES holds the kernel's modules.
export PATH=/usr/bin:/usr/sbin HOME=/run
mount -t proc none /proc
mount -t tmpfs none /run
insmod "$MODULES"/*/kernel/fs/fuse/fuse.ko
ip link set lo up
mkdir /run/disk
mount /dev/ubdb /run/disk
cp "$BINARY" /run/computerd

report() { echo "report $1 $2"; }
cold() { sync && echo 3 >/proc/sys/vm/drop_caches; }
api() { path=$1 && shift && curl -s --retry 60 --retry-connrefused --retry-delay 1 "http://127.0.0.1$path" "$@"; }

mkdir /run/disk/workspace
seq 150000 | head -c 900000 | tee /run/expected >/run/disk/workspace/f
chown -R 41000:41000 /run/disk/workspace
FUSE_MOUNT=fuse MOUNT_POINT=/run/disk/workspace STATE_DIR=/run/state PORT=80 HEARTBEAT_TIMEOUT_MS=600000 /run/computerd &
# Answered once the daemon has read the tree, which would warm the cache.
api /__computerd/checkpoint -X POST >/dev/null
cd /run/disk/workspace || exit
report kernel "$(uname -r) $(stat -f -c %T .)"

cold
report read "$(cmp f /run/expected 2>&1 && echo same)"
echo more | tee -a /run/expected >>f
cold
report append "$(cmp f /run/expected 2>&1 && echo same)"

for text in first second; do
    cat put 2>/dev/null
    api /api/files/put -X PUT --data-binary $text
done >/dev/null
report put "$(cat put)"

exec 3<>unlinked
rm unlinked
kill -KILL "$(pgrep -P $! -x mountd)"
echo kept >&3 || echo kept >&3
report crash "$(cat /proc/self/fd/3)"

echo o >/proc/sysrq-trigger
sleep 60
