#!/usr/bin/env bash
# Installs the last commit as users do, through git, and runs the demo outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$checkout/examples/demo.py" .

"$tools/python" -m venv user
user/bin/pip install -q --no-deps "git+file://$checkout"
# The dependencies are borrowed by path, which leaves the checkout's own editable install out.
site='import sysconfig; print(sysconfig.get_path("platlib"))'
"$tools/python" -c "$site" > "$(user/bin/python -c "$site")/dependencies.pth"
user/bin/python -c 'import sys, kvpass.kernels.cpu._native as n; assert n.__file__.startswith(sys.prefix), n'
KVPASS_HOME=$work/home user/bin/python demo.py

CXX=$work/no-compiler "$tools/pip" wheel -q --no-deps --no-build-isolation -w plain "$checkout"
user/bin/pip install -q --no-deps --force-reinstall plain/kvpass-*.whl
KVPASS_HOME=$work/home PYTHONPATH=$checkout/tests user/bin/python "$checkout/tests/without_kernels.py"
