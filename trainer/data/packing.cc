#include "trainer/data/packing.h"

#include <algorithm>

#include "parallel/status.h"

namespace tessera {

absl::StatusOr<Packing> Packing::Create(const TokenFile& file, int64_t length, bool truncate) {
  if (!file.examples) {
    return BadInput("data.pack is true, but nothing says where the examples of ", file.name(),
                    " end. Write it with //tools:tokenize, and keep the files that come with it.");
  }
  Packing packing;
  packing.examples_ = *file.examples;
  packing.length_ = length;
  const auto& [source, count, start] = packing.examples_;
  int64_t longest = 0;
  for (int64_t example = 0, previous = 0; example <= count; ++example) {
    const int64_t next = start(example);
    if (next < previous || (example == 0 && next != 0) ||
        (example == count && next != file.tokens.size())) {
      return BadInput(source, " is damaged: it has example ", example, " start at token ", next,
                      ".");
    }
    longest = std::max(longest, next - previous);
    if (next - previous - 1 > length) ++packing.truncated_;
    previous = next;
  }
  if (packing.truncated_ > 0 && !truncate) {
    return BadInput("data.sequence_length is ", length, ", which is too short for ",
                    packing.truncated_, " of the ", count, " examples of ", file.name(), ". Use ",
                    longest - 1, ", or cut them with data.truncate.");
  }
  for (int64_t first = 0; first < count && longest > 1; first = packing.EndOfRow(first)) {
    if (packing.rows_++ % kRowsAMark == 0) packing.marks_.push_back(first);
  }
  return packing;
}

std::vector<Range> Packing::Row(int64_t row) const {
  int64_t first = marks_[row / kRowsAMark];
  for (int64_t skipped = 0; skipped < row % kRowsAMark; ++skipped) first = EndOfRow(first);
  std::vector<Range> examples;
  for (int64_t example = first, end = EndOfRow(first); example < end; ++example) {
    examples.push_back(Example(example));
  }
  return examples;
}

Range Packing::Example(int64_t number) const {
  const int64_t begin = examples_.start(number);
  return {begin, std::min(examples_.start(number + 1), begin + length_ + 1)};
}

int64_t Packing::EndOfRow(int64_t first) const {
  int64_t end = first;
  for (int64_t room = length_; end < examples_.count; ++end) {
    room -= std::max<int64_t>(Example(end).size() - 1, 0);
    if (room < 0) break;
  }
  return end;
}

}  // namespace tessera
