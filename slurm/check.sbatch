#!/bin/bash
# Checks a cluster: the set-up, then the results of every call, then their speed beside mpi4py.
#
#     sbatch slurm/check.sbatch
#     sbatch --gpus-per-node=2 slurm/check.sbatch --device cuda allreduce
#
# Options before the script's name override those below. Words after it go to `mpicoll bench`.
# The job fails if any step does. The timings are also in mpicoll-check-JOB/bench.json.

#SBATCH --job-name=mpicoll-check
#SBATCH --output=%x-%j.out
#SBATCH --time=00:15:00

# Two ranks on each of two nodes is the least that uses both the network and a node's memory.
# SITE: repeat it at the size of your real jobs, with --exclusive for timings to rely on.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1

# SITE: remove one # from those that your cluster needs.
##SBATCH --account=ACCOUNT
##SBATCH --partition=PARTITION

set -eo pipefail

# SITE: load MPI and Python here, unless the shell that submits has them.
# module load openmpi
# source ~/venv/bin/activate

# A network that does not work should show well before the job's time is up.
export MPICOLL_TIMEOUT=${MPICOLL_TIMEOUT:-120}

# In a clone, `python -m mpicoll` would import the sources, which lack the native module.
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
mkdir -p "mpicoll-check-$SLURM_JOB_ID"
cd "mpicoll-check-$SLURM_JOB_ID"

failed=()
step() {
    printf '\n== mpicoll %s\n' "$*"
    # This is srun, with a rank for each task and the --mpi= plugin that fits the loaded MPI.
    "$python" -m mpicoll run -m mpicoll "$@" || failed+=("$1")
}

# All steps run, so that one wait in the queue shows every problem.
step doctor
step check
if [[ -n $SLURM_JOB_GPUS ]]; then
    step check --arrays=cupy
fi
step bench --compare --json=bench.json "$@"

if ((${#failed[@]})); then
    printf '\n== failed: %s\n' "${failed[*]}"
    exit 1
fi
printf '\n== all passed\n'
