// How long a collective takes on a cluster, by a model of its links.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

struct Network {
  struct Link {
    double latency_seconds = 0;
    double bytes_per_second = 1;  // That one rank can send, while it receives as much.
  };

  // Where the members of a group are.
  struct Spread {
    int members = 1;
    int hosts = 1;
    int fewest = 1;  // On one of those.
    int most = 1;
  };

  int HostOf(int rank) const { return rank / ranks_per_host; }
  Spread SpreadOf(const std::vector<int>& ranks) const;

  double Seconds(const Call& call, const Membership& group, Spread spread) const;
  // Of one message between two ranks of the job.
  double Seconds(int64_t bytes, int from, int to) const;

  int ranks_per_host = 1;
  Link inside_host;
  Link between_hosts;
  // If not, the processor that computes also moves the data, as between CPUs.
  bool overlaps = true;
  bool shares_memory = false;  // Inside a host.
};

}  // namespace tessera
