#!/bin/sh
# Runs every kind of CUDA tiling of every sample on the GPU, under compute-sanitizer.
# With FERRITE_TEST_EVERY_TILING set it runs all sizes of each kind too, which takes far longer.
#   tests/sanitize.sh TEST_PROGRAM PROCESSES [TOOL...]
set -eu
program=$1
processes=$2
shift 2
[ $# -gt 0 ] || set -- memcheck racecheck
command -v compute-sanitizer >/dev/null || {
  echo "compute-sanitizer is not on the PATH: it comes with the CUDA toolkit" >&2
  exit 1
}
for tool; do
  seq 0 $((processes - 1)) | xargs -P "$processes" -I {} \
    env GTEST_TOTAL_SHARDS="$processes" GTEST_SHARD_INDEX={} \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --require-cuda-init yes \
    "$program" --gtest_filter='*MatchesOnAGpu*'
done
