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

never "$(code //parallel/...)" '//autograd/... + //models/... + //trainer/... + //configs/...'
never "$(code //kernels/...)" '//autograd/... + //models/... + //trainer/... + //configs/...'
never "$(code //autograd/...)" '//models/... + //trainer/... + //configs/...'
never "$(code //models/...)" '//trainer/... + //configs/...'
never '//trainer/job + //trainer:registry' '//models/llama + //models/evoformer'
# The trainer's folders, each before those that it may use.
folders=(launch commands plan report job check sources hugging_face config placement checkpoint optimizer
  data_parallel pipeline data base)
above=//trainer:trainer_main
for folder in "${folders[@]}"; do
  never "$(code "//trainer/$folder/...")" "$above"
  above+=" + //trainer/$folder/..."
done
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
