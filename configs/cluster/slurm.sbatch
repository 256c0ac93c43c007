#!/bin/bash
# Trains on all GPUs of several nodes:   sbatch slurm.sbatch job.yaml [key=value...]
#                                   or   sbatch slurm.sbatch train.py [argument...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
# A preempted job goes back in the queue, and adds to its log when it resumes.
#SBATCH --requeue
#SBATCH --open-mode=append
# This script gets a warning two minutes before the time limit.
#SBATCH --signal=B:USR1@120

# The engine saves on that signal. It would kill a script that has no handler for it, as Lightning has none under a
# launcher. If yours has one, add its name to the patterns.
case $1 in
  *.yaml | *.yml | *.json) trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 ;;
  *) trap : USR1 ;;
esac

# dtrain takes the nodes, their ranks, the address and the GPUs from Slurm. The count of tasks is spelt out, since a job
# that is submitted from within another inherits that one's.
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" dtrain launch --max-restarts 3 "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done    # The warning interrupts the wait.
wait $step
