#!/bin/sh
# PID 1 of a User-mode Linux guest. Runs the daemon in cgroups, and prints "report NAME JSON" lines.
# $BINARY is computerd, and $VERSION is v1 or v2.
# shellcheck disable=SC2016 # the jobs' shells expand what is in single quotes
export PATH=/usr/bin:/usr/sbin HOME=/run
mount -t proc none /proc
mount -t sysfs none /sys
mount -t tmpfs none /run
ip link set lo up
cp "$BINARY" /run/computerd
if [ "$VERSION" = v2 ]; then
    mount -t cgroup2 none /sys/fs/cgroup
    echo '+memory +pids +cpu' >/sys/fs/cgroup/cgroup.subtree_control
    memory=/sys/fs/cgroup pids=/sys/fs/cgroup cpu=/sys/fs/cgroup
    memory_max=memory.max cpu_weight=cpu.weight
else
    mount -t tmpfs none /sys/fs/cgroup
    memory=/sys/fs/cgroup/memory pids=/sys/fs/cgroup/pids cpu=/sys/fs/cgroup/cpu,cpuacct
    for mount in $memory $pids $cpu; do mkdir "$mount" && mount -t cgroup -o "${mount##*/}" none "$mount"; done
    memory_max=memory.limit_in_bytes cpu_weight=cpu.shares
fi
export FUSE_MOUNT=none STATE_DIR=/run/state PORT=80 HEARTBEAT_TIMEOUT_MS=600000
api=http://127.0.0.1/api/jobs

report() { echo "report $1 $2"; }
quoted() { tr '\n' ' ' | sed 's/["\\]//g; s/.*/"&"/'; }

# within CGROUP COMMAND...: becomes the command, so it is for a subshell.
within() {
    for mount in $memory $pids $cpu; do mkdir -p "$mount/$1" && echo 0 >"$mount/$1/cgroup.procs"; done
    shift
    exec "$@"
}

# start CGROUP [VARIABLE=VALUE]...
start() {
    cgroup=$1
    shift
    within "$cgroup" env "$@" /run/computerd &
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

own='own=$(grep -m1 -o /.*/jobs/.* /proc/self/cgroup)'

start plain
job hog '"memoryBytes":33554432' 'sleep 600 & head -c 200000000 /dev/zero | tail; sleep 600'
job modest '"memoryBytes":67108864' 'head -c 20000000 /dev/zero | tail | wc -c'
job forks '"processes":4' 'for n in 1 2 3 4 5; do sleep 1 & echo $n; done 2>/dev/null'
job weight '"cpuWeight":7' "$own; cat $cpu\$own/$cpu_weight"
job unlimited '' "$own; echo \$own; cat $cpu\$own/$cpu_weight"
job escape '"processes":9' "$own; cd $pids\$own; for file in pids.max ../../daemon/cgroup.procs; do echo 0 >\$file || echo no; done 2>/dev/null"
job invalid '"memoryBytes":1' 'true'
until [ "$(find /sys/fs/cgroup -path '*/jobs/*' -type d ! -name shared | wc -l)" = 0 ]; do sleep 0.1; done
report tidy true

# No process can be created any more, and a job can still be killed.
for name in a b; do curl -s -o /dev/null $api --json "{\"id\":\"$name\",\"argv\":[\"sleep\",\"600\"]}"; done
echo 1 >"$pids/$cgroup/pids.max"
for keeper in $(pgrep -x computerd-keep); do pgrep -P "$keeper" >/dev/null || kill -9 "$keeper"; done
report exhausted "$(curl -s $api --json '{"source":"true"}')"
curl -s $api/a/signal --json '{"signal":"KILL"}'
report killed "$(curl -s $api/a/events | sed -n 's/^data: *//p' | tail -n 1)"
stop

start defaults EXEC_MEMORY_MAX=48m EXEC_PIDS_MAX=50 EXEC_CPU_WEIGHT=20
job defaults '"processes":60' "$own; cat $memory\$own/$memory_max $pids\$own/pids.max $cpu\$own/$cpu_weight"

# The whole daemon runs out of memory, and a job that is within its own limit lives on.
curl -s -o /dev/null $api --json '{"id":"bystander","limits":{"memoryBytes":9000000},"argv":["sleep","600"]}'
echo 100M >"$memory/$cgroup/$memory_max"
job crowder '"memoryBytes":1000000000' 'head -c 200000000 /dev/zero | tail'
report bystander "$(curl -s $api/bystander)"
stop

if [ "$VERSION" = v2 ]; then
    mkdir $memory/pod && echo 1 >$memory/pod/memory.oom.group
    report pod "$(within pod /run/computerd check | grep oom | quoted)"
fi

within shared sleep 600 &
start shared
job shared '"processes":60' 'true'
stop

echo o >/proc/sysrq-trigger
sleep 60
