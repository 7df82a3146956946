#!/bin/sh
# PID 1 of a User-mode Linux guest. Runs the daemon in cgroups, and prints "report NAME JSON" lines.
# $BINARY is computerd.
# shellcheck disable=SC2016 # the jobs' shells expand what is in single quotes
export PATH=/usr/bin:/usr/sbin HOME=/run
mount -t proc none /proc
mount -t sysfs none /sys
mount -t tmpfs none /run
mount -t cgroup2 none /sys/fs/cgroup
ip link set lo up
cp "$BINARY" /run/computerd
echo '+memory +pids +cpu' >/sys/fs/cgroup/cgroup.subtree_control
export FUSE_MOUNT=none STATE_DIR=/run/state PORT=80 HEARTBEAT_TIMEOUT_MS=600000
api=http://127.0.0.1/api/jobs

report() { echo "report $1 $2"; }
quoted() { tr '\n' ' ' | sed 's/["\\]//g; s/.*/"&"/'; }

# start CGROUP [VARIABLE=VALUE]...
start() {
    cgroup=/sys/fs/cgroup/$1
    shift
    mkdir -p "$cgroup"
    sh -c 'echo 0 >"$0/cgroup.procs"; exec env "$@" /run/computerd' "$cgroup" "$@" &
    daemon=$!
    curl -s -o /dev/null --retry 60 --retry-connrefused --retry-delay 1 http://127.0.0.1/health
}

stop() {
    kill "$daemon"
    wait "$daemon"
}

# job NAME LIMITS SOURCE
job() {
    output=$(curl -s "$api?follow=output" --json "{\"id\":\"$1\",\"limits\":{$2},\"source\":\"$3\"}" | quoted)
    report "$1" "{\"output\":${output:-\"\"},\"job\":$(curl -s "$api/$1")}"
}

own='cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)'

start plain
job hog '"memoryBytes":33554432' 'sleep 600 & head -c 200000000 /dev/zero | tail'
job modest '"memoryBytes":67108864' 'head -c 20000000 /dev/zero | tail | wc -c'
job forks '"processes":4' 'for n in 1 2 3 4 5; do sleep 1 & echo $n; done 2>/dev/null'
job weight '"cpuWeight":7' "$own; cat cpu.weight"
job unlimited '' "$own; pwd; cat cpu.weight"
job escape '"processes":9' "$own; for file in pids.max ../../daemon/cgroup.procs; do echo 0 >\$file || echo no; done 2>/dev/null"
job invalid '"memoryBytes":1' 'true'
until [ "$(find "$cgroup/jobs" -mindepth 1 -type d ! -name shared | wc -l)" = 0 ]; do sleep 0.1; done
report tidy true

# No process can be created any more, and a job can still be killed.
for name in a b; do curl -s -o /dev/null $api --json "{\"id\":\"$name\",\"argv\":[\"sleep\",\"600\"]}"; done
echo 1 >"$cgroup/pids.max"
for keeper in $(pgrep -x computerd-keep); do pgrep -P "$keeper" >/dev/null || kill -9 "$keeper"; done
report exhausted "$(curl -s $api --json '{"source":"true"}')"
curl -s $api/a/signal --json '{"signal":"KILL"}'
report killed "$(curl -s $api/a/events | sed -n 's/^data: *//p' | tail -n 1)"
stop

start defaults EXEC_MEMORY_MAX=48m EXEC_PIDS_MAX=50 EXEC_CPU_WEIGHT=20
job defaults '"processes":60' "$own; cat memory.max pids.max cpu.weight"
stop

mkdir /sys/fs/cgroup/shared
sleep 600 &
echo $! >/sys/fs/cgroup/shared/cgroup.procs
start shared
job shared '"processes":60' 'true'
stop

echo o >/proc/sysrq-trigger
sleep 60
