#!/usr/bin/env bash
# Installs kvpass in each way that users do, and runs it outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$checkout/examples/demo.py" "$checkout/tests/one_liner.py" .
export KVPASS_HOME=$work/home

# Makes the environment $1, and installs $2 into it with nothing on the PATH but $3.
install() {
  "$tools/python" -m venv --without-pip "$1"
  PATH=$3 "$tools/pip" --python "$1/bin/python" install -q --no-deps "$2"
  # The dependencies are borrowed by path, which leaves the checkout's own editable install out.
  local site='import sysconfig; print(sysconfig.get_path("platlib"))'
  "$tools/python" -c "$site" > "$("$1/bin/python" -c "$site")/dependencies.pth"
}

install from-git "git+file://$checkout" "$PATH"
from-git/bin/python -c 'import sys, kvpass.kernels.cpu._native as n; assert n.__file__.startswith(sys.prefix), n'
from-git/bin/python demo.py

make -s -C "$checkout" wheel DIST="$work/dist"
install from-wheel dist/kvpass-*.whl "$work/from-wheel/bin"
PATH=$work/from-wheel/bin python one_liner.py

CXX=$work/no-compiler "$tools/pip" wheel -q --no-deps --no-build-isolation -w plain "$checkout"
install without-kernels plain/kvpass-*.whl "$PATH"
PYTHONPATH=$checkout/tests without-kernels/bin/python "$checkout/tests/without_kernels.py"
