// One point of `plan --search`: the mesh degrees, the micro-batch size the recomputation, and how
// the pipeline and context axes work.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace tessera {

struct Candidate {
  enum Axis : uint8_t { kPipeline, kContext, kAxial, kTensor, kExpert };
  static constexpr std::array kAxisNames = {"pipeline", "context", "axial", "tensor", "expert"};
  // Ordered from the fastest to the slowest.
  enum Recomputation : uint8_t { kNone, kSelective, kEverySecond, kEvery };

  Candidate With(Axis axis, int degree) const;
  // Whether the number of ranks is a multiple of the degrees.
  bool IsWhole() const;
  int DataRanks() const;

  // A textproto, to merge over the config that was searched.
  std::string ToText() const;
  std::string DescribeMesh() const;  // Such as "HSDP 4 x 8, pipeline 2, tensor 8".
  std::string DescribeRecomputation() const;
  std::string DescribeKind() const;  // The mesh without its degrees, such as "HSDP, tensor".
  std::string Describe() const;

  int ranks = 1;
  std::array<int, kAxisNames.size()> degrees = {1, 1, 1, 1, 1};
  int replicas = 1;
  int64_t micro_batch_size = 1;
  Recomputation recomputation = kNone;

  // By axis, such as a pipeline's schedule. By default the config's own settings apply.
  struct Variant {
    std::string name;  // Each is empty, or begins or ends with the space that sets it off.
    std::string text;  // Fields of the axis's message.
  };
  std::array<Variant, kAxisNames.size()> variants;
};

}  // namespace tessera
