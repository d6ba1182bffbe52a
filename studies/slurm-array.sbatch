#!/bin/bash
# Run one cell of a study in each task of a job array. The last cell to finish writes the report.
#
#   sbatch --array 0-44 studies/slurm-array.sbatch endo-table2 --out /shared/runs/table2
#
#SBATCH --job-name dalideg
#SBATCH --gpus 1
#SBATCH --cpus-per-task 8
#SBATCH --time 4:00:00
#SBATCH --signal USR1@120
#SBATCH --requeue
#SBATCH --open-mode append

srun dalideg study "$@" --cell "$SLURM_ARRAY_TASK_ID"
status=$?

# SIGUSR1 announced the time limit, and the state is saved. The requeued task resumes from it.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
