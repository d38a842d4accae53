// The stored weights that a run's frozen parameters came from, pinned by their content. A LoRA
// run's checkpoints leave them out, and an export takes them from there, as the run holds them only
// in the compute dtype.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kBaseNote = "base.json";

struct Base {
  static absl::StatusOr<Base> Parse(const std::string& text, const std::string& file);
  std::string ToText() const;

  // A sentence that says how to get the weights back.
  std::string HowToRestore() const;

  std::string path;  // Absolute.
  // If the weights came from the Hugging Face Hub, their id and commit.
  std::string hub_id;
  std::string revision;
  std::string checksum;
  bool is_left_out = false;  // Of the checkpoints.
};

// A checksum of the tensors' names, dtypes, shapes and values, however they are divided into files.
// A collective, in which the ranks share the reading unless `first_rank_reads`.
absl::StatusOr<std::string> ChecksumOf(const Group& group, const StoredTensors& stored,
                                       bool first_rank_reads);

}  // namespace tessera
