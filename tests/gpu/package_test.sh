#!/usr/bin/env bash
# Builds the release, unpacks it elsewhere, and uses it as someone without the source would.
# usage: package_test.sh TEST_GPU_LIBRARY
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
trap 'echo "package_test: line $LINENO failed" >&2' ERR

"$root/tools/package" --out "$work/dist"
package="$work/some where"
mkdir "$package"
tar -xf "$work"/dist/opwire-*-linux-*.tar.xz -C "$package" --strip-components 1
test -s "$package/share/licenses/onednn/LICENSE"
cd "$work"

env -i "$package/bin/opwire-server" --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 >ready &
server=$!
until [[ -s ready ]]; do kill -0 $server; sleep 0.1; done
read -r _ _ grpc metrics <ready
env -i "$package/bin/opwire-server" --probe --metrics-listen "${metrics#*=}"
environment=$(python -c 'import sys; print(sys.prefix)')
if grep -F -e "$root/" -e "$environment/" /proc/$server/maps; then
  echo 'package_test: the server loaded those from outside the package' >&2
  exit 1
fi
if [[ -e $root/build/release/lib/libopwire_gpu.so ]]; then
  # On CUDA's stub of a driver, the GPU library loads and finds no GPU.
  env -i LD_LIBRARY_PATH="$root/build/release/tests/gpu" CUDA_VISIBLE_DEVICES=-1 \
    "$package/bin/opwire-server" --require-gpu 2>log || true
  grep -q 'CUDA found no GPU' log
fi

expect_client_works() {
  python -m pip install --quiet --root-user-action ignore --no-deps --target "$1" "$2"
  PYTHONPATH=$1 python - "${grpc#*=}" "$1" <<'PYTHON'
import sys
import numpy as np
import opwire

assert opwire.__file__.startswith(sys.argv[2])
with opwire.Client(sys.argv[1]) as client:
    y = client.run("conv2d", [np.ones((1, 8, 9, 9), "f4"), np.ones((8, 8, 3, 3), "f4")]).outputs[0]
assert y.shape == (1, 8, 7, 7) and (y == 72).all()
PYTHON
}
expect_client_works "$work/from-wheel" "$work"/dist/opwire-*.whl
if [[ -e $root/.git ]]; then
  expect_client_works "$work/from-git" "git+file://$root#subdirectory=client/python"
fi
kill $server
wait $server

# The GPU check must skip where it has no GPU, and pass on the tests' stand-in for one.
status=0
OPWIRE_REQUIRE_GPU=0 CUDA_VISIBLE_DEVICES=-1 "$package/bin/opwire-gpu-check" &>summary || status=$?
test $status = 77
cp "$1" "$package/lib/libopwire_gpu.so"
env -i PATH=/usr/bin:/bin OPWIRE_KERNEL_CACHE_DIR="$root/build/release/tests/gpu/kernel-cache" \
  OPWIRE_TEST_SAMPLE=0 OPWIRE_TEST_FILTER='Edges.Act*' "$package/bin/opwire-gpu-check" conformance
