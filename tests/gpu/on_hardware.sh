#!/usr/bin/env bash
# Runs the suite on real CuPy and NCCL, with no network, in at most 8 minutes.
#
#   on_hardware.sh                 on the GPU machine, whose Python needs NumPy and CuPy
#   on_hardware.sh --fetch [3.12]  beforehand, on a connected machine: the wheels for that Python
#   on_hardware.sh --rehearse      over the double, to try this script with no GPU
#
# PYTHON is the interpreter (default python3), and WHEELS the folder (default ./wheels).
set -euo pipefail

PYTHON=${PYTHON:-python3}
WHEELS=$(realpath -m "${WHEELS:-wheels}")
REPOSITORY=$(realpath "$(dirname "$0")/../..")
TOTAL_SECONDS=460
MOST_RANKS=4
MOST_WHEEL_MIB=64

die() {
    echo "on_hardware.sh: $*" >&2
    exit 2
}

fetch() {
    local platforms=() minor mebibytes
    for minor in $(seq 17 28); do
        platforms+=(--platform "manylinux_2_${minor}_$(uname -m)")
    done
    local download=("$PYTHON" -m pip download --quiet --disable-pip-version-check --dest "$WHEELS"
        --only-binary=:all: --implementation cp --python-version "$1"
        --platform "manylinux2014_$(uname -m)" "${platforms[@]}")
    "${download[@]}" pytest pytest-mpi hypothesis setuptools mpi4py mpich
    "${download[@]}" --no-deps ml_dtypes # It needs only NumPy, which came with CuPy.
    mebibytes=$(du --apparent-size --total --block-size=1M "$WHEELS"/*.whl | tail -1 | cut -f1)
    echo "The wheels for Python $1 in $WHEELS take $mebibytes MiB."
    ((mebibytes < MOST_WHEEL_MIB)) || die "the limit is $MOST_WHEEL_MIB MiB. Remove old wheels."
}

count_gpus() {
    timeout 60 "$PYTHON" - <<'PYTHON'
import sys

try:
    import cupy

    print(cupy.cuda.runtime.getDeviceCount())
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
PYTHON
}

is_installed() {
    "$PYTHON" -c 'import importlib.metadata as m, sys; m.version(sys.argv[1])' "$1" 2>/dev/null
}

has_mpi() {
    "$PYTHON" -c 'from mpicoll._launch import mpiexec; mpiexec.find_mpiexec()' 2>/dev/null
}

install_wheels() {
    local site root
    "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-index --no-deps \
        --ignore-installed --no-warn-script-location --prefix "$work/prefix" "$@" ||
        die "these wheels do not install. Run --fetch for $("$PYTHON" -V) into an empty folder."
    # Debian's Python puts all of it one folder deeper.
    root=$(dirname "$(find "$work/prefix" -maxdepth 2 -name lib -print -quit)")
    while read -r site; do
        export PYTHONPATH=$PYTHONPATH:$site
    done < <(find "$root" -maxdepth 3 -name '*-packages')
    export PATH=$root/bin:$PATH LD_LIBRARY_PATH=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

install_what_is_missing() {
    local missing=() mpi=() wheel name
    for wheel in "$WHEELS"/*.whl; do
        name=$(basename "$wheel" | cut -d- -f1)
        if [[ $name == mpich ]]; then
            mpi=("$wheel")
        elif [[ -f $wheel ]] && ! is_installed "$name"; then
            missing+=("$wheel")
        fi
    done
    ((${#missing[@]} == 0)) || install_wheels "${missing[@]}"
    ((${#mpi[@]} == 0)) || has_mpi || install_wheels "${mpi[@]}"
    local remedy="Run --fetch on a connected machine, and bring its wheels to $WHEELS."
    has_mpi || die "there is no MPI with a launcher. $remedy"
    for name in pytest pytest-mpi hypothesis ml_dtypes; do
        is_installed "$name" || die "$name is missing. $remedy"
    done
}

print_versions() {
    timeout 60 "$PYTHON" - <<'PYTHON'
import importlib.util
import platform
import sys

import cupy
from cupy.cuda import nccl, runtime

from mpicoll._launch.mpiexec import mpi_library

if not nccl.available:
    sys.exit("CuPy finds no NCCL. Install nvidia-nccl-cu12 or nvidia-nccl-cu13.")
torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
for name, version in {
    "GPU": f"{runtime.getDeviceCount()} x {runtime.getDeviceProperties(0)['name'].decode()}",
    "CUDA": f"runtime {runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}",
    "CuPy": cupy.__version__,
    "NCCL": nccl.get_version(),
    "torch": getattr(torch, "__version__", "unknown") if torch else "not installed",
    "MPI": mpi_library(),
    "Python": platform.python_version(),
}.items():
    print(f"{name:7}{version}")
PYTHON
}

# stage TITLE SECONDS RANKS PYTHON_ARGS...: a failure is noted, and the later stages still run.
stage() {
    local title=$1 limit=$2 ranks=$3 started=$SECONDS status=0 verdict
    shift 3
    echo "=== $title, $ranks ranks"
    limit=$((limit < TOTAL_SECONDS - SECONDS ? limit : TOTAL_SECONDS - SECONDS))
    if ((limit > 0)); then
        timeout --foreground --kill-after 8 "$limit" \
            "$PYTHON" tests/jobs.py "$ranks" "${as_rank[@]}" "$@" || status=$?
    else
        status=124
    fi
    case $status in
        0) verdict=passed ;;
        124) verdict="FAILED: out of time" ;;
        *) verdict="FAILED with status $status" ;;
    esac
    ((status == 0)) || outcome=1
    summary+=("$title, $ranks ranks: $verdict ($((SECONDS - started)) s)")
}

case ${1:-} in
    --fetch)
        fetch "${2:-3.12}"
        exit
        ;;
    --rehearse)
        doubles=$REPOSITORY/tests/gpu/double:$REPOSITORY/tests/gpu/double_torch
        export PYTHONPATH=$doubles${PYTHONPATH:+:$PYTHONPATH}
        export CUPY_DOUBLE_DEVICES=${CUPY_DOUBLE_DEVICES:-1}
        caveat="A rehearsal over the double: nothing ran on a GPU, and no figure here is a GPU's."
        echo "$caveat"
        ;;
    "") caveat= ;;
    *) die "usage: on_hardware.sh [--fetch [PYTHON_VERSION] | --rehearse]" ;;
esac

if ! gpus=$(count_gpus) || ((gpus == 0)); then
    die "$PYTHON finds no GPU. This needs an NVIDIA GPU, its driver and CuPy; set PYTHON to an" \
        "interpreter that has CuPy. Without a GPU, \`make test\` runs the suite over a double."
fi

# A copy, so that the native module is built for this Python and the checkout stays as it is.
PYTHON=$(realpath --no-symlinks "$(command -v "$PYTHON")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -C "$REPOSITORY" --exclude '*.so' --exclude __pycache__ -c \
    mpicoll tests setup.py pyproject.toml README.md | tar -C "$work" -x
cd "$work"
export PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
install_what_is_missing

pytest=(-m mpi4py -m pytest -p pytest_mpi --with-mpi -x -q --tb=short -p no:cacheprovider
    tests/gpu_ranks tests/ranks)
timeout 60 "$PYTHON" setup.py build_ext --inplace >build.log 2>&1 || true
if ! "$PYTHON" -c 'import mpicoll.transports.shm._native' 2>/dev/null; then
    echo "The native module does not build here, so ranks meet over MPI:"
    tail -2 build.log
    # The one test that expects shared memory.
    pytest+=(--deselect tests/ranks/test_groups.py::test_the_world_describes_the_job)
fi

echo "=== versions"
print_versions || die "the GPU libraries do not load."
driver=$(timeout 10 nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) ||
    driver="unknown: nvidia-smi does not run"
echo "driver ${driver%%$'\n'*}"

export NCCL_SOCKET_IFNAME=lo OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1 MPICOLL_TIMEOUT=60
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset PYTHONDONTWRITEBYTECODE
if ((gpus > 1)); then
    ranks=$((gpus < MOST_RANKS ? gpus : MOST_RANKS)) other_ranks=2 as_rank=()
else
    # NCCL lets ranks share a GPU if it takes them for separate hosts. It reads the name once.
    cat >as_own_host.py <<'PYTHON'
import os
import sys

rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
os.environ["NCCL_HOSTID"] = f"mpicoll-{rank}"
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
PYTHON
    ranks=2 other_ranks=$MOST_RANKS as_rank=(as_own_host.py)
    export NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 \
        NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0 NCCL_RAS_ENABLE=0 NCCL_MAX_CTAS=2
    caveat=${caveat:-"Ranks took turns on one GPU, over sockets: the figures show no real speed."}
fi
export TEST_ARRAYS=cupy
if "$PYTHON" -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    TEST_ARRAYS=cupy,torch
fi

outcome=0 summary=()
selection=(-k "test_streams or test_drawn_scenarios or test_messages")
# With "nccl", a group that cannot start NCCL raises, and so cannot pass on the fallback.
export MPICOLL_TRANSPORT=nccl
stage "the suite on NCCL" 250 "$ranks" "${pytest[@]}"
stage "a selection on NCCL" 70 "$other_ranks" "${pytest[@]}" "${selection[@]}"
MPICOLL_TRANSPORT=mpi \
    stage "a selection on the MPI fallback" 50 "$ranks" "${pytest[@]}" "${selection[@]}"
if [[ $TEST_ARRAYS == *torch ]] && "$PYTHON" -c 'import torch.distributed' 2>/dev/null; then
    stage "the torch.distributed backend" 90 "$ranks" -m mpi4py -m pytest -p pytest_mpi \
        --with-mpi -x -q --tb=short -p no:cacheprovider tests/pytorch/ranks -k cuda
fi
stage "the benchmark" 70 "$ranks" -m mpicoll bench --device cuda --compare \
    --per-rank 8,64K,1M,16M --iters 5

echo "=== summary, after $SECONDS s"
printf '%s\n' "${summary[@]}" ${caveat:+"$caveat"}
exit "$outcome"
