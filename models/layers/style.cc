#include "models/layers/style.h"

#include <algorithm>

namespace tessera {

Placement Style::PlacementOf(Layout layout, const Sharding& held, const Group& group) {
  const int64_t last = std::ssize(held.whole_shape()) - 1;
  if (layout == kWhole) return Placement::Replicated();
  if (layout == kByFeature) return Placement::Split(last);
  TORCH_CHECK(last > 0, "A vector of features has no sequence to split");
  const Placement now = held.Along(group);
  return now.is_split() && now.dim != last ? now : Placement::Split(std::min<int64_t>(1, last - 1));
}

}  // namespace tessera
