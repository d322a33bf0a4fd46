#!/bin/bash
# Runs a program that outlasts time limits and preemption, by checkpoint and requeue:
#
#     sbatch slurm/preemptible.sbatch examples/preemptible.py --steps 100000
#
# Options before the script's name override those below. Words after it go to `mpicoll run`.
#
# The program calls mpicoll.watch_signals() and resumes from its checkpoint, if there is one.
# Once world.stop_requested() is true, it saves and exits with status 75 (os.EX_TEMPFAIL).

#SBATCH --job-name=mpicoll-preemptible
#SBATCH --output=%x-%j.out
#SBATCH --time=01:00:00

# A requeued job keeps its id, and would otherwise overwrite its own output.
#SBATCH --requeue
#SBATCH --open-mode=append

# SITE: seconds of notice before the time limit. One step and one checkpoint have to fit.
# Slurm sends it to the ranks, and not to this shell.
#SBATCH --signal=USR1@120

# SITE: tasks x CPUs should fill a node. For GPUs, take the lines of gpu.sbatch.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1

# SITE: remove one # from those that your cluster needs.
##SBATCH --account=ACCOUNT
##SBATCH --partition=PARTITION
##SBATCH --qos=PREEMPTIBLE

set -eo pipefail
: "${1:?name the program: sbatch preemptible.sbatch program.py ARGS}"

# SITE: load MPI and Python here, unless the shell that submits has them.
# module load openmpi
# source ~/venv/bin/activate

# As `python3 -m mpicoll`, which in a clone would import the sources, and not what is installed.
mpicoll=("${PYTHON:-python3}" -c 'import runpy, sys; sys.path[:] = filter(None, sys.path)
runpy.run_module("mpicoll", run_name="__main__")')

# When Slurm ends the job, this shell gets SIGTERM too. It stays until the ranks have saved.
trap : TERM

# Not mpiexec: its daemons are tasks too, and Open MPI's die of SIGUSR1.
# After one rank's 75 the others get a minute to exit, or their kill could hide that status.
status=0
"${mpicoll[@]}" run --launcher=srun --srun-args='--kill-on-bad-exit=0 --wait=60' \
    "$@" || status=$?
((status == 75)) || exit "$status"

# One task of an array has the array's id, which would requeue them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# A job that was cancelled must stay so, and one that Slurm has requeued is on its way.
[[ $(scontrol show job "$job") == *" JobState=RUNNING "* ]] || exit "$status"

# A program that never gets further must not use up the account.
restarts=${SLURM_RESTART_COUNT:-0}
if ((restarts >= ${MAX_RESTARTS:-100})); then
    echo "Not requeued: the job has restarted $restarts times, which is MAX_RESTARTS." >&2
    exit "$status"
fi
echo "The program has stopped early. Requeueing job $job."
scontrol requeue "$job"
