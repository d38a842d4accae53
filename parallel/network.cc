#include "parallel/network.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace tessera {

Network::Spread Network::SpreadOf(const std::vector<int>& ranks) const {
  std::map<int, int> counts;
  for (const int rank : ranks) ++counts[HostOf(rank)];
  const auto [fewest, most] =
      std::ranges::minmax_element(counts, {}, [](const auto& host) { return host.second; });
  return {static_cast<int>(ranks.size()), static_cast<int>(counts.size()), fewest->second,
          most->second};
}

double Network::Seconds(int64_t bytes, int from, int to) const {
  const Link& link = HostOf(from) == HostOf(to) ? inside_host : between_hosts;
  return link.latency_seconds + static_cast<double>(bytes) / link.bytes_per_second;
}

// Bandwidth is modelled on a ring algorithm, in which the members on a host share the traffic that
// must leave the host. Latency is modelled on a tree, and so grows logarithmically.
Network::Load Network::LoadOf(const Call& call, const Membership& group, Spread spread) const {
  if (call.kind == Call::Kind::kExchange) {
    const auto one_way = [&](const std::vector<Message>& messages) {
      Load load;
      for (const auto& [tensor, peer] : messages) {
        const bool leaves = HostOf(group.ranks[group.index]) != HostOf(group.ranks[peer]);
        const Link& link = leaves ? between_hosts : inside_host;
        load.latency += link.latency_seconds;
        load.links[leaves ? 1 : 0] += static_cast<double>(tensor.nbytes()) / link.bytes_per_second;
      }
      return load;
    };
    return std::ranges::max(one_way(call.sends), one_way(call.receives), {}, &Load::seconds);
  }
  const double members = spread.members;

  const auto bytes = static_cast<double>(call.bytes());
  double inside = bytes * (members - 1) / members;
  double between = inside / spread.fewest;
  if (call.kind == Call::Kind::kAllToAll) {
    inside = bytes * (spread.most - 1) / members;
    between = bytes * (members - spread.fewest) / members;
  } else if (call.kind == Call::Kind::kBroadcast) {
    inside = bytes;
    between = bytes / spread.fewest;
  }
  const double latency = std::ceil(std::log2(spread.most)) * inside_host.latency_seconds +
                         std::ceil(std::log2(spread.hosts)) * between_hosts.latency_seconds;
  const double passes = call.kind == Call::Kind::kAllReduce ? 2 : 1;
  return {passes * latency,
          {spread.most > 1 ? passes * inside / inside_host.bytes_per_second : 0,
           spread.hosts > 1 ? passes * between / between_hosts.bytes_per_second : 0}};
}

}  // namespace tessera
