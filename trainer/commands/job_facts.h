// What a run says of itself, at the head of its output and of its report.
#pragma once

#include "trainer/base/format.h"
#include "trainer/job/job.h"

namespace tessera {

// The layout, the model, its weights and the data.
Facts FactsOf(const Job& job, const World& world);

}  // namespace tessera
