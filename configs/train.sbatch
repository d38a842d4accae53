#!/usr/bin/env bash
# Trains on Slurm. Two minutes before the time limit the run saves, and the job queues again.
#
#   sbatch configs/train.sbatch PATH/TO/tessera --config=configs/llama3_8b.textproto \
#     --set='data { files: "corpus/*.bin" }' --out=runs/first
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of Slurm do not pass the cores on by themselves.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
status=$?
# The run has stopped early, and the same command resumes it.
if ((status == 75)); then exec scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
