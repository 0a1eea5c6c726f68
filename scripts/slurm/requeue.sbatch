#!/bin/bash
# sbatch scripts/slurm/requeue.sbatch train.py [options] [-- script args]
# The script gets SIGUSR1 a minute before its time is up, to save a checkpoint.
# When the job starts again it keeps its batch size and rate, with no trial.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@60
#SBATCH --open-mode=append

srun autobs-launch "$@"
