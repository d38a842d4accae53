"""Runs TM-align on a prediction and chain A of an mmCIF file, draws both, and fails below 0.8.

compare_backbones.py PREDICTED.pdb TRUE.cif PICTURE.svg
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

Backbone = dict[int, list[float]]  # The C-alpha atoms, by residue number.


def true_backbone(text: str) -> Backbone:
    names = re.findall(r"^_atom_site\.(\w+)", text, re.MULTILINE)
    lines = (line.split() for line in text.splitlines() if line.startswith("ATOM"))
    atoms = (dict(zip(names, fields, strict=True)) for fields in lines)
    return {
        int(atom["label_seq_id"]): [float(atom[f"Cartn_{axis}"]) for axis in "xyz"]
        for atom in atoms
        if (atom["auth_asym_id"], atom["label_atom_id"]) == ("A", "CA")
    }


def picture(backbones: dict[str, Backbone]) -> str:
    """From the front and from the side, at 8 pixels to the ångström."""
    points = [point for backbone in backbones.values() for point in backbone.values()]
    middle = [(min(axis) + max(axis)) / 2 for axis in zip(*points, strict=True)]
    lines = [
        f'<polyline stroke="{colour}" points="'
        + " ".join(
            f"{left + 8 * (p[across] - middle[across]):.0f},{170 - 8 * (p[1] - middle[1]):.0f}"
            for p in backbone.values()
        )
        + '"/>'
        for left, across in ((180, 0), (540, 2))
        for colour, backbone in backbones.items()
    ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="340" fill="none"'
    head += ' stroke-width="4" stroke-linejoin="round" style="background:white">'
    return "\n".join([head, *lines, "</svg>\n"])


def main() -> None:
    predicted_file, true_file, picture_file = map(Path, sys.argv[1:])
    truth = true_backbone(true_file.read_text())
    with tempfile.TemporaryDirectory() as folder:
        chain, matrix = Path(folder, "chain.pdb"), Path(folder, "matrix")
        chain.write_text(
            "".join(
                f"ATOM  {number:5}  CA  ALA A{number:4}    {x:8.3f}{y:8.3f}{z:8.3f}\n"
                for number, (x, y, z) in truth.items()
            )
        )
        command = ["TMalign", str(predicted_file), str(chain), "-m", str(matrix)]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        rows = re.findall(r"^ ?\d((?: +\S+){4})$", matrix.read_text(), re.MULTILINE)
    motion = [[float(number) for number in row.split()] for row in rows]
    predicted = {
        int(line[22:26]): [
            shift
            + sum(r * float(line[at : at + 8]) for r, at in zip(row, (30, 38, 46), strict=True))
            for shift, *row in motion
        ]
        for line in predicted_file.read_text().splitlines()
        if line.startswith("ATOM") and line[12:16] == " CA " and int(line[22:26]) in truth
    }
    picture_file.write_text(picture({"#999": truth, "#06c": predicted}))
    print(report)
    score = float(re.findall(r"TM-score= ([\d.]+)", report)[1])  # By the true chain's length.
    sys.exit(0 if score > 0.8 else f"The TM-score is only {score}.")


if __name__ == "__main__":
    main()
