// What a run says of itself, at the head of its output and of its report.
#pragma once

#include <string>

#include "base/format.h"
#include "trainer/job/job.h"

namespace tessera {

// The layout, the model, its weights and the data.
// What a rank computes on, such as "2 threads".
std::string DescribeShare(const World& world);

Facts FactsOf(const Job& job, const World& world);

}  // namespace tessera
