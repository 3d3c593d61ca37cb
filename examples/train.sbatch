#!/usr/bin/env bash
# Trains under Slurm until the run is done, over as many time limits as it takes:
#
#   sbatch examples/train.sbatch --model llama3-8b --data tokens/web --out runs/big --device cuda --tp 4 --zero 1
#
# Two minutes before the limit Slurm signals the ranks, which save and exit with 75, and the job goes back in the queue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# Add what your cluster needs, such as --gpus-per-node=4 and --cpus-per-task.

# Some versions of Slurm do not pass --cpus-per-task on to srun.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi
# A rank that has saved and exits with 75 must not take down those that are still saving.
srun --mpi=pmix --kill-on-bad-exit=0 ashloom train "$@"
status=$?
if [ "$status" = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
