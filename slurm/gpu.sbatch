#!/bin/bash
# Runs a program with one rank for each GPU, with the python3 of the shell that submits it:
#
#     sbatch slurm/gpu.sbatch program.py ARGS
#     sbatch --nodes=4 --gpus-per-node=8 --ntasks-per-node=8 slurm/gpu.sbatch program.py ARGS
#
# Options before the script's name override those below. Words after it go to `mpicoll run`.

#SBATCH --job-name=mpicoll-gpu
#SBATCH --output=%x-%j.out
#SBATCH --time=01:00:00

# SITE: set both counts to the GPUs of a node, and share its cores among them.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2

# GPUs are asked for by node and not bound, so every rank sees all of the job's GPUs on its node,
# and `world.device` picks one by local rank. Leave these two out:
# --gpus-per-task: a site that confines devices then hides the neighbours' GPUs, and NCCL cannot
#   reach them over NVLink or PCIe.
# --gpu-bind=none: Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES, and a site that does not confine
#   devices shows the GPUs of other jobs.

# SITE: remove one # from those that your cluster needs.
##SBATCH --account=ACCOUNT
##SBATCH --partition=PARTITION
##SBATCH --mem-per-gpu=32G

set -eo pipefail
: "${1:?name the program: sbatch gpu.sbatch program.py ARGS}"

# SITE: load MPI, CUDA and Python here, unless the shell that submits has them.
# module load openmpi cuda
# source ~/venv/bin/activate

# SITE: name the fast network, if NCCL picks another. NCCL_DEBUG=INFO shows its choice.
# export NCCL_SOCKET_IFNAME=ib0

# Without this, NCCL's errors do not give their cause.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

# As `python3 -m mpicoll`, which in a clone would import the sources, and not what is installed.
mpicoll=("${PYTHON:-python3}" -c 'import runpy, sys; sys.path[:] = filter(None, sys.path)
runpy.run_module("mpicoll", run_name="__main__")')

# This is srun, with a rank for each task and the --mpi= plugin that fits the loaded MPI.
exec "${mpicoll[@]}" run "$@"
