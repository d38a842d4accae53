// A model of a cluster's latencies and bandwidths, which estimates how long a collective takes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

struct Network {
  struct Link {
    double latency_seconds = 0;
    double bytes_per_second = 1;  // What one rank can send while it receives as much.
  };

  // How the members of a group are spread over hosts.
  struct Spread {
    int members = 1;
    int hosts = 1;
    int fewest = 1;  // The minimum and maximum number of members on any of those hosts.
    int most = 1;
  };

  int HostOf(int rank) const { return rank / ranks_per_host; }
  Spread SpreadOf(const std::vector<int>& ranks) const;

  // A call's latency, and how long it keeps each of a rank's links busy. Both links work at once.
  struct Load {
    double seconds() const { return latency + std::max(links[0], links[1]); }

    double latency = 0;
    std::array<double, 2> links{};  // Inside the host, and between hosts.
  };
  Load LoadOf(const Call& call, const Membership& group, Spread spread) const;
  // Returns the time for one message between two ranks, numbered as in the whole job.
  double Seconds(int64_t bytes, int from, int to) const;

  int ranks_per_host = 1;
  Link inside_host;
  Link between_hosts;
  // Whether communication overlaps computation. If not, the processor that computes also moves the
  // data, as between CPUs.
  bool overlaps = true;
  bool shares_memory = false;  // Whether the ranks of one host share memory.
};

}  // namespace tessera
