#!/usr/bin/env bash
# Unpacks Debian's Python for arm64, with its headers, into the folder $1. $1/python runs it under qemu.
# It needs apt, but not root, and installs nothing.
set -euo pipefail
root=$(realpath -m "$1")
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$root" "$state/lists/partial" "$state/archives/partial"
touch "$state/status"

apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none
  -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true
  -o "Dir::Cache=$state" -o "Dir::State::lists=$state/lists" -o "Dir::State::status=$state/status")
# A source that has nothing for arm64 must not stop the others.
"${apt[@]}" update || true
"${apt[@]}" install --download-only --no-install-recommends python3-minimal libpython3-dev libstdc++6
for package in "$state"/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

cat > "$root/python" <<'END'
#!/bin/sh
root=$(dirname "$0")
exec qemu-aarch64 -L "$root" "$root/usr/bin/python3" -I "$@"
END
chmod +x "$root/python"
