#!/usr/bin/env bash
# Holds dependencies to one direction, the libraries to what they use, and the public targets to
# those that docs/libraries.md lists.
set -uo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." || exit
status=0

query() { tools/bazel query --noimplicit_deps --noshow_progress --ui_event_filters=-info "$1"; }

# Usage: never FROM TO
never() {
  local path
  path=$(query "somepath($1, $2)") || status=1
  if [[ -n $path ]]; then
    printf 'This dependency is not allowed:\n%s\n' "$path"
    status=1
  fi
}

code() { echo "attr(testonly, 0, $1)"; }

# Usage: in_order TARGETS... Each may use only later ones.
in_order() {
  local above=$1 targets
  for targets in "${@:2}"; do
    never "$(code "$targets")" "$above"
    above+=" + $targets"
  done
}

in_order '//trainer/... + //configs/...' //models/... //autograd/... //kernels/... //base/... //parallel/...
in_order //trainer:trainer_main //trainer/{cli,prepare,planner,families,job}/... //trainer:registry \
  //trainer/{report,config,checkpoint,optimizer,data_parallel,pipeline,data}/...
# In the trainer, only the families and the protein readers know a particular model.
known='//models/llama:all + //models/evoformer:all + //models/alphafold:all'
knowing=$(query "rdeps($(code //trainer/...), $known, 1) intersect //trainer/... -
  //trainer/families/... - //trainer/data/protein/...") || status=1
if [[ -n $knowing ]]; then
  printf 'These may not depend on a particular model:\n%s\n' "$knowing"
  status=1
fi
never '//parallel:mesh + //parallel:layout' '@tessera_choices//:libtorch'

public='attr(visibility, "//visibility:public", kind("cc_library|cc_binary|alias", //...))'
of_the_trainer='set(//trainer //trainer:trainer_main //trainer:registry //configs:config_proto)'
never "$public - $of_the_trainer" \
  'set(@tessera_deps//:protobuf @tessera_deps//:glog @tessera_deps//:gflags) + @tessera_gemmi//:all'

# In the table, a label such as :layout is in the package of the one before.
listed=$(grep '^| `//' docs/libraries.md | cut -d'|' -f2 | grep -oP '(?<=\x60)[/:][^\x60]*' |
  awk -F: '$1 != "" {package = $1} {n = split(package, parts, "/"); print package ":" ($2 ? $2 : parts[n])}')
if ! diff <(sort -u <<<"$listed") <(query "$public" | sort); then
  echo "docs/libraries.md lists those marked <, but the public targets are those marked >."
  status=1
fi
exit "$status"
