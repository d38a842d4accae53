#include "trainer/data/tokens/packing.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "parallel/status.h"

namespace tessera {
namespace {

// Tracks how rows fill up as examples are added in order.
class RowFiller {
 public:
  explicit RowFiller(int64_t length) : length_(length) {}

  // Returns the number of the row that the next example goes into.
  int64_t Add(int64_t tokens) {
    const int64_t places = std::clamp<int64_t>(tokens - 1, 0, length_);
    if (used_ + places > length_) {
      ++row_;
      used_ = 0;
    }
    used_ += places;
    return row_;
  }

 private:
  int64_t length_;
  int64_t row_ = 0;
  int64_t used_ = 0;
};

// Validates the file's example offsets, and calls `visit` with each example's number of tokens.
absl::Status ForEachExample(const TokenFile& file, const std::function<void(int64_t)>& visit) {
  const auto& [source, count, read_starts] = file.examples.value();
  int64_t previous = 0;
  for (const Range some : Chunks({0, count + 1}, kChunkValues)) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> starts, read_starts(some));
    for (int64_t example = some.begin; const int64_t start : starts) {
      if (start < previous || (example == 0 && start != 0)) {
        return BadInput(source.name(), " is damaged: it has example ", example, " start at token ",
                        start, ".");
      }
      if (example++ > 0) visit(start - previous);
      previous = start;
    }
  }
  if (previous == file.tokens.size()) return absl::OkStatus();
  return BadInput(source.name(), " is incomplete: the ", count,
                  " examples that it lists end after ", previous, " of the ", file.tokens.size(),
                  " tokens of ", file.name(), ". Write it again, or set data.pack to false.");
}

}  // namespace

absl::StatusOr<Packing> Packing::Create(const TokenFile& file, int64_t length, bool truncate) {
  if (!file.examples) {
    return BadInput(
        "data.pack is true, but nothing says where the examples of ", file.name(),
        " end. Write it with `tessera tokenize`, and keep the files that come with it.");
  }
  Packing packing;
  packing.examples_ = *file.examples;
  packing.length_ = length;
  packing.together_ = file.has_pairs ? 2 : 1;
  RowFiller filler(length);
  int64_t longest = 0;
  int64_t count = 0;
  int64_t tokens = 1;  // Of the examples that stay together, as if they were one.
  bool has_broken_pair = file.examples->count % packing.together_ != 0;
  TESSERA_RETURN_IF_ERROR(ForEachExample(file, [&](int64_t own) {
    has_broken_pair |= file.has_pairs && own < 2;
    tokens += own - 1;
    if (++count % packing.together_ != 0) return;
    longest = std::max(longest, tokens);
    if (tokens - 1 > length) ++packing.truncated_;
    packing.used_places_ += std::clamp<int64_t>(tokens - 1, 0, length);
    const bool starts_row = filler.Add(std::exchange(tokens, 1)) == packing.rows_;
    if (starts_row && packing.rows_++ % kRowsPerIndexEntry == 0) {
      packing.marks_.push_back(count - packing.together_);
    }
  }));
  if (has_broken_pair) {
    return BadInput(file.name(), " has a pair that lacks one of its answers. Tokenize it again.");
  }
  if (packing.truncated_ > 0 && (!truncate || file.has_pairs)) {
    return BadInput("data.sequence_length is ", length, ", which is too short for ",
                    packing.truncated_, " of the ", count / packing.together_,
                    file.has_pairs ? " pairs of " : " examples of ", file.name(), ". Use ",
                    longest - 1,
                    file.has_pairs ? ", as both answers of a pair must fit, whole."
                                   : ", or cut them with data.truncate.");
  }
  packing.marks_.push_back(count);
  if (longest < 2) packing.rows_ = 0;
  return packing;
}

absl::StatusOr<std::vector<Range>> Packing::Row(int64_t row) const {
  const int64_t mark = row / kRowsPerIndexEntry;
  TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> starts,
                           examples_.starts({marks_[mark], marks_[mark + 1] + 1}));
  RowFiller filler(length_);
  std::vector<Range> examples;
  for (int64_t first = 0; first + together_ < std::ssize(starts); first += together_) {
    const int64_t tokens = starts[first + together_] - starts[first] - (together_ - 1);
    if (filler.Add(tokens) != row % kRowsPerIndexEntry || tokens < 2) continue;
    for (int64_t i = first; i < first + together_; ++i) {
      examples.push_back({starts[i], std::min(starts[i + 1], starts[i] + length_ + 1)});
    }
  }
  // Every row had an example when Create checked the offsets, so the file must have changed.
  if (examples.empty()) return examples_.source.Changed();
  return examples;
}

}  // namespace tessera
