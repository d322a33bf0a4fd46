#!/usr/bin/env bash
# Runs the suite on real CuPy and NCCL, with no network.
#
#   on_hardware.sh                 on the GPU machine, which needs NumPy, CuPy and a C compiler
#   on_hardware.sh --fetch [3.12]  beforehand, on a connected machine: the wheels for that Python
#   on_hardware.sh --rehearse      over the double, to try this script with no GPU
#
# PYTHON         the interpreter (default python3)
# WHEELS         the wheels' folder (default ./wheels)
# STAGES         the stages to run, by name (default all)
# LOGS           the logs' folder (default $OUT if set, else a new temporary one)
# TOTAL_SECONDS  a limit on the whole run (default none)
set -euo pipefail

# The cheapest and likeliest to pass come first, each with its limit in seconds. A cold cache of
# CuPy's kernels has to fit, and any one stage with the set-up in ten minutes.
ALL_STAGES=(one-rank:180 several-ranks:180 torch:360 jax:120 graphs:120 peer-death:300 bench:420
    example:120 fallback:180 other-size:240 suite:480)

PYTHON=${PYTHON:-python3}
WHEELS=$(realpath -m "${WHEELS:-wheels}")
REPOSITORY=$(realpath "$(dirname "$0")/../..")
NATIVE_MODULE=_native # in whichever subpackage setup.py puts it
WHEELS_REMEDY="Run --fetch on a connected machine, and bring its wheels to $WHEELS."
MOST_RANKS=4
MOST_FAILURES=5
MOST_WHEEL_MIB=48 # so that the wheels and the checkout together stay under 64 MiB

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
    local missing=() wheel name
    for wheel in "$WHEELS"/*.whl; do
        name=$(basename "$wheel" | cut -d- -f1)
        if [[ -f $wheel && $name != mpich ]] && ! is_installed "$name"; then
            missing+=("$wheel")
        fi
    done
    ((${#missing[@]} == 0)) || install_wheels "${missing[@]}"
    for name in pytest pytest-mpi hypothesis ml_dtypes setuptools mpi4py; do
        is_installed "$name" || die "$name is missing. $WHEELS_REMEDY"
    done
}

build_native_module() {
    local file
    timeout 180 "$PYTHON" setup.py build_ext --inplace >build.log 2>&1 || true
    file=$(find mpicoll -name "$NATIVE_MODULE*.so" -print -quit)
    file=${file%%.*}
    if [[ -z $file ]] || ! "$PYTHON" -c "import ${file//\//.}" 2>>build.log; then
        tail -20 build.log >&2
        die "the native module does not build. It needs a C compiler and Python's headers."
    fi
}

install_mpi_if_missing() {
    has_mpi && return
    # With its own mpi4py, as the one at hand may be linked to an MPI that is gone.
    local wheels=("$WHEELS"/mpich-*.whl "$WHEELS"/mpi4py-*.whl)
    [[ ! -f ${wheels[0]} ]] || install_wheels "${wheels[@]}"
    has_mpi || die "there is no MPI with a launcher. $WHEELS_REMEDY"
}

print_versions() {
    timeout 60 "$PYTHON" - <<'PYTHON'
import importlib.metadata
import platform
import sys

import cupy
from cupy.cuda import nccl, runtime

from mpicoll._launch.mpiexec import mpi_library

if not nccl.available:
    sys.exit("CuPy finds no NCCL. Install nvidia-nccl-cu12 or nvidia-nccl-cu13.")
installed = {each.name: each.version for each in importlib.metadata.distributions()}
for name, version in {
    "GPU": f"{runtime.getDeviceCount()} x {runtime.getDeviceProperties(0)['name'].decode()}",
    "CUDA": f"runtime {runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}",
    "CuPy": cupy.__version__,
    "NCCL": nccl.get_version(),
    "torch": installed.get("torch", "not installed"),
    "JAX": installed.get("jax", "not installed"),
    "MPI": mpi_library(),
    "Python": platform.python_version(),
}.items():
    print(f"{name:7}{version}")
PYTHON
}

say() {
    printf '%s\n' "$@" | tee -a "$LOGS/summary.log"
}

can_run() {
    timeout 90 "$PYTHON" -c "$1" >>"$LOGS/stages.log" 2>&1
}

# Within what is left of the stage's time. SIGINT, because pytest then ends its own jobs.
limited() {
    local left=$((started + limit - SECONDS))
    ((left > 0)) || return 124
    timeout --foreground --signal INT --kill-after 10 "$left" "$PYTHON" "$@"
}

on_ranks() {
    limited tests/jobs.py "$1" "${as_rank[@]}" "${@:2}"
}

suite_on_ranks() {
    on_ranks "$1" -m mpi4py "${pytest[@]}" --with-mpi -o faulthandler_timeout=90 "${@:2}"
}

on_one_then_several() {
    local alone=0
    suite_on_ranks 1 "$@" || alone=$?
    suite_on_ranks "$ranks" "$@" && return "$alone"
}

torch_backend() {
    local options=(-k cuda)
    if [[ -n $is_rehearsal ]]; then # Real torch on the double's devices, which are slow.
        local -x PYTHONPATH=${PYTHONPATH/"$lookalike"/"$work/tests/pytorch"}
        options=(-p simulated_cuda -k "cuda and not test_every_")
    fi
    on_one_then_several "${options[@]}" tests/pytorch/ranks
}

# For tests that start jobs themselves.
own_jobs() {
    TEST_OWN_GPU=1 TEST_AS_RANK=${as_rank[*]} limited "${pytest[@]}" "$@"
}

# bench RANKS NAME OPTIONS...
bench() {
    local results=bench-$1-$2.json
    on_ranks "$1" -m mpicoll bench "${@:3}" --device cuda --compare --json "$results" &&
        "$PYTHON" tests/gpu/bench_summary.py "$results" >>"$LOGS/summary.log"
}

run_stage() {
    local suite=(tests/gpu_ranks tests/ranks)
    local selection="test_streams or test_launches or test_drawn_scenarios or test_messages"
    case $1 in
        one-rank) suite_on_ranks 1 "${suite[@]}" -k "test_one_rank or $selection" ;;
        several-ranks) suite_on_ranks "$ranks" "${suite[@]}" -k "$selection" ;;
        torch) torch_backend ;;
        jax) suite_on_ranks "$ranks" tests/gpu_ranks/test_jax_arrays.py ;;
        graphs) on_one_then_several tests/gpu_ranks/test_graphs.py ;;
        peer-death) own_jobs tests/gpu/test_peer_death.py ;;
        bench)
            # One rank shows the cost of a call on a real GPU even where ranks would share one.
            bench 1 small allreduce --per-rank 8,64K &&
                bench "$ranks" small allreduce --per-rank 8,64K "${few_samples[@]}" &&
                bench "$ranks" large --per-rank 1M,16M "${few_samples[@]}"
            ;;
        example) own_jobs tests/examples/test_kmeans_example.py -k on_gpus ;;
        fallback) MPICOLL_TRANSPORT=mpi suite_on_ranks "$ranks" "${suite[@]}" -k "$selection" ;;
        other-size) suite_on_ranks "$other_ranks" "${suite[@]}" -k "$selection" ;;
        suite) suite_on_ranks "$ranks" "${suite[@]}" -k "not real_jax and not test_graphs" ;;
    esac
}

# Prints what the stage needs and this machine lacks.
lacking_for() {
    if [[ $1 == jax && -z $is_rehearsal ]]; then
        can_run 'import jax; jax.devices("gpu")' || echo "JAX with CUDA"
    elif [[ $1 == torch && -n $is_rehearsal ]]; then
        is_installed torch || echo "a CPU build of torch"
    elif [[ $1 == torch ]]; then
        [[ $TEST_ARRAYS == *torch ]] && can_run 'import torch.distributed' ||
            echo "torch.distributed with CUDA"
    fi
}

keep_nccl_logs() {
    local file
    for file in nccl/*; do
        [[ -f $file ]] || continue
        { echo "=== $1, process ${file#nccl/}" && cat "$file"; } | gzip >>"$LOGS/nccl.log.gz"
        rm "$file"
    done
}

# stage NAME SECONDS: a failure is noted, and the later stages still run.
stage() {
    local name=$1 limit=$2 started=$SECONDS status=0 lacking verdict
    echo "=== $name" | tee -a "$LOGS/stages.log"
    lacking=$(lacking_for "$name")
    if [[ -n ${TOTAL_SECONDS:-} ]] && ((limit > TOTAL_SECONDS - SECONDS)); then
        limit=$((TOTAL_SECONDS - SECONDS))
    fi
    if [[ -n $lacking && -z ${STAGES:-} ]]; then
        verdict="skipped: needs $lacking"
    elif [[ -n $lacking ]]; then
        verdict="NOT RUN: needs $lacking" outcome=1
    elif ((limit <= 0)); then
        verdict="NOT RUN: no time is left" outcome=1
    else
        run_stage "$name" 2>&1 | tee -a "$LOGS/stages.log" >stage.log || status=$?
        keep_nccl_logs "$name"
        case $status in
            0) verdict=passed ;;
            124) verdict="FAILED: out of time" outcome=1 ;;
            *) verdict="FAILED with status $status" outcome=1 ;;
        esac
        if ((status != 0)); then
            tail -40 stage.log
        else
            grep -E '^XFAIL|^=+ .* passed' stage.log || true
        fi
    fi
    say "$name: $verdict ($((SECONDS - started)) s)"
}

is_rehearsal= caveat=
case ${1:-} in
    --fetch)
        fetch "${2:-3.12}"
        exit
        ;;
    --rehearse)
        lookalike=$REPOSITORY/tests/gpu/double_torch
        export PYTHONPATH=$REPOSITORY/tests/gpu/double:$lookalike${PYTHONPATH:+:$PYTHONPATH}
        export CUPY_DOUBLE_DEVICES=${CUPY_DOUBLE_DEVICES:-1}
        is_rehearsal=1
        caveat="A rehearsal over the double: nothing ran on a GPU, and no figure here is a GPU's."
        echo "$caveat"
        ;;
    "") ;;
    *) die "usage: on_hardware.sh [--fetch [PYTHON_VERSION] | --rehearse]" ;;
esac

names=${ALL_STAGES[*]%:*}
chosen=${STAGES:-$names}
chosen=${chosen//,/ }
for name in $chosen; do
    [[ " $names " == *" $name "* ]] || die "there is no stage '$name'. STAGES takes: $names"
done
[[ $chosen == *[a-z]* ]] || die "STAGES names no stage. It takes: $names"
[[ ${TOTAL_SECONDS:-1} =~ ^[1-9][0-9]*$ ]] || die "TOTAL_SECONDS must be a number of seconds."

if ! gpus=$(count_gpus) || ((gpus == 0)); then
    die "$PYTHON finds no GPU. This needs an NVIDIA GPU, its driver and CuPy; set PYTHON to an" \
        "interpreter that has CuPy. Without a GPU, \`make test\` runs the suite over a double."
fi

# Three files whatever the stages, so that they are easy to bring back from another machine.
LOGS=$(realpath -m "${LOGS:-${OUT:-$(mktemp -d -t mpicoll-gpu-logs.XXXXXX)}}")
mkdir -p "$LOGS"
rm -f "$LOGS"/{summary.log,stages.log,nccl.log.gz}

# A copy, so that the native module is built for this Python and the checkout stays as it is.
PYTHON=$(realpath --no-symlinks "$(command -v "$PYTHON")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -C "$REPOSITORY" --exclude '*.so' --exclude __pycache__ -c \
    mpicoll tests examples setup.py setup.cfg pyproject.toml README.md | tar -C "$work" -x
cd "$work"
export PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
install_what_is_missing
build_native_module
install_mpi_if_missing

print_versions | tee -a "$LOGS/summary.log" || die "the GPU libraries do not load."
driver=$(timeout 10 nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) ||
    driver="unknown: nvidia-smi does not run"
say "driver ${driver%%$'\n'*}"

export PYTHONPATH=$PYTHONPATH:$work/tests/gpu # for the plugin
pytest=(-m pytest -p pytest_mpi -p failures_at_once -p no:cacheprovider -v --tb=short
    --maxfail "$MOST_FAILURES")
mkdir nccl
export NCCL_DEBUG=${NCCL_DEBUG:-INFO} NCCL_DEBUG_FILE=$work/nccl/%p
export XLA_PYTHON_CLIENT_PREALLOCATE=false # Else each rank's JAX takes most of the GPU.
export NCCL_SOCKET_IFNAME=lo OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1 MPICOLL_TIMEOUT=60
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset PYTHONDONTWRITEBYTECODE
if ((gpus > 1)); then
    ranks=$((gpus < MOST_RANKS ? gpus : MOST_RANKS)) other_ranks=2 as_rank=() few_samples=()
else
    # NCCL lets ranks share a GPU if it takes them for separate hosts. It reads the name once.
    cat >as_own_host.py <<'PYTHON'
import os
import sys

rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
os.environ["NCCL_HOSTID"] = f"mpicoll-{rank}"
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
PYTHON
    ranks=2 other_ranks=$MOST_RANKS as_rank=(as_own_host.py) few_samples=(--iters 9)
    export NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 \
        NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0 NCCL_RAS_ENABLE=0 NCCL_MAX_CTAS=2
    caveat=${caveat:-"Ranks took turns on one GPU, over sockets: the figures show no real speed."}
fi
export TEST_ARRAYS=cupy
if can_run 'import torch; assert torch.cuda.is_available()'; then
    TEST_ARRAYS=cupy,torch
fi
say "arrays $TEST_ARRAYS" "ranks  $ranks, and $other_ranks for other-size" "set-up $SECONDS s"

# With "nccl", a group that cannot start NCCL raises, and so cannot pass on the fallback.
export MPICOLL_TRANSPORT=nccl
outcome=0
for entry in "${ALL_STAGES[@]}"; do
    [[ " $chosen " != *" ${entry%:*} "* ]] || stage "${entry%:*}" "${entry#*:}"
done

[[ -z $caveat ]] || echo "$caveat" >>"$LOGS/summary.log"
echo "=== summary, after $SECONDS s; the logs are in $LOGS"
cat "$LOGS/summary.log"
exit "$outcome"
