#include "trainer/agree.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

namespace tessera {

std::string BroadcastText(const Group& group, std::string text, int root) {
  const at::Tensor size = at::tensor(std::ssize(text));
  group.Broadcast(size, root);
  text.resize(size.item<int64_t>());
  group.Broadcast(at::from_blob(text.data(), {std::ssize(text)}, at::kByte), root);
  return text;
}

absl::Status Agree(const Group& group, const absl::Status& own) {
  const at::Tensor codes = group.AllGather(at::tensor(own.raw_code()), 0, group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto code = static_cast<absl::StatusCode>(codes.data_ptr<int>()[rank]);
    if (code == absl::StatusCode::kOk) continue;
    const std::string message = BroadcastText(group, std::string(own.message()), rank);
    return {code, rank == 0 ? message : absl::StrCat(message, " (On rank ", rank, ".)")};
  }
  return absl::OkStatus();
}

}  // namespace tessera
