#include "trainer/optimizer/whole_matrices.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
#include <optional>
#include <queue>
#include <string>
#include <utility>

#include "parallel/group.h"
#include "parallel/range.h"

namespace tessera {
namespace {

using Shape = std::vector<int64_t>;

// One group on a matrix's way to its owner, and how that group's members share the matrix.
struct Hop {
  enum class Kind : uint8_t { kCopies, kFlatShards, kSplit };

  Group group;
  Kind kind;
  Shape shape;  // Of the part of the matrix that the members have together.
  int64_t dim = 0;
  int owner = 0;
};

struct Matrix {
  // The number of elements that a member of the hop's group has.
  int64_t SizeAt(const Hop& hop, int member) const {
    if (hop.kind == Hop::Kind::kFlatShards) return held->placement.ElementsOf(member).size();
    if (hop.kind == Hop::Kind::kCopies) return c10::multiply_integers(hop.shape);
    return SplitRange(hop.shape[hop.dim], hop.group.size(), member).size() * hop.shape[1 - hop.dim];
  }

  // Whether this rank is the owner in the first `count` hops, and so has the matrix after them.
  bool StaysFor(size_t count) const {
    return std::all_of(hops.begin(), hops.begin() + static_cast<ptrdiff_t>(count),
                       [](const Hop& hop) { return hop.owner == hop.group.rank(); });
  }

  const Shape& shape() const { return held->parameter.sharding.whole_shape(); }

  size_t index;
  const HeldParameter* held;
  std::vector<Hop> hops;
  at::Tensor values;  // What this rank has of it at the moment, flat.
};

// Returns nullopt for an expert that lives on other ranks.
std::optional<std::vector<Hop>> HopsOf(const HeldParameter& held) {
  const Sharding& sharding = held.parameter.sharding;
  const DataParallelGroups& groups = held.placement.groups;
  const Shape shard = {held.placement.ElementsOf(groups.shard.rank()).size()};
  std::vector<Hop> hops = {{groups.replicate, Hop::Kind::kCopies, shard},
                           {groups.shard, Hop::Kind::kFlatShards, sharding.LocalShape()}};
  const bool is_split = sharding.NumParts() > 1;
  for (size_t axis = is_split ? sharding.axes().size() : 0; axis-- > 0;) {
    const auto& [group, placement] = sharding.axes()[axis];
    if (placement.kind == Placement::Kind::kOwned) {
      if (group.rank() != placement.owner) return std::nullopt;
      continue;
    }
    hops.push_back({group,
                    placement.is_split() ? Hop::Kind::kSplit : Hop::Kind::kCopies,
                    {sharding.LengthAt(axis, 0), sharding.LengthAt(axis, 1)},
                    placement.dim});
  }
  hops.push_back(
      {is_split ? groups.axial : groups.model, Hop::Kind::kCopies, sharding.whole_shape()});
  std::erase_if(hops, [](const Hop& hop) { return hop.group.size() == 1; });
  return hops;
}

double CostOf(const Shape& shape) {
  const auto [least, most] = std::minmax(shape[0], shape[1]);
  return static_cast<double>(least * least) * static_cast<double>(2 * most + least);
}

// Matrices that pass through the same groups. Each rank owns at most one batch of them, of one
// shape.
class Round {
 public:
  explicit Round(const WholeMatrixMap& map) : map_(&map) {}

  void Add(Matrix matrix) { matrices_.push_back(std::move(matrix)); }

  // With n hops, steps 0 to n - 1 gather, step n computes, and steps n + 1 to 2n scatter. Step 2n +
  // 1 writes the results. Each first waits for the all-to-all of the step before.
  void Advance(size_t step) {
    const size_t hops = matrices_[0].hops.size();
    if (step == 0) Read();
    if (step > 0 && step <= hops) FinishGather(step - 1);
    if (step > hops + 1) FinishScatter(2 * hops + 1 - step);
    if (step < hops) StartGather(step);
    if (step > hops && step <= 2 * hops) StartScatter(2 * hops - step);
    if (step == 2 * hops + 1) Write();
  }

  void Compute() {
    const std::vector<Matrix*> own = At(matrices_[0].hops.size());
    if (own.empty()) return;
    std::vector<at::Tensor> wholes;
    wholes.reserve(own.size());
    for (Matrix* const matrix : own) {
      wholes.push_back(std::exchange(matrix->values, {}).view(matrix->shape()));
    }
    const at::Tensor batch = wholes.size() == 1 ? wholes[0].unsqueeze(0) : at::stack(wholes);
    wholes.clear();
    const at::Tensor results = map_->compute(batch).contiguous();
    for (int64_t i = 0; Matrix* const matrix : own) matrix->values = results[i++].view(-1);
  }

