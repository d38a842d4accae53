// A text to train on when none is given: sums and differences, in words. It must never change, or
// the runs that used it would not resume.
#pragma once

#include "trainer/data/tokens/token_file.h"

namespace tessera {

// Returns the first nine tenths of the text, or with `held_out` the last tenth.
TokenFile BuiltInText(bool held_out);

}  // namespace tessera
