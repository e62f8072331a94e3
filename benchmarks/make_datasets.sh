#!/usr/bin/env bash
# Generate the datasets that the files in studies/ read. Existing files are kept, so an interrupted run can be repeated.
#   benchmarks/make_datasets.sh POLICY_DIRECTORY
# POLICY_DIRECTORY contains, at any depth and in D4RL's policy layout: TASK_medium-v2.hdf5, D4RL's files;
# TASK-expert-clone.hdf5, a behavior clone of each expert dataset; and ant-policy.hdf5, AntMaze's goal-reaching policy.
# The replay datasets require sbx-rl.
set -euo pipefail
policy_directory=${1:?pass the directory of the policies}
output_directory=$(dirname "$0")/../datasets
mkdir -p "$output_directory"

find_policy() {
  find "$policy_directory" -name "$1"
}

regenerate_dataset() {
  [ -f "$output_directory/$1.hdf5" ] || diffplan data regenerate "${@:2}" --out "$output_directory/$1.hdf5"
}

collect_replay_dataset() {
  [ -f "$output_directory/$1.hdf5" ] || python "$(dirname "$0")/medium_replay.py" "$2" "$output_directory/$1.hdf5" "${@:3}"
}

for task in hopper walker2d halfcheetah; do
  regenerate_dataset "$task-medium" "$(find_policy "${task}_medium-v2.hdf5")"
  regenerate_dataset "$task-expert" "$(find_policy "$task-expert-clone.hdf5")" --task "$task"
  regenerate_dataset "$task-random" "$task" --random
  collect_replay_dataset "$task-medium-replay" "$task"
done
collect_replay_dataset reacher-replay Reacher-v5 --steps 30000
collect_replay_dataset pusher-replay Pusher-v5 --steps 50000
for name in maze2d-{umaze,medium,large} pointmaze-{medium,large,giant}-stitch; do
  regenerate_dataset "$name" "$name"
done
for name in antmaze-{medium,large}-diverse; do
  regenerate_dataset "$name" "$name" --policy "$(find_policy ant-policy.hdf5)"
done
