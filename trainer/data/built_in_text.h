// A text to train on when none is given: some of Tessera's own sources.
#pragma once

#include "trainer/data/token_file.h"

namespace tessera {

// The first nine tenths, or the held-out rest.
TokenFile BuiltInText(bool held_out);

}  // namespace tessera
