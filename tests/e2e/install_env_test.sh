#!/usr/bin/env bash
# Tests install_env.sh with a make-believe micromamba, on PATH and from a server on loopback.
set -euo pipefail

script=$PWD/tools/build/install_env.sh
server=$PWD/$1
cd "$TEST_TMPDIR"

# A PATH with what the script needs, and no installer.
mkdir bin
for tool in basename bash chmod curl flock grep mkdir mv rm sed sha256sum tail touch uname wget; do
  if path=$(command -v "$tool"); then ln -s "$path" bin/; fi
done

cat >installer <<'END'
#!/usr/bin/env bash
[[ ! -e $TEST_TMPDIR/broken ]] || { echo "no space left" && exit 1; }
mkdir -p "$5" && echo "${0##*/} $*" >"$5/call"
END
printf '# Holds: a toy\ntoy=1=0\n' >toy.lock
sha256=$(sha256sum installer | cut -d' ' -f1)

exec 3< <(exec "$server" installer)
server_pid=$!
trap 'kill "$server_pid"' EXIT
read -ru 3 port

# Usage: install CACHE URL_PATH SHA256
install() {
  PATH=$PWD/bin no_proxy=127.0.0.1 TESSERA_CACHE=$PWD/$1 TESSERA_MICROMAMBA_SHA256=$3 \
    TESSERA_MICROMAMBA_URL=http://127.0.0.1:$port/$2 "$script" toy.lock 2>messages
}

fail() {
  echo "FAILED: $*" && cat messages && exit 1
}

prefix=$(install "a cache" moved "$sha256") || fail "the download"
grep -q "downloading micromamba" messages || fail "it did not say what it fetches"
grep -q "downloading a toy from conda-forge" messages || fail "it did not say what it installs"
grep -q -- "--channel conda-forge toy=1=0$" "$prefix/call" || fail "the packages"
[[ $(install "a cache" missing "$sha256") == "$prefix" && ! -s messages ]] || fail "a second call"

! install tampered file "0${sha256:1:62}x" || fail "a wrong checksum passed"
grep -q "so it was not run" messages || fail "the checksum message"
[[ -z $(find tampered -type f -name 'micromamba*') ]] || fail "the bad download was kept"

! install absent missing "$sha256" || fail "a missing file passed"
grep -q "Put micromamba, mamba or conda on PATH" messages || fail "the download message"

chmod +x installer
for name in conda mamba micromamba; do
  cp installer "bin/$name"
  grep -q "^$name create" "$(install "$name" missing "$sha256")/call" || fail "$name on PATH"
done

touch broken
! install retried missing "$sha256" || fail "a failed install passed"
grep -q "no space left" messages || fail "the installer's message"
rm broken
[[ -e $(install retried missing "$sha256")/call ]] || fail "the install was not started over"
