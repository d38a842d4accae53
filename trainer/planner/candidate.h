// The fields of a config that a search sets.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace tessera {

struct Candidate {
  enum Axis : uint8_t { kPipeline, kContext, kAxial, kTensor, kExpert };
  static constexpr std::array kAxisNames = {"pipeline", "context", "axial", "tensor", "expert"};
  // By the time that they take.
  enum Recomputation : uint8_t { kNone, kSelective, kEverySecond, kEvery };

  Candidate With(Axis axis, int degree) const;
  // Whether the degrees divide the ranks.
  bool IsWhole() const;
  int DataRanks() const;

  // A config, to merge over the one that was searched.
  std::string ToText() const;
  std::string DescribeMesh() const;  // Such as "HSDP 4 x 8, pipeline 2, tensor 8".
  std::string DescribeRecomputation() const;
  std::string Describe() const;

  int ranks = 1;
  std::array<int, kAxisNames.size()> degrees = {1, 1, 1, 1, 1};
  int replicas = 1;
  int64_t micro_batch_size = 1;
  Recomputation recomputation = kNone;
};

}  // namespace tessera
