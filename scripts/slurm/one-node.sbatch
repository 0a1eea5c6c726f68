#!/bin/bash
# sbatch scripts/slurm/one-node.sbatch train.py [options] [-- script args]
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --time=1:00:00

autobs-launch "$@"
