#!/bin/sh
# Reads "pid PID START_TIME" and "dir PATH" lines to the end, then kills and removes what they name.

kill_family() {
    children=$(cat /proc/"$1"/task/*/children 2>/dev/null)
    kill -KILL "$1" 2>/dev/null
    for child in $children; do kill_family "$child"; done
}

mounts_below() {
    awk -v prefix="$1/" 'index($5, prefix) == 1 { print $5 }' /proc/self/mountinfo | tac
}

list=$(cat)

echo "$list" | while read -r kind pid started; do
    if [ "$kind" = pid ] && [ "$(sed 's/.*) //' "/proc/$pid/stat" 2>/dev/null | cut -d' ' -f20)" = "$started" ]; then
        kill_family "$pid"
    fi
done

echo "$list" | while read -r kind dir; do
    if [ "$kind" != dir ] || [ ! -d "$dir" ]; then continue; fi
    mounts_below "$dir" | while read -r mount; do
        # -c and -i keep umount from touching a dead mount; -f aborts a FUSE connection.
        umount -c -i -f "$mount" 2>/dev/null || umount -c -i -l "$mount" 2>/dev/null || fusermount3 -uz "$mount"
    done
    if [ -n "$(mounts_below "$dir")" ]; then
        echo "$dir still holds a mount" >&2
    elif ! rm -rf "$dir" 2>/dev/null; then
        chmod -R u+rwx "$dir"
        rm -rf "$dir"
    fi
done
