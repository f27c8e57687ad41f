#!/usr/bin/env bash
# Installs kvpass as users do, from a wheel and through git, and runs the demo outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$checkout/examples/demo.py" .

"$tools/pip" wheel -q --no-deps -w dist "$checkout"
# The dependencies are borrowed by path, which leaves the checkout's own editable install out.
dependencies=$("$tools/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
for source in dist/kvpass-*.whl "git+file://$checkout"; do
  "$tools/python" -m venv --clear user
  user/bin/pip install -q --no-deps "$source"
  site=$(user/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  echo "$dependencies" > "$site/dependencies.pth"
  user/bin/python -c 'import kvpass, sys; assert kvpass.__file__.startswith(sys.prefix), kvpass.__file__'
  KVPASS_HOME=$work/home user/bin/python demo.py
done

CXX=$work/no-compiler "$tools/pip" wheel -q --no-deps --no-build-isolation -w plain "$checkout"
user/bin/pip install -q --no-deps --force-reinstall plain/kvpass-*.whl
KVPASS_HOME=$work/home PYTHONPATH=$checkout/tests user/bin/python "$checkout/tests/without_kernels.py"
