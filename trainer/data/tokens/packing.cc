#include "trainer/data/tokens/packing.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Tracks how rows fill up as examples are added in order.
class RowFiller {
 public:
  explicit RowFiller(int64_t length) : length_(length) {}

  // Returns the number of the row that the next example goes into.
  int64_t Add(int64_t wanted_places) {
    const int64_t places = std::clamp<int64_t>(wanted_places, 0, length_);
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

// Validates the file's example offsets, and calls `visit` with each example's tokens.
absl::Status ForEachExample(const TokenFile& file, const std::function<void(Range)>& visit) {
  const auto& [source, count, read_starts] = file.examples.value();
  int64_t previous = 0;
  for (const Range some : Chunks({0, count + 1}, kChunkValues)) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> starts, read_starts(some));
    for (int64_t example = some.begin; const int64_t start : starts) {
      if (start < previous || start > file.tokens.size() || (example == 0 && start != 0)) {
        return BadInput(source.name(), " is damaged: it has example ", example, " start at token ",
                        start, ".");
      }
      if (example++ > 0) visit({previous, start});
      previous = start;
    }
  }
  if (previous == file.tokens.size()) return absl::OkStatus();
  return BadInput(source.name(), " is incomplete: the ", count,
                  " examples that it lists end after ", previous, " of the ", file.tokens.size(),
                  " tokens of ", file.name(), ". Write it again, or set data.pack to false.");
}

}  // namespace

absl::StatusOr<Packing> Packing::Create(const TokenFile& file, int64_t length,
                                        LongExamples long_examples) {
  if (!file.examples) {
    return BadInput(
        "data.pack is true, but nothing says where the examples of ", file.name(),
        " end. Write it with `tessera tokenize`, and keep the files that come with it.");
  }
  Packing packing;
  packing.examples_ = *file.examples;
  packing.length_ = length;
  packing.together_ = file.has_pairs ? 2 : 1;
  packing.splits_ = long_examples == LongExamples::kSplit && !file.has_pairs;
  const std::string kind = absl::StrCat("packing ", file.tokens.size(), " ", length, " ",
                                        packing.together_, packing.splits_ ? " split" : "");
  TESSERA_ASSIGN_OR_RETURN(packing.index_, CachedIndex::Of(file.examples->source, kind, [&] {
                             return packing.BuildIndex(file);
                           }));
  if (packing.too_long() == 0 || (long_examples != LongExamples::kRefuse && !file.has_pairs)) {
    return packing;
  }
  return BadInput("data.sequence_length is ", length, ", which is too short for ",
                  packing.too_long(), " of the ", file.examples->count / packing.together_,
                  file.has_pairs ? " pairs of " : " examples of ", file.name(), ". Use ",
                  packing.index_.values()[kLongest],
                  file.has_pairs ? ", as both answers of a pair must fit, whole."
                                 : ", or cut them with data.truncate or data.split.");
}

int64_t Packing::Stride(int64_t places) const {
  return splits_ ? std::min(places, length_) : places;
}

absl::StatusOr<std::vector<int64_t>> Packing::BuildIndex(const TokenFile& file) const {
  std::vector<int64_t> index(kMarks);
  RowFiller filler(length_);
  int64_t count = 0;
  int64_t begin = 0;  // Of the examples that stay together.
  bool has_broken_pair = examples_.count % together_ != 0;
  TESSERA_RETURN_IF_ERROR(ForEachExample(file, [&](Range tokens) {
    has_broken_pair |= file.has_pairs && tokens.size() < 2;
    if (++count % together_ != 0) return;
    const int64_t places = tokens.end - begin - together_;
    index[kLongest] = std::max(index[kLongest], places);
    if (places > length_) ++index[kTooLong];
    for (int64_t done = 0; done < places; done += Stride(places - done)) {
      index[kUsedPlaces] += std::min(places - done, length_);
      if (filler.Add(places - done) != index[kRows]) continue;
      if (index[kRows] % kRowsPerMark == 0) {
        index.insert(index.end(), {count - together_, begin + done});
      }
      ++index[kRows];
    }
    begin = tokens.end;
  }));
  if (has_broken_pair) {
    return BadInput(file.name(), " has a pair that lacks one of its answers. Tokenize it again.");
  }
  index.insert(index.end(), {count, begin});
  return index;
}

absl::StatusOr<std::vector<Range>> Packing::Row(int64_t row) const {
  const at::IntArrayRef mark = index_.values().slice(kMarks + row / kRowsPerMark * 2, 4);
  // The next mark's example may begin before that mark, if it is split.
  TESSERA_ASSIGN_OR_RETURN(std::vector<int64_t> starts,
                           examples_.starts({mark[0], std::min(mark[2] + 1, examples_.count) + 1}));
  starts[0] = mark[1];
  const int64_t wanted = row % kRowsPerMark;
  RowFiller filler(length_);
  std::vector<Range> examples;
  for (int64_t first = 0, at = 0; at <= wanted && first + together_ < std::ssize(starts);
       first += together_) {
    const int64_t places = starts[first + together_] - starts[first] - together_;
    for (int64_t done = 0; at <= wanted && done < places; done += Stride(places - done)) {
      at = filler.Add(places - done);
      for (int64_t i = first; at == wanted && i < first + together_; ++i) {
        examples.push_back(
            {starts[i] + done, std::min(starts[i + 1], starts[i] + done + length_ + 1)});
      }
    }
  }
  // Every row had an example when the index was built, so the file must have changed.
  if (examples.empty()) return examples_.source.Changed();
  return examples;
}

}  // namespace tessera
