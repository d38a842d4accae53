// A text to train on when none is given: sums and differences, in words. It must never change, or
// the runs that used it would not resume.
#pragma once

#include "trainer/data/tokens/token_file.h"

namespace tessera {

// The first nine tenths, or the held-out rest.
TokenFile BuiltInText(bool held_out);

}  // namespace tessera
