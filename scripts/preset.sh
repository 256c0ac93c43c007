# shellcheck shell=bash disable=SC2034
# Takes a leading `--preset NAME` off the caller's arguments, and sets `preset` and its build `folder`.
preset=release folder=build
if [[ ${1:-} == --preset ]]; then
  preset=${2:?--preset needs a name, such as asan or tsan}
  [[ $preset == release ]] || folder=build-$preset
  shift 2
fi
