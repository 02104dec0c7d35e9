#!/usr/bin/env bash
# Checks the CUDA code on a GPU, with no network, and prints one table. Logs go to runs/gpu.
#
#   gpu_check.sh pack       with a network: puts wheels and data from $DCLMDB_DATA into gpu-kit/
#   gpu_check.sh [LOGS]     builds for this GPU, then runs tests, compute-sanitizer and benchmarks
#   gpu_check.sh rehearse   the same steps on a fake GPU, except the build and the sanitizer, with
#                           only the packages that tools/gpu_kit.py lists
#
# Each step has a timeout, and together they come to under ten minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
kit=$PWD/gpu-kit

if [ "${1:-}" = pack ]; then
  set -e
  : "${DCLMDB_DATA:?must name the directory of data sets}"
  rm -rf "$kit" && mkdir -p "$kit/data"
  cp -rL --no-preserve=mode "$DCLMDB_DATA"/{dice-ml10m,gowalla,ml-100k,online-retail} "$kit/data"
  python tools/gpu_kit.py download "$kit/wheels" "${GPU_PYTHON_VERSION:-3.12}"
  du -sh "$kit"
  exit
fi

logs=${1:-runs/gpu}
pytest=(python -m pytest -q -p no:cacheprovider --tb=short)
tests=("${pytest[@]}" --slow --ignore python_tests/serving)
cuda_tests="cuda and not on_host and not online_retail"
kernel_tests="$cuda_tests and not torch and not test_any_ and not gradcheck and not derivatives"
kernel_tests+=" and (ops or test_routes) and (not test_cuda.py or no_cuda_error) and not integration"
kernel_tests+=" and not transforms and not graph_capture"
steps=() jobs=()

# start_step NAME TIMEOUT_SECONDS COMMAND... runs the command in the background.
start_step() {
  timeout --kill-after 5 "$2" "${@:3}" >"$logs/$1.log" 2>&1 &
  steps+=("$1") jobs+=($!)
}
wait_for_steps() {
  for index in "${!jobs[@]}"; do
    [ -v "statuses[$index]" ] || { wait "${jobs[index]}"; statuses[index]=$?; }
  done
}
report_and_exit() {
  local failed=0 outcome log
  for index in "${!steps[@]}"; do
    [ "${statuses[index]}" = 0 ] || { failed=1; tail -n 40 "$logs/${steps[index]}.log" >&2; }
  done
  [ ! -e "$logs/benchmarks.log" ] || sed -n '/^work  /,/^=/{/^=/!p}' "$logs/benchmarks.log"
  for index in "${!steps[@]}"; do
    log=$logs/${steps[index]}.log
    case ${statuses[index]} in
      0) outcome=ok ;; 124 | 137) outcome="TIMED OUT" ;; *) outcome=FAILED ;;
    esac
    printf '%-11s %-10s %s\n' "${steps[index]}" "$outcome" \
      "$(grep -hE '^[0-9/]+ (passed|failed|tests|error)|SUMMARY' "$log" | xargs)"
  done
  exit "$failed"
}

venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT

if [ "${1:-}" = rehearse ]; then
  logs=runs/gpu-rehearsal
  rm -rf "$logs" && mkdir -p "$logs"
  python tools/gpu_kit.py isolate "$venv" || exit
  export PATH=$venv/bin:$PATH OMP_NUM_THREADS=1
  # Accuracy does not depend on the fake device, and the contract suite runs every method.
  start_step tests 900 "${tests[@]}" --fake-gpu -n 2 \
    -k "$cuda_tests and not accuracy and not every_method_recovers"
  start_step benchmarks 900 "${pytest[@]}" --fake-gpu --benchmark --smoke -k cuda
  start_step sanitized 900 "${tests[@]}" --fake-gpu -k "$kernel_tests" --collect-only
  wait_for_steps
  report_and_exit
fi

mkdir -p "$logs" && rm -f "$logs/benchmarks.log"
if [ -d "$kit" ]; then
  python tools/gpu_kit.py install "$venv" "$kit/wheels" || exit
  export PATH=$venv/bin:$PATH DCLMDB_DATA=$kit/data
fi
capability=$(python -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())') || exit
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$capability} OMP_NUM_THREADS=2

# The build omits a library that does not compile, so its exit status alone proves nothing.
start_step build 140 sh -c 'python setup.py build_ext --inplace && ls dclmdb_ext/lib/cuda.so'
wait_for_steps
[ "${statuses[0]}" = 0 ] || report_and_exit

# A test module that cannot be imported fails `tests`, but does not stop the other tests.
tests+=(--continue-on-collection-errors)
sanitizer=(compute-sanitizer --error-exitcode 1 --kernel-name kns=dclmdb --tool)
start_step tests 170 "${tests[@]}" -n 4 -k "$cuda_tests"
start_step train 170 "${pytest[@]}" -s python_tests/ops/test_cuda.py -k online_retail
# Without torch's caching allocator, memcheck sees the bounds of each tensor.
start_step memcheck 170 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
  "${sanitizer[@]}" memcheck "${tests[@]}" -k "$kernel_tests and not no_cuda_error"
start_step racecheck 170 "${sanitizer[@]}" racecheck "${tests[@]}" -k "$kernel_tests and not topk"
# Top-k has crashed under racecheck. In its own process a crash cannot fail the other kernels'
# tests, and blocking launches attribute it to the right kernel.
start_step race-topk 170 env CUDA_LAUNCH_BLOCKING=1 \
  "${sanitizer[@]}" racecheck "${tests[@]}" -x -k "$kernel_tests and topk"
wait_for_steps
start_step benchmarks 250 "${pytest[@]}" --benchmark --benchmark-json "$logs/benchmarks.json" -k cuda
wait_for_steps
report_and_exit
