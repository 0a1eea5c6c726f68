#!/bin/bash
# sbatch scripts/slurm/several-nodes.sbatch train.py [options] [-- script args]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --time=1:00:00

srun autobs-launch "$@"
