// A protein to train on when no files are named.
#pragma once

#include "trainer/data/protein/proteins.h"

namespace tessera {

// A hairpin of two helices, whose facing residues change together. The held-out one has other
// sequences.
Proteins SyntheticProtein(bool held_out);

}  // namespace tessera