 private:
  void Read() {
    for (Matrix& matrix : matrices_) {
      matrix.values = matrix.held->parameter.tensor.numel() > 0 ? map_->read(matrix.index).flatten()
                                                                : at::empty({0}, map_->options);
    }
  }

  void Write() {
    for (Matrix& matrix : matrices_) {
      const at::Tensor result = std::exchange(matrix.values, {});
      if (result.numel() > 0) map_->write(matrix.index, result);
    }
  }

  // The matrices of which this rank has a part before hop number `hop`, in the order of their
  // owners there. They are the same on all members of that hop's group.
  std::vector<Matrix*> At(size_t hop) {
    std::vector<Matrix*> here;
    for (Matrix& matrix : matrices_) {
      if (matrix.StaysFor(hop)) here.push_back(&matrix);
    }
    if (hop == matrices_[0].hops.size()) return here;
    std::ranges::stable_sort(here, {}, [hop](const Matrix* one) { return one->hops[hop].owner; });
    return here;
  }

  void Exchange(size_t hop, const std::vector<at::Tensor>& pieces, const Shape& sends,
                const Shape& receives) {
    work_ = matrices_[0].hops[hop].group.StartAllToAll(
        pieces.empty() ? at::empty({0}, map_->options) : at::cat(pieces), sends, receives);
  }

  // The matrices that hop number `hop` has to assemble. Of copies, the owner simply keeps its own.
  std::vector<Matrix*> ToAssemble(size_t hop) {
    std::vector<Matrix*> split = At(hop);
    std::erase_if(split,
                  [hop](const Matrix* one) { return one->hops[hop].kind == Hop::Kind::kCopies; });
    return split;
  }

  // For each member of the hop's group: how many elements this rank has of the matrices that the
  // member owns, and how many the member has of those that this rank owns.
  static std::pair<Shape, Shape> Traffic(const std::vector<Matrix*>& matrices, size_t hop) {
    const Group& group = matrices[0]->hops[hop].group;
    Shape to_owners(group.size());
    Shape from_members(group.size());
    for (const Matrix* const matrix : matrices) {
      const Hop& own = matrix->hops[hop];
      to_owners[own.owner] += matrix->SizeAt(own, group.rank());
      for (int member = 0; own.owner == group.rank() && member < group.size(); ++member) {
        from_members[member] += matrix->SizeAt(own, member);
      }
    }
    return {to_owners, from_members};
  }

  void StartGather(size_t hop) {
    const std::vector<Matrix*> split = ToAssemble(hop);
    std::vector<at::Tensor> pieces;
    pieces.reserve(split.size());
    for (Matrix* const matrix : split) pieces.push_back(std::exchange(matrix->values, {}));
    for (Matrix& matrix : matrices_) {
      if (!matrix.StaysFor(hop + 1)) matrix.values.reset();
    }
    if (split.empty()) return;
    const auto [to_owners, from_members] = Traffic(split, hop);
    Exchange(hop, pieces, to_owners, from_members);
  }

  void FinishGather(size_t hop) {
    std::vector<Matrix*> own = ToAssemble(hop);
    if (own.empty()) return;
    const at::Tensor received = std::exchange(work_, {}).Wait();
    const Group& group = own[0]->hops[hop].group;
    std::erase_if(own, [hop](const Matrix* one) { return !one->StaysFor(hop + 1); });
    std::vector<std::vector<at::Tensor>> pieces(own.size());
    for (int64_t member = 0, next = 0; member < group.size(); ++member) {
      for (size_t i = 0; i < own.size(); ++i) {
        const Hop& way = own[i]->hops[hop];
        const int64_t size = own[i]->SizeAt(way, static_cast<int>(member));
        if (size == 0) continue;
        const at::Tensor piece = received.narrow(0, std::exchange(next, next + size), size);
        pieces[i].push_back(way.dim == 1 ? piece.view({way.shape[0], -1}) : piece);
      }
    }
    for (size_t i = 0; i < own.size(); ++i) {
      own[i]->values = pieces[i].empty() ? at::empty({0}, map_->options)
                                         : at::cat(pieces[i], own[i]->hops[hop].dim).view(-1);
    }
  }

