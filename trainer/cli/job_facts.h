// The summary of a job that heads a run's output and its report.
#pragma once

#include <string>

#include "base/format.h"
#include "trainer/job/job.h"

namespace tessera {

// What a rank computes on, such as "2 threads".
std::string DescribeShare(const World& world);

// Describes the layout, the model, its weights and the data.
Facts FactsOf(const Job& job, const World& world);

}  // namespace tessera
