#!/usr/bin/env bash
# Trains a small AlphaFold on chain A of 2Q2K alone, and has TM-align judge its prediction.
#
#   TESSERA_TEST_DATA=... tools/ci/check_fold.sh [FOLDER]    # FOLDER keeps the run and its picture.
set -euo pipefail

root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../..
if (($# > 0)); then
  folder=$(realpath "$1")
else
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
fi
cd "$root"
mkdir -p "$folder"
cp -f "$TESSERA_TEST_DATA"/protein/2q2k{.cif,_A_bfd_uniclust_hits.a3m} "$folder"
alignment=2q2k_A_bfd_uniclust_hits.a3m
echo "{\"alignments\": \"$alignment\", \"structure\": \"2q2k.cif\", \"chain\": \"A\"}" >"$folder/set.jsonl"

tools/bazel run //trainer -- --config=configs/alphafold.textproto --ranks=2 --out="$folder/run" --set="
  data { files: '$folder/set.jsonl' sequence_length: 70 alignments { sequences: 4 extra_sequences: 1 max_templates: 0 } }
  parallelism { axial { degree: 2 } } device: CPU steps: 3000"
tools/bazel run //trainer -- predict --out="$folder/run" --input="$folder/$alignment" --to="$folder/predicted.pdb"
python3 tools/ci/compare_backbones.py "$folder"/{predicted.pdb,2q2k.cif,backbones.svg}
