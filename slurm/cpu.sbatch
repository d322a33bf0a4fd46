#!/bin/bash
# Runs a program on the CPUs of several nodes, with the python3 of the shell that submits it:
#
#     sbatch slurm/cpu.sbatch program.py ARGS
#     sbatch --nodes=16 --ntasks-per-node=64 slurm/cpu.sbatch -m package.module ARGS
#
# Options before the script's name override those below. Words after it go to `mpicoll run`.

#SBATCH --job-name=mpicoll-cpu
#SBATCH --output=%x-%j.out
#SBATCH --time=01:00:00

# SITE: tasks x CPUs should fill a node. Ask by node: --ntasks=4 alone may be placed 3+1.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1

# SITE: remove one # from those that your cluster needs.
##SBATCH --account=ACCOUNT
##SBATCH --partition=PARTITION
##SBATCH --mem-per-cpu=2G

set -eo pipefail
: "${1:?name the program: sbatch cpu.sbatch program.py ARGS}"

# SITE: load MPI and Python here, unless the shell that submits has them.
# module load openmpi
# source ~/venv/bin/activate

# As `python3 -m mpicoll`, which in a clone would import the sources, and not what is installed.
mpicoll=("${PYTHON:-python3}" -c 'import runpy, sys; sys.path[:] = filter(None, sys.path)
runpy.run_module("mpicoll", run_name="__main__")')

# This is srun, with a rank for each task and the --mpi= plugin that fits the loaded MPI.
exec "${mpicoll[@]}" run "$@"
