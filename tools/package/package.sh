#!/usr/bin/env bash
# Packs the trainer with every library that it needs but glibc and the GPU's driver, for
# //tools:package.
#
#   package.sh OUT ENVIRONMENT LIBTORCH_FOLDER FILE...
set -euo pipefail
shopt -s nullglob

readonly out=$1 prefix=$2 libtorch=$3
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
readonly package=$scratch/tessera
mkdir -p "$package"/{bin,configs/hardware,lib,licenses}

for file in "${@:4}"; do
  case $file in
    *LICENSE) cp "$file" "$package/" ;;
    *configs/*) cp "$file" "$package/configs/${file##*configs/}" ;;
    *) trainer=$file ;;
  esac
done
"$prefix/bin/x86_64-conda-linux-gnu-strip" --strip-debug -o "$package/bin/tessera" "$trainer"
chmod u+w "$package/bin/tessera"
# An RPATH, unlike a RUNPATH, also serves the libraries' own libraries.
patchelf --force-rpath --set-rpath "\$ORIGIN/../lib" "$package/bin/tessera"

# MKL opens the kernels for a processor as it runs, and CUDA's libraries open their parts.
opened=("$libtorch"/libmkl_{def,mc3,avx*,vml_*}.so.[0-9]
  "$libtorch"/lib{torch_cuda_linalg,caffe2_nvrtc}.s[o]
  {"$libtorch","$libtorch"/../../nvidia/*/lib}/lib{cudnn_*.so.[0-9],nvrtc-builtins.so.??.?})
mapfile -t linked < <(ldd "$trainer" "${opened[@]}" |
  sed -n 's/^\t.* => \(\/.*\) (0x[0-9a-f]*)$/\1/p' | grep -Ev '^(/usr)?/lib(64)?/')

# The record of the conda package that a file came with, if it did.
record_of() {
  local file records
  file=$(readlink -f "$1")
  [[ $file == "${prefix%/*}"/* ]] || return 0
  file=${file#"${prefix%/*}"/}
  records=("${prefix%/*}/${file%%/*}"/conda-meta/*.json)
  grep -lF "\"${file#*/}\"" "${records[@]}"
}

records=("$prefix"/conda-meta/nlohmann_json-*.json) # Only its headers are used.
others=()
for library in "${linked[@]}" "${opened[@]}"; do
  [[ ! -e $package/lib/${library##*/} ]] || continue
  cp --dereference "$library" "$package/lib/"
  record=$(record_of "$library")
  if [[ -n $record ]]; then records+=("${record%%$'\n'*}"); else others+=("${library##*/}"); fi
done

{
  printf '# What Tessera comes with\n\nThe folder of each has its licence.\n\n'
  printf '| Package | Version | Licence |\n|---|---|---|\n'
  jq --raw-output '[.name, .version, .license // "See its folder", .link.source] | @tsv' "${records[@]}" |
    sort -u -k1,1 | while IFS=$'\t' read -r name version license source; do
    echo "| $name | $version | $license |"
    # GCC's libraries have theirs among their files.
    texts=$source/info/licenses
    [[ -d $texts ]] || texts=$source/share/licenses
    cp -rL "$texts" "$package/licenses/$name"
  done
  ((${#others[@]} == 0)) || printf '\nUnder the licences of your own libtorch: %s\n' "${others[*]}"
} >"$package/licenses/README.md"

tar --create --use-compress-program=pigz --file "$out" --directory "$scratch" --sort=name \
  --mtime=2000-01-01 --owner=0 --group=0 --numeric-owner --mode=u+w tessera
