// A synthetic protein to train on when the config names no files.
#pragma once

#include "trainer/data/protein/proteins.h"

namespace tessera {

// A hairpin of two helices, whose facing residues covary in the MSA. With `held_out`, the query is
// the same but the other rows differ.
Proteins SyntheticProtein(bool held_out, const ReadOptions& options = {});

}  // namespace tessera
