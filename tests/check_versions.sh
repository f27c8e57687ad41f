#!/usr/bin/env bash
# Tests kvpass with the `oldest` or the `newest` Python and dependencies that pyproject.toml accepts.
# Further arguments go to pytest, in the place of the quick set. UV_PYTHON may name the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
age=$1
shift
case $age in
  oldest) python=3.10 resolution=lowest-direct ;;
  newest) python=3.15 resolution=highest ;;
  *) echo "Expected oldest or newest, not $age." >&2 && exit 2 ;;
esac
env=build/$age/env
install() { uv pip install -q --python "$env" "$@"; }

uv venv -q --allow-existing --python "${UV_PYTHON:-$python}" "$env"
install --upgrade --resolution "$resolution" -r pyproject.toml --extra images --extra plot --extra serve
# The tests' own tools must not move what is being tested.
uv pip freeze -q --python "$env" --exclude-editable > "build/$age/versions.txt"
install -c "build/$age/versions.txt" hypothesis peft pytest pytest-xdist
if (($#)); then
  # The quick set needs none of these. They need later releases of some small dependencies.
  install -c <(grep -E '^(torch|transformers)==' "build/$age/versions.txt") \
    anthropic httpx2 openai trl
fi
install --no-deps --reinstall -C "build-dir=build/$age/kernels" -e .
"$env/bin/python" -V
grep -E '^(torch|transformers)==' "build/$age/versions.txt"

# What leans hardest on torch's and transformers' inner workings.
quick=(
  tests/test_api.py tests/hf/test_{generate,beams}.py tests/upstream
  tests/hf/test_never_stale.py::test_each_route_is_followed
  tests/hf/test_images.py::test_each_family_gives_the_baselines_tokens_and_the_same_bits_on_a_hit
  tests/test_hybrids.py::test_each_kind_gives_the_baselines_logits_and_cache_and_takes_that_back
  tests/weights/test_adapters.py::test_requests_for_several_adapters_are_each_answered_as_alone
)
(($#)) || set -- "${quick[@]}"
GOMP_SPINCOUNT=1000 "$env/bin/pytest" -q -n auto --dist loadgroup -p old_transformers -m "not slow" "$@"
