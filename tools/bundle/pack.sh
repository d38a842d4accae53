#!/usr/bin/env bash
# Packs the bundle, for the BUILD file beside it.
#
#   pack.sh OUT WHEEL_VERSION ENVIRONMENT FILE...
set -euo pipefail

readonly out=$1 wheel=$2 prefix=$3 most_bytes=60000000
if [[ -z $wheel ]]; then
  echo "A bundle is for one PyTorch wheel. Set LIBTORCH_ROOT to that wheel's torch folder." >&2
  exit 1
fi

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
bundle=$scratch/tessera-bundle
mkdir -p "$bundle"/{bench/gpu,bin,configs,lib,libexec}
echo "$wheel" >"$bundle/WHEEL"

programs=()
for file in "${@:4}"; do
  case $file in
    */bench/gpu/*) cp "$file" "$bundle/bench/gpu/" ;;
    *.py) cp "$file" "$bundle/bench/" ;;
    *proto) cp "$file" "$bundle/configs/" ;;
    */run.sh) cp "$file" "$bundle/" ;;
    */with_wheel.sh) wrapper=$file ;;
    *) programs+=("$file") ;;
  esac
done

strip=$prefix/bin/x86_64-conda-linux-gnu-strip
for program in "${programs[@]}"; do
  cp "$wrapper" "$bundle/bin/${program##*/}"
  "$strip" --strip-debug -o "$bundle/libexec/${program##*/}" "$program"
done
# What the programs take from our environments. The CUDA runtime must be the wheel's own.
while read -r name _ path _; do
  if [[ $path == "$prefix"/* || $path == "${prefix%/*}"/gemmi-* ]] &&
    [[ $name != libcudart* && ! -e $bundle/lib/$name ]]; then
    "$strip" --strip-debug -o "$bundle/lib/$name" "$path"
  fi
done < <(ldd "${programs[@]}")

tar --create --gzip --file "$out" --directory "$scratch" --sort=name --mtime=2000-01-01 --owner=0 \
  --group=0 --numeric-owner --mode=u+w tessera-bundle
if (($(stat --format=%s "$out") >= most_bytes)); then
  echo "The bundle has outgrown $most_bytes bytes." >&2
  exit 1
fi
