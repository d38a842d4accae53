// A tensor-parallel style: how a layer's work is sharded over the tensor group. Under any style a
// layer takes and returns the shardings that its caller asks for, so a style changes the
// collectives and never the result.
//
//   auto up = std::make_shared<ColumnParallelLinear>(in, out, group);
//   up->Restyle({.split = Style::kReplicated}, group);  // Before it gets its values.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct Style {
  enum Split : uint8_t { kColumnWise, kRowWise, kSequenceParallel, kReplicated };
  // An activation's layout. The sequence is whichever dim but the last the group already shards, or
  // else dim 1.
  enum Layout : uint8_t { kWhole, kBySequence, kByFeature };

  // The placement along `group` that `layout` means for a tensor now sharded as `held`.
  static Placement PlacementOf(Layout layout, const Sharding& held, const Group& group);

  bool splits_weight() const { return split == kColumnWise || split == kRowWise; }
  bool operator==(const Style&) const = default;

  Split split = kReplicated;
  // If set, the input is resharded to `input` before the layer, and the result to `output` after
  // it.
  std::optional<Layout> input;
  std::optional<Layout> output;
};

// A layer whose Style a tensor-parallel plan can set.
class Styled {
 public:
  virtual ~Styled() = default;

  // Sets the style. `group` is used by a layer that was constructed without one. An error says why
  // the layer cannot have that style.
  virtual absl::Status Restyle(const Style& style, const Group& group) = 0;
  virtual bool splits_weight() const = 0;
  // Overlaps the sequence-parallel collectives with the layer's matmuls, if it has any.
  virtual void EnableAsync() = 0;
};

}  // namespace tessera
