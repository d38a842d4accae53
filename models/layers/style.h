// How a layer's work is split over the tensor group. Under any style it takes and gives what its
// caller asks for, so a style changes the collectives and never the result.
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
  // The sequence is whichever dim but the last the group splits already, or else dim 1.
  enum Layout : uint8_t { kWhole, kBySequence, kByFeature };

  // Of a tensor that is held as `held`.
  static Placement PlacementOf(Layout layout, const Sharding& held, const Group& group);

  bool splits_weight() const { return split == kColumnWise || split == kRowWise; }
  bool operator==(const Style&) const = default;

  Split split = kReplicated;
  // The input is brought into this layout first, and the output into that one.
  std::optional<Layout> input;
  std::optional<Layout> output;
};

// A layer that a plan can name.
class Styled {
 public:
  virtual ~Styled() = default;

  // `group` is for a layer that was made without one. An error says why the layer cannot have that
  // style.
  virtual absl::Status Restyle(const Style& style, const Group& group) = 0;
  virtual bool splits_weight() const = 0;
  // Hides the collectives along the sequence behind the layer's products, if it has any.
  virtual void EnableAsync() = 0;
};

}  // namespace tessera
