#!/usr/bin/env bash
# Installs the conda-forge packages of a lock file, once, and prints the folder that holds them.
#
#   prefix=$(tools/build/install_env.sh tools/build/locks/cpu.lock)
#
# The folder is in the user's cache under the hash of the lock, so that all clones share it and a
# changed lock gets a new one. A second caller waits for the first, and an interrupted install is
# started over.
#
#   TESSERA_CACHE              The cache. Default: $XDG_CACHE_HOME/tessera, or ~/.cache/tessera.
#   TESSERA_MICROMAMBA_URL     Where to fetch micromamba if PATH has no micromamba, mamba or conda,
#   TESSERA_MICROMAMBA_SHA256  and the checksum that it must have.
set -euo pipefail

readonly release=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0
readonly url=${TESSERA_MICROMAMBA_URL:-$release/micromamba-linux-64}
readonly sha256=${TESSERA_MICROMAMBA_SHA256:-366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3}
readonly cache=${TESSERA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tessera}

say() { echo "tessera: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# Prints the path of a program that can create conda environments.
find_installer() {
  command -v micromamba || command -v mamba || command -v conda || fetch_micromamba
}

fetch_micromamba() {
  local binary=$cache/micromamba-${sha256:0:16}/micromamba
  if [[ ! -x $binary ]]; then
    say "downloading micromamba from $url"
    mkdir -p "${binary%/*}"
    local partial=$binary.$$
    if command -v curl >/dev/null; then
      curl --fail --silent --show-error --location --output "$partial" "$url"
    else
      wget --quiet --output-document "$partial" "$url"
    fi || {
      rm -f "$partial"
      die "could not download $url. Put micromamba, mamba or conda on PATH and try again."
    }
    if [[ $(sha256sum <"$partial") != "$sha256 "* ]]; then
      rm -f "$partial"
      die "$url does not have the SHA-256 checksum $sha256, so it was not run."
    fi
    chmod +x "$partial"
    mv "$partial" "$binary"
  fi
  echo "$binary"
}

# A package given by its URL skips the solver, and cannot share a command with the others. One
# written NAME==VERSION is a wheel from PyPI, without its dependencies.
install_packages() {
  local package pins=() urls=() wheels=()
  local options=(--yes --quiet --prefix "$prefix" --override-channels --channel conda-forge)
  for package in "${packages[@]}"; do
    case $package in
      https://*) urls+=("$package") ;;
      *==*) wheels+=("$package") ;;
      *) pins+=("$package") ;;
    esac
  done
  export MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba}
  "$installer" create "${options[@]}" "${pins[@]}" || return
  ((${#urls[@]} == 0)) || "$installer" install "${options[@]}" "${urls[@]}" || return
  ((${#wheels[@]} == 0)) || "$prefix/bin/python" -m pip install --no-deps --only-binary=:all: "${wheels[@]}"
}

[[ $# == 1 && -f $1 ]] || die "usage: install_env.sh LOCK_FILE"
[[ $(uname -sm) == "Linux x86_64" ]] || die "the pinned packages are for Linux on x86-64."

mapfile -t packages < <(grep -v '^#' "$1")
name=$(basename "$1" .lock)
hash=$(printf '%s\n' "${packages[@]}" | sha256sum)
prefix=$cache/envs/$name-${hash:0:16}

if [[ ! -e $prefix/.complete ]]; then
  mkdir -p "$cache/envs"
  exec 9>"$prefix.lock"
  flock --nonblock 9 || { say "waiting for another install of '$name'" && flock 9; }
  if [[ ! -e $prefix/.complete ]]; then
    installer=$(find_installer) || exit
    say "downloading $(sed -n 's/^# Holds: //p' "$1") from conda-forge" \
      "(${#packages[@]} packages, once) into $prefix"
    rm -rf "$prefix"
    # The machine that builds need not have a driver.
    CONDA_OVERRIDE_CUDA=$(sed -n 's/^cuda-version=\([0-9.]*\)=.*/\1/p' "$1")
    export CONDA_OVERRIDE_CUDA
    if ! install_packages >"$prefix.log" 2>&1; then
      tail -n 30 "$prefix.log" >&2
      die "$installer could not install $1. Its whole output is in $prefix.log."
    fi
    touch "$prefix/.complete"
  fi
fi
echo "$prefix"
