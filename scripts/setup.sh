# Sourced by the scripts beside it. Installs what is missing, and changes nothing else outside the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
venv=${SDNET_VENV:-.venv}
python=${SDNET_PYTHON:-python3}

# system_packages NAME...: Debian's and Ubuntu's names.
system_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This system has no apt-get. If a later step fails, install the equivalents of: $*" >&2
        return
    fi
    local missing=() package sudo=()
    for package in "$@"; do
        dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    ${sudo[@]+"${sudo[@]}"} apt-get update -qq
    ${sudo[@]+"${sudo[@]}"} env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# python_environment: makes the virtual environment and activates it.
python_environment() {
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "sdnet needs Python 3.11 or later as $python." >&2
        exit 2
    fi
    "$python" -c 'import ensurepip' 2>/dev/null || system_packages python3-venv
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    # shellcheck disable=SC1091
    . "$venv/bin/activate"
}

# python_packages EXTRAS: installs the checkout in that environment.
python_packages() {
    export PIP_DISABLE_PIP_VERSION_CHECK=1
    echo "Installing sdnet[$1] in $venv" >&2
    # The release that the tests run on. A torch that is already there is kept. Few modules are ever imported.
    pip show -q torch 2>/dev/null || pip install -q --no-compile torch==2.13.0
    pip install -q --no-compile -e ".[$1]"
}

# intel_opencl: Intel's processor runtime from conda-forge, the one driver here with a phone's half arithmetic.
intel_opencl() {
    export SDNET_TEST_INTEL_OPENCL=${SDNET_TEST_INTEL_OPENCL:-$VIRTUAL_ENV/intel-opencl}
    [ ! -d "$SDNET_TEST_INTEL_OPENCL/etc/OpenCL/vendors" ] || return 0
    if [ "$(uname -m)" != x86_64 ] || ! command -v micromamba >/dev/null; then
        echo "The tests on Intel's OpenCL runtime need an x86-64 processor and micromamba, and are skipped." >&2
        unset SDNET_TEST_INTEL_OPENCL
        return
    fi
    echo "Installing Intel's OpenCL runtime in $SDNET_TEST_INTEL_OPENCL" >&2
    micromamba create -q -y -p "$SDNET_TEST_INTEL_OPENCL" --override-channels -c conda-forge intel-opencl-rt >/dev/null
}

# lavapipe: Mesa's Vulkan driver for the processor. conda-forge's build has f16 and subgroups, which Debian 12's lacks.
lavapipe() {
    local folder=$VIRTUAL_ENV/lavapipe
    if [ ! -d "$folder/share/vulkan/icd.d" ]; then
        if ! command -v micromamba >/dev/null; then
            system_packages mesa-vulkan-drivers
            return
        fi
        echo "Installing lavapipe in $folder" >&2
        micromamba create -q -y -p "$folder" --override-channels -c conda-forge mesa-lavapipe >/dev/null
    fi
    export VK_ADD_DRIVER_FILES=$folder/share/vulkan/icd.d
}

# node_packages: ESLint, as package-lock.json pins it. It needs Node 18.18 or later.
node_packages() {
    command -v npm >/dev/null || system_packages nodejs npm
    [ ! node_modules/.package-lock.json -nt package-lock.json ] || return 0
    echo "Installing ESLint in node_modules" >&2
    npm ci --silent --ignore-scripts --no-audit --no-fund
}