  static at::Tensor PieceOf(const Matrix& matrix, const Hop& hop, int member) {
    if (hop.kind == Hop::Kind::kCopies) return matrix.values;
    const bool is_flat = hop.kind == Hop::Kind::kFlatShards;
    const Range range = is_flat ? matrix.held->placement.ElementsOf(member)
                                : SplitRange(hop.shape[hop.dim], hop.group.size(), member);
    return (is_flat ? matrix.values : matrix.values.view(hop.shape))
        .slice(hop.dim, range.begin, range.end)
        .flatten();
  }

  void StartScatter(size_t hop) {
    const std::vector<Matrix*> here = At(hop);
    if (here.empty()) return;
    const std::vector<Matrix*> own = At(hop + 1);
    std::vector<at::Tensor> pieces;
    for (int member = 0; member < here[0]->hops[hop].group.size(); ++member) {
      // The order is that of `here`, in which the members expect the pieces.
      for (const Matrix* const matrix : here) {
        const Hop& way = matrix->hops[hop];
        if (way.owner != way.group.rank() || matrix->SizeAt(way, member) == 0) continue;
        pieces.push_back(PieceOf(*matrix, way, member));
      }
    }
    for (Matrix* const matrix : own) matrix->values.reset();
    const auto [to_owners, from_members] = Traffic(here, hop);
    Exchange(hop, pieces, from_members, to_owners);
  }

  void FinishScatter(size_t hop) {
    const std::vector<Matrix*> here = At(hop);
    if (here.empty()) return;
    const at::Tensor received = std::exchange(work_, {}).Wait();
    for (int64_t next = 0; Matrix* const matrix : here) {
      const int64_t size = matrix->SizeAt(matrix->hops[hop], matrix->hops[hop].group.rank());
      matrix->values = received.narrow(0, std::exchange(next, next + size), size);
    }
  }

  const WholeMatrixMap* map_;
  std::vector<Matrix> matrices_;
  Work work_;
};

// Gives the costliest matrix that is left to the rank with the least work so far. Each rank's
// matrices then form batches, and its k-th batch goes into round k.
std::vector<Round> Deal(std::vector<Matrix> matrices, const WholeMatrixMap& map) {
  std::ranges::stable_sort(matrices, std::greater(), [](const Matrix& matrix) {
    return std::pair(CostOf(matrix.shape()), matrix.shape());
  });
  int64_t ranks = 1;
  for (const Hop& hop : matrices[0].hops) ranks *= hop.group.size();
  struct LastBatch {
    size_t rounds = 0;
    Shape shape;
    int64_t elements = 0;
  };
  std::vector<LastBatch> batches(std::min(ranks, std::ssize(matrices)));
  using Load = std::pair<double, int64_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int64_t owner = 0; owner < std::ssize(batches); ++owner) loads.emplace(0, owner);
  std::vector<Round> rounds;
  for (Matrix& matrix : matrices) {
    const auto [load, owner] = loads.top();
    loads.pop();
    loads.emplace(load + CostOf(matrix.shape()), owner);
    for (int64_t rest = owner; Hop& hop : matrix.hops) {
      hop.owner = static_cast<int>(std::exchange(rest, rest / hop.group.size()) % hop.group.size());
    }
    LastBatch& batch = batches[owner];
    const int64_t elements = c10::multiply_integers(matrix.shape());
    if (batch.shape != matrix.shape() || batch.elements + elements > map.batch_elements) {
      batch = {batch.rounds + 1, matrix.shape()};
    }
    batch.elements += elements;
    if (batch.rounds > rounds.size()) rounds.emplace_back(map);
    rounds[batch.rounds - 1].Add(std::move(matrix));
  }
  return rounds;
}

}  // namespace

void WholeMatrixMap::Run(const std::vector<const HeldParameter*>& matrices) const {
  // By the names of their groups, which gives an order that all ranks agree on.
  std::map<std::vector<std::string>, std::vector<Matrix>> by_route;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const std::optional<std::vector<Hop>> hops = HopsOf(*matrices[i]);
    if (!hops) continue;
    std::vector<std::string> route;
    for (const Hop& hop : *hops) route.push_back(hop.group.name());
    by_route[route].push_back({i, matrices[i], *hops});
  }
  for (auto& [route, alike] : by_route) {
    std::vector<Round> rounds = Deal(std::move(alike), *this);
    // Round k takes its step s at time k + s. All exchanges of a time start before its computation.
    const size_t hops = route.size();
    for (size_t time = 0; time < rounds.size() + 2 * hops + 1; ++time) {
      for (size_t step = 2 * hops + 2; step-- > 0;) {
        if (step <= time && time - step < rounds.size()) rounds[time - step].Advance(step);
      }
      if (hops <= time && time - hops < rounds.size()) rounds[time - hops].Compute();
    }
  }
}

}  // namespace tessera
