#!/bin/bash
# Runs examples/kmeans_gpu.py with one rank for each GPU. Submit it from the top of the clone:
#
#     sbatch slurm/kmeans_gpu.sbatch
#     sbatch --nodes=4 slurm/kmeans_gpu.sbatch points.npy --clusters 50
#
# Options before the script's name override those below. Words after it go to the program.

#SBATCH --job-name=mpicoll-kmeans
#SBATCH --output=%x-%j.out
#SBATCH --time=00:10:00

# SITE: set both counts to the GPUs of a node.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2

# SITE: remove one # from those that your cluster needs.
##SBATCH --account=ACCOUNT
##SBATCH --partition=PARTITION

if [[ ! -f slurm/gpu.sbatch || ! -f examples/kmeans_gpu.py ]]; then
    echo "Submit this from the folder that holds slurm/ and examples/, which $PWD does not." >&2
    exit 1
fi

# Its modules and NCCL settings apply here too; its #SBATCH lines do not.
exec bash slurm/gpu.sbatch examples/kmeans_gpu.py "$@"
