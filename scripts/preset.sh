# shellcheck shell=bash disable=SC2034
# Takes a leading `--preset NAME` or `--torch VERSION` off the caller's arguments, and keeps it in `variant`.
# Sets `preset`, its build `folder`, and the Python `environment` that has the torch to build for.
preset=release folder=build environment=$PWD/.deps torch='' variant=()
case ${1:-} in
  --preset)
    preset=${2:?--preset needs a name, such as asan or tsan}
    [[ $preset == release ]] || folder=build-$preset
    ;;&
  --torch)
    torch=${2:?--torch needs a version, such as 2.11.0}
    folder=build-torch-$torch environment=$PWD/.cache/pypi-torch-$torch
    ;;&
  --preset | --torch) variant=("$1" "$2") && shift 2 ;;
esac
