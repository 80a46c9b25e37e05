#!/bin/bash
# A rank that ends as it is told to, within a second. Usage: scripted_rank.sh RUN_DIR PLAN...
# Attempt n follows the n-th plan: `[+]STATUS[/STATUS]` are the exits of rank 0 and of the others, and `+` saves first.
# `wait` runs until a signal, then saves and exits with 75. `deaf` does not answer SIGUSR1, and `slow` only the file `go`.
run_dir=$1
echo "$MASTER_ADDR $MASTER_PORT" >>"$run_dir/rank-$SLURM_PROCID"
attempt=$(wc -l <"$run_dir/rank-$SLURM_PROCID")
shift "$attempt"
save() { mkdir -p "$run_dir/checkpoints/$(printf step-%08d $((attempt + 7)))"; }

until (($(cat "$run_dir"/rank-* | wc -l) >= attempt * SLURM_NTASKS)); do sleep 0.05; done
[[ $1 != +* ]] || save
plan=${1#+}
if ((SLURM_PROCID == 0)); then plan=${plan%/*}; else plan=${plan#*/}; fi
case $plan in
  wait) trap 'stop=1' USR1 TERM ;;
  deaf) trap '' USR1; trap 'stop=1' TERM ;;
  slow) trap '' USR1 TERM ;;
  diverge) touch "$run_dir/diverged"; exit 1 ;;
  kill) kill -KILL $$ ;;
  *) exit "$plan" ;;
esac
echo "rank $SLURM_PROCID waits in attempt $attempt"
until [[ $stop || -e $run_dir/go ]]; do sleep 0.1; done
# Rank 0 is the last to leave.
trap '' USR1 TERM
((SLURM_PROCID)) || { sleep 1; save; }
exit 75
