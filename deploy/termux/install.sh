#!/data/data/com.termux/files/usr/bin/sh
# shellcheck shell=sh
# Installs sdnet in Termux and starts a worker. Run it again to upgrade.
set -eu

usage="usage: sh install.sh [KEY] [--no-start] [FLAGS OF sdnet serve-worker]
KEY is what 'sdnet key' prints on another device. Without it the phone keeps its keys, or makes one."

fail() {
    echo "error: $1" >&2
    exit 2
}

key=
start=yes
case "${1:-}" in
    -h | --help) echo "$usage" && exit 0 ;;
esac
# A key may be typed in groups with spaces between them.
while [ $# -gt 0 ] && [ "${1#-}" = "$1" ]; do
    key="$key$1"
    shift
done
if [ "${1:-}" = --no-start ]; then
    start=no
    shift
fi

checkout=$(cd "$(dirname "$0")/../.." && pwd)
[ -f "$checkout/pyproject.toml" ] || fail "run this script from a clone of sdnet, as deploy/termux/install.sh"
if [ -z "${PREFIX:-}" ] || ! command -v pkg >/dev/null; then
    fail "this script is for Termux on Android; elsewhere, follow README.md"
fi
venv=$PREFIX/opt/sdnet

echo "Upgrading and installing Termux packages"
# Termux supports no partial upgrade: new packages on an old system end in "CANNOT LINK EXECUTABLE".
# Nothing is asked, and a settings file that the owner has changed is kept.
pkg upgrade -y -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold
# pip cannot build the first group here. The second builds pyopencl and siphash24, which fetches a library with git.
pkg install -y python python-pip python-numpy python-grpcio python-pillow python-cryptography python-psutil \
    clang cmake ninja git pkg-config opencl-headers ocl-icd termux-api
# Only Mali and PowerVR phones need it, and its set-up fails on some others.
pkg install -y opencl-vendor-driver || echo "Going on without opencl-vendor-driver"

echo "Installing sdnet in $venv; the first time, pyopencl takes several minutes to compile"
python -m venv --system-site-packages "$venv"
PATH=$venv/bin:$PATH # the builds look for meson and cython there
pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }
# An isolated build would compile numpy, cmake and ninja from source, so the build tools go beside Termux's own.
pip install scikit-build-core nanobind meson-python cython
# Android resolves every symbol at load, and older drivers lack those of OpenCL 2 and 3. pip's cache, like an earlier
# install, may hold a build that needs them. More compilers at once would run a phone out of memory.
export PYOPENCL_PRETEND_CL_VERSION=1.2 CMAKE_BUILD_PARALLEL_LEVEL=2
build_pyopencl() { pip install --no-build-isolation --no-binary pyopencl --no-cache-dir "$@" "pyopencl>=2024.3"; }
built_for_1_2() { "$venv/bin/python" -c 'import pyopencl; assert pyopencl.get_cl_header_version() == (1, 2)' 2>/dev/null; }
build_pyopencl
built_for_1_2 || build_pyopencl --force-reinstall --no-deps
built_for_1_2 || fail "pyopencl did not build for OpenCL 1.2; the compiler's output is above"
SKIP_CYTHON=1 pip install "$checkout"
ln -sf "$venv/bin/sdnet" "$PREFIX/bin/sdnet"

[ -z "$key" ] || echo "$key" | "$venv/bin/sdnet" join -
"$venv/bin/sdnet" doctor --quick || fail "sdnet is installed, but has no usable device; the remedy is above"

if [ "$start" = no ]; then
    echo "Installed. Start a worker with: sdnet serve-worker --name phone --duty 0.8"
    exit 0
fi
echo "Starting the worker; Ctrl-C stops it. Next time, run: sdnet serve-worker --name phone --duty 0.8 $*"
# Where a flag is repeated the last wins, so yours replace these.
exec "$venv/bin/sdnet" serve-worker --name phone --duty 0.8 "$@"
