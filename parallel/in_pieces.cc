#include "parallel/in_pieces.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace tessera {
namespace {

constexpr int64_t kCacheLine = 64;

// Splits `slice` into three pieces, each half as long as the one before.
std::vector<Range> Tapering(Range slice) {
  const auto at = [&](int64_t sevenths) {
    return slice.begin + CeilDiv(slice.size() * sevenths, 7);
  };
  return {{at(0), at(4)}, {at(4), at(6)}, {at(6), at(7)}};
}

// A whole tensor, and how its `dim` is cut among the members.
class Cut {
 public:
  Cut(const Group& group, at::IntArrayRef shape, int64_t dim, const at::TensorOptions& options)
      : members_(group.size()),
        self_(group.rank()),
        shape_(shape.vec()),
        dim_(dim),
        options_(options) {}

  // Returns the member `steps` places ahead in the ring, or behind if `steps` is negative.
  int Peer(int steps) const { return (self_ + members_ + steps) % members_; }
  Range Slice(int member) const { return SplitRange(shape_[dim_], members_, member); }

  at::Tensor Empty(Range range) const { return at::empty(Shape(range), options_); }
  // Returns a view of the part `range` of `own`, which is this member's slice. `range` is in the
  // whole tensor's indices.
  at::Tensor Within(const at::Tensor& own, Range range) const {
    return own.narrow(dim_, range.begin - Slice(self_).begin, range.size());
  }

  // Returns a buffer for each member with room for `slices` slices, or no buffers if the members
  // share no memory.
  std::vector<at::Tensor> SharedBuffers(const Group& group, int64_t slices) const {
    if (!options_.device().is_cpu() && !options_.device().is_meta()) return {};
    return group.SharedBuffers(slices * Room());
  }
  // Views position `place` of `buffer` as a tensor with the shape of `member`'s slice.
  at::Tensor InBuffer(const at::Tensor& buffer, int64_t place, int member) const {
    return buffer.narrow(0, place * Room(), Bytes(member))
        .view(options_.dtype().toScalarType())
        .view(Shape(Slice(member)));
  }

 private:
  std::vector<int64_t> Shape(Range range) const { return Resized(shape_, dim_, range.size()); }
  int64_t Bytes(int member) const {
    return c10::multiply_integers(Shape(Slice(member))) *
           static_cast<int64_t>(options_.dtype().itemsize());
  }
  int64_t Room() const { return std::max(RoundUp(Bytes(0), kCacheLine), kCacheLine); }

  int members_;
  int self_;
  std::vector<int64_t> shape_;
  int64_t dim_;
  at::TensorOptions options_;
};

// An incoming piece. It may be read after waiting for its `work` and for that of all earlier
// pieces.
struct Arrival {
  Range range;
  at::Tensor piece;
  Work work;
};

enum class Flow : uint8_t { kGather, kSum };

// Starts all sends and receives. In step s each member sends to the member s places ahead, so that
// all links are busy. Computing on an all-gather's last piece overlaps no communication, nor does
// computing a reduce-scatter's first piece. So those pieces are small. The others are large,
// because small matmuls are slow.
std::vector<Arrival> StartMessages(const Group& group, const Cut& cut, Flow flow,
                                   const std::function<at::Tensor(Range)>& outgoing) {
  const bool gathers = flow == Flow::kGather;
  std::vector<Arrival> arrivals;
  for (int step = 1; step < group.size(); ++step) {
    const auto pieces_of = [&](int member) {
      if (step != (gathers ? group.size() - 1 : 1)) return std::vector{cut.Slice(member)};
      std::vector<Range> pieces = Tapering(cut.Slice(member));
      if (!gathers) std::ranges::reverse(pieces);
      return pieces;
    };
    const int to = cut.Peer(step);
    const int from = cut.Peer(-step);
    const std::vector<Range> sent = pieces_of(gathers ? group.rank() : to);
    const std::vector<Range> received = pieces_of(gathers ? from : group.rank());
    for (size_t i = 0; i < sent.size(); ++i) {
      const at::Tensor piece = cut.Empty(received[i]);
      arrivals.push_back(
          {received[i], piece, group.StartExchange({{outgoing(sent[i]), to}}, {{piece, from}})});
    }
  }
  return arrivals;
}

}  // namespace

void GatherInPieces(const Group& group, const at::Tensor& local, int64_t dim, int64_t size,
                    const PieceVisitor& use) {
  const Range own = group.LocalRange(size);
  group.CheckSlice(local, dim, size);
  const Cut cut(group, Resized(local.sizes(), dim, size), dim, local.options());
  std::vector<Arrival> arrivals;
  if (const std::vector<at::Tensor> buffers = cut.SharedBuffers(group, 1); buffers.empty()) {
    arrivals = StartMessages(group, cut, Flow::kGather,
                             [&](Range range) { return cut.Within(local, range); });
  } else {
    cut.InBuffer(buffers[group.rank()], 0, group.rank()).copy_(local);
    for (int step = 1; step < group.size(); ++step) {
      const int from = cut.Peer(-step);
      arrivals.push_back({cut.Slice(from), cut.InBuffer(buffers[from], 0, from),
                          step == 1 ? group.StartBarrier() : Work()});
    }
  }
  use(own, local.contiguous());
  for (Arrival& arrival : arrivals) {
    arrival.work.Wait();
    use(arrival.range, arrival.piece);
  }
}

std::function<at::Tensor()> StartSumInPieces(const Group& group, at::IntArrayRef shape, int64_t dim,
                                             const at::TensorOptions& options,
                                             const PieceVisitor& fill) {
  const Cut cut(group, shape, dim, options);
  const Range own = cut.Slice(group.rank());
  const auto arrivals = std::make_shared<std::vector<Arrival>>();
  if (const std::vector<at::Tensor> buffers = cut.SharedBuffers(group, group.size() - 1);
      buffers.empty()) {
    *arrivals = StartMessages(group, cut, Flow::kSum, [&](Range range) {
      at::Tensor piece = cut.Empty(range);
      fill(range, piece);
      return piece;
    });
  } else {
    for (int step = 1; step < group.size(); ++step) {
      fill(cut.Slice(cut.Peer(step)),
           cut.InBuffer(buffers[group.rank()], step - 1, cut.Peer(step)));
    }
    for (int step = 1; step < group.size(); ++step) {
      arrivals->push_back({own, cut.InBuffer(buffers[cut.Peer(-step)], step - 1, group.rank()),
                           step == 1 ? group.StartBarrier() : Work()});
    }
  }
  const at::Tensor term = cut.Empty(own);
  fill(own, term);
  // A sum of two terms is rounded only once in any dtype, so it needs no wider one.
  const at::ScalarType wide =
      group.size() > 2 ? at::toOpMathType(term.scalar_type()) : term.scalar_type();
  return [=] {
    const at::Tensor sum = term.to(wide);
    for (Arrival& arrival : *arrivals) {
      arrival.work.Wait();
      cut.Within(sum, arrival.range).add_(arrival.piece);
    }
    return sum.to(term.scalar_type());
  };
}

}  // namespace tessera
