#!/bin/sh
# Unpacks Debian 11's User-mode Linux, which is Linux 5.10, into the directory $1.
# It comes from this machine's Debian mirror, and apt's own lists stay as they are.
set -eu
apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
chmod 755 "$apt"
mkdir -p "$apt/lists/partial" "$(dirname "$1")"

# shellcheck disable=SC2016 # apt expands it
mirror() { apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1; }
if [ "$(id -u)" = 0 ]; then sudo=; else sudo=sudo; fi
[ -n "$(mirror)" ] || $sudo apt-get update -q
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(mirror) bullseye main" >"$apt/sources.list"
private() {
    apt-get -q -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" -o Acquire::Languages=none \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
private update --error-on=any
(cd "$apt" && private download user-mode-linux/bullseye)
dpkg-deb -x "$apt"/user-mode-linux_*.deb "$1.partial"
mv "$1.partial" "$1"
