#!/bin/bash
# What `make gpu-check` runs: the tests marked `gpu` and two benchmarks, from the bundle, each under a time limit.
# Start it in the root of the clone. docs/install.md explains the variables.
set -u

all_parts="environment horovod kernels-float32 kernels-float64 resume calculator other-tests speed profile"
parts=${PART:-$all_parts}
device=${DEVICE:-cuda}
limit=${PART_SECONDS:-510}
out=${OUT:-gpu-report}
work=$PWD/build/gpu-check
image_python=$(command -v "${PYTHON:-python3}")

for part in $parts; do
    if [[ " $all_parts " != *" $part "* ]]; then
        echo "There is no part $part. The parts are: $all_parts" >&2
        exit 2
    fi
done

# pip sees the bundle and nothing else, whatever the image has configured.
unset "${!PIP_@}"
export PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_INDEX=1
export PIP_FIND_LINKS="file://${PWD// /%20}/gpu-bundle"
export PATH="$work/venv/bin:$PATH" PYTHONPATH=$PWD PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export PYTHONPYCACHEPREFIX=$work/bytecode  # imports would otherwise write into the image's packages
unset PYTHONDONTWRITEBYTECODE  # or every process would compile torch's modules again
export HVDTRAIN_CACHE=${HVDTRAIN_CACHE:-$work/cache}
export HVDTRAIN_TEST_CACHE=$HVDTRAIN_CACHE HVDTRAIN_TEST_DEVICE=$device

gpu_tests() {
    python -m pytest -m gpu -rsP --durations=0 --show-capture=stdout "$@"
}

install_horovod() {
    if [[ $device == cpu ]]; then
        hvdtrain install-horovod --cpu
        return
    fi
    # Compiling for all of torch's architectures would only take longer.
    local present
    present=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -u | paste -sd,)
    HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-$present} hvdtrain install-horovod --nccl
}

run_part() {
    case $1 in
        environment) "$image_python" scripts/gpu_bundle.py install "$work/venv" "$device" &&
            gpu_tests tests/test_gpu.py -k environment ;;
        horovod) install_horovod && gpu_tests tests/test_gpu.py -k horovod ;;
        kernels-*) gpu_tests tests/test_gpu.py -k "kernels and ${1#kernels-}" ;;
        resume | calculator) gpu_tests tests/test_gpu.py -k "$1" ;;
        # Only these files, because the others import packages that are not in the bundle.
        other-tests) mapfile -t files < <(grep -rl --include='test_*.py' '^@pytest.mark.gpu' tests) &&
            gpu_tests "${files[@]}" ;;
        speed) python -m benchmarks.speed kernels --device "$device" ;;
        profile) python -m benchmarks.speed profile --device "$device" --output "$work/runs" &&
            cp "$work"/runs/profile/trace-*.json.gz "$out" ;;
    esac
}
export -f gpu_tests install_horovod run_part
export device image_python out work

# Outcomes are kept in $work and not in $out, because a scheduler may give each job an empty $out.
record_outcome() {
    local part=$1 result=$2
    {
        printf '\n## %s: %s\n\nOn %s, %s, in %d s. ' "$part" "$result" "$device" "$(date '+%F %R %Z')" "$SECONDS"
        # shellcheck disable=SC2016  # the backticks are Markdown's
        printf 'The end of `%s.log`:\n\n```text\n%s\n```\n' "$part" "$(tail -n 60 "$out/$part.log")"
    } > "$work/outcomes/$part.md"
    {
        echo "# hvdtrain's GPU check"
        for name in $all_parts; do
            cat "$work/outcomes/$name.md" 2> /dev/null || printf '\n## %s: not run\n' "$name"
        done
    } > "$out/report.md"
}

mkdir -p "$out" "$work/outcomes"
failed=
trap 'kill -KILL -- -$!; exit 130' INT TERM
# Any part may be the first on this machine, and the environment takes seconds once it is there.
for part in environment ${parts//environment/}; do
    rm -rf "$work/runs"
    SECONDS=0
    timeout --kill-after=5 "$limit" bash -c "run_part $part" < /dev/null > "$out/$part.log" 2>&1 &
    wait $!
    status=$?
    kill -KILL -- -$! 2> /dev/null  # `timeout` leads a process group, whose leftovers would hold the cores and the GPU
    case $status in
        0) result=passed ;;
        124) result="killed at the limit of $limit s" ;;
        *) result="failed with status $status" ;;
    esac
    record_outcome "$part" "$result"
    echo "$part: $result ($SECONDS s)"
    if [[ $result != passed ]]; then
        failed+=" $part"
        tail -n 5 "$out/$part.log"
    fi
    if [[ $part == horovod ]]; then
        cat "$HVDTRAIN_CACHE"/horovod/*/build.log > "$out/horovod-build.log" 2> /dev/null
    fi
    if [[ $part == environment && $result != passed ]]; then
        break
    fi
done
echo "Failed:${failed:- none}. The report is $out/report.md."
[[ -z $failed ]]
