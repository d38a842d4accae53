#include "parallel/agree.h"

#include <ATen/ATen.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {
namespace {

at::Tensor BytesOf(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

void SendText(const Group& group, std::string text, int to) {
  group.Send(at::tensor(std::ssize(text)), to);
  group.Send(BytesOf(text), to);
}

std::string ReceiveText(const Group& group, int from) {
  const at::Tensor size = at::zeros({1}, at::kLong);
  group.Receive(size, from);
  std::string text(size.item<int64_t>(), '\0');
  group.Receive(BytesOf(text), from);
  return text;
}

}  // namespace

std::string BroadcastText(const Group& group, std::string text, int root) {
  const at::Tensor size = at::tensor(std::ssize(text));
  group.Broadcast(size, root);
  text.resize(size.item<int64_t>());
  group.Broadcast(BytesOf(text), root);
  return text;
}

std::vector<std::string> GatherTexts(const Group& group, const std::string& own) {
  if (group.rank() > 0) {
    SendText(group, own, 0);
    return {};
  }
  std::vector<std::string> texts = {own};
  for (int rank = 1; rank < group.size(); ++rank) texts.push_back(ReceiveText(group, rank));
  return texts;
}

std::string ScatterTexts(const Group& group, const std::vector<std::string>& texts) {
  if (group.rank() > 0) return ReceiveText(group, 0);
  for (int rank = 1; rank < group.size(); ++rank) SendText(group, texts.at(rank), rank);
  return texts.at(0);
}

std::map<std::string, at::Tensor> MergeTensors(const Group& group,
                                               std::map<std::string, at::Tensor> own) {
  if (group.size() == 1) return own;
  std::map<std::string, at::Tensor> merged;
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [name, tensor] : own) {
    list.push_back({name, tensor.sizes().vec(), tensor.scalar_type()});
  }
  for (int root = 0; root < group.size(); ++root) {
    for (const nlohmann::json& item :
         nlohmann::json::parse(BroadcastText(group, list.dump(), root))) {
      const at::Tensor tensor =
          root == group.rank()
              ? own[item[0]]
              : at::empty(item[1].get<std::vector<int64_t>>(), item[2].get<at::ScalarType>());
      group.Broadcast(tensor, root);
      merged.emplace(item[0], tensor);
    }
  }
  return merged;
}

absl::Status Agree(const Group& group, const absl::Status& own) {
  // Each failed rank offers size - rank, so the maximum identifies the lowest failed rank.
  const at::Tensor from_it_on = at::tensor(own.ok() ? 0 : group.size() - group.rank());
  group.AllReduce(from_it_on, ReduceOp::kMax);
  const int rank = group.size() - from_it_on.item<int>();
  if (rank == group.size()) return absl::OkStatus();
  const at::Tensor code = at::tensor(own.raw_code());
  group.Broadcast(code, rank);
  const std::string message = BroadcastText(group, std::string(own.message()), rank);
  return {static_cast<absl::StatusCode>(code.item<int>()),
          rank == 0 ? message : absl::StrCat(message, " (On rank ", rank, ".)")};
}

absl::StatusOr<std::string> FromFirstRank(
    const Group& group, const std::function<absl::StatusOr<std::string>()>& make) {
  absl::StatusOr<std::string> text = group.rank() == 0 ? make() : std::string();
  TESSERA_RETURN_IF_ERROR(Agree(group, text.status()));
  return BroadcastText(group, *std::move(text), 0);
}

absl::Status CheckSameOnAll(const Group& everyone,
                            const std::map<std::string, std::string>& facts) {
  nlohmann::json own = nlohmann::json::object();
  for (const auto& [name, value] : facts) {
    own[name] = absl::CEscape(value);  // The value may not be UTF-8, which JSON requires.
  }
  const nlohmann::json first = nlohmann::json::parse(BroadcastText(everyone, own.dump(), 0));
  nlohmann::json both = first;
  both.update(own);
  for (const auto& [name, unused] : both.items()) {
    const std::string here = own.value(name, "not set");
    const std::string there = first.value(name, "not set");
    if (here == there) continue;
    return Agree(everyone, BadInput("The ranks differ: ", name, " is ", there, " on rank 0, but ",
                                    here, " on another."));
  }
  return Agree(everyone, absl::OkStatus());
}

}  // namespace tessera
