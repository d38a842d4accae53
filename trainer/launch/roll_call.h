// Who is where when a job is stuck. The rank that another waits for may be waiting itself, so it
// takes all ranks' answers to find the one to blame.
#pragma once

#include <string>
#include <vector>

#include "parallel/call_history.h"

namespace tessera {

// `history` is null while the rank is joining the job.
std::string AnswerToRollCall(const CallHistory* history);

// A line for each distinct answer, the ranks that wait for others last. `answers` is by rank, and
// empty for one that gave none.
std::string DescribeRollCall(const std::vector<std::string>& answers);

}  // namespace tessera
