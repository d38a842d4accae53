#include "trainer/planner/candidate.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tessera {
namespace {

const char* DataParallelName(const Candidate& candidate) {
  if (candidate.replicas == 1) return "FSDP";
  return candidate.replicas == candidate.DataRanks() ? "DDP" : "HSDP";
}

// The ranks that work on the same samples. The expert degree does not count, as experts reuse a
// pipeline stage's ranks in a mesh of their own.
int64_t ModelRanks(const Candidate& candidate) {
  int64_t ranks = 1;
  for (int axis = 0; axis < Candidate::kExpert; ++axis) ranks *= candidate.degrees[axis];
  return ranks;
}

}  // namespace

Candidate Candidate::With(Axis axis, int degree) const {
  Candidate other = *this;
  other.degrees[axis] = degree;
  return other;
}

bool Candidate::IsWhole() const {
  return ranks % ModelRanks(*this) == 0 && ranks / degrees[kPipeline] % degrees[kExpert] == 0;
}

int Candidate::DataRanks() const { return static_cast<int>(ranks / ModelRanks(*this)); }

std::string Candidate::ToText() const {
  std::string text =
      absl::StrFormat("parallelism {\n  data { name: %s num_replicas: %d shard_degree: %d }\n",
                      DataParallelName(*this), replicas, DataRanks() / replicas);
  for (size_t axis = 0; axis < degrees.size(); ++axis) {
    absl::StrAppendFormat(&text, "  %s { degree: %d %s}\n", kAxisNames[axis], degrees[axis],
                          variants[axis].text);
  }
  absl::StrAppendFormat(
      &text, "}\ndata { micro_batch_size: %d }\nrecompute { every: %d selective: %v stages: [] }\n",
      micro_batch_size, std::array{0, 1, 2, 1}[recomputation], recomputation == kSelective);
  return text;
}

std::string Candidate::DescribeMesh() const {
  std::string text =
      absl::StrCat(DataParallelName(*this), " ", replicas == 1 ? DataRanks() : replicas);
  if (replicas > 1 && replicas < DataRanks()) absl::StrAppend(&text, " x ", DataRanks() / replicas);
  if (DataRanks() == 1) text.clear();
  for (size_t axis = 0; axis < degrees.size(); ++axis) {
    if (degrees[axis] == 1) continue;
    absl::StrAppend(&text, text.empty() ? "" : ", ", kAxisNames[axis], " ", degrees[axis],
                    variants[axis].name);
  }
  return text.empty() ? "1 rank" : text;
}

std::string Candidate::DescribeKind() const {
  std::string text = DataParallelName(*this);
  for (size_t axis = 0; axis < degrees.size(); ++axis) {
    if (degrees[axis] > 1) absl::StrAppend(&text, ", ", kAxisNames[axis]);
  }
  return text;
}

std::string Candidate::DescribeRecomputation() const {
  return std::array{"none", "selective", "every second block", "every block"}[recomputation];
}

std::string Candidate::Describe() const {
  return absl::StrCat(DescribeMesh(), ", micro-batch ", micro_batch_size,
                      ", recomputation: ", DescribeRecomputation());
}

}  // namespace tessera
