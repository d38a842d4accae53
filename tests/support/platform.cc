#include "tests/support/platform.h"

#include <utility>

namespace tessera {

Platform Platform::OfThreads(std::string name, const WorldOptions& options, StandIn stand_in) {
  return {std::move(name), [options, stand_in = std::move(stand_in)](
                               int ranks, std::chrono::milliseconds timeout, const RankBody& body) {
            WorldOptions timed = options;
            timed.timeout = timeout;
            RunOnRanks(ranks, timed, body, /*host_of=*/nullptr, stand_in);
          }};
}

}  // namespace tessera
