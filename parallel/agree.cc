#include "parallel/agree.h"

#include <ATen/ATen.h>

#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/status.h"
#include "parallel/tree.h"

namespace tessera {
namespace {

at::Tensor BytesOf(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

// The texts of the members of a subtree travel together.
void SendTexts(const Group& group, std::span<const std::string> texts, int to) {
  std::vector<int64_t> sizes;
  for (const std::string& text : texts) sizes.push_back(std::ssize(text));
  std::string joined = absl::StrJoin(texts, "");
  group.Send(at::tensor(sizes), to);
  group.Send(BytesOf(joined), to);
}

void ReceiveTexts(const Group& group, int64_t count, int from, std::vector<std::string>& texts) {
  const at::Tensor sizes = at::zeros({count}, at::kLong);
  group.Receive(sizes, from);
  std::string joined(sizes.sum().item<int64_t>(), '\0');
  group.Receive(BytesOf(joined), from);
  for (size_t next = 0; const int64_t size : std::span(sizes.data_ptr<int64_t>(), count)) {
    texts.push_back(joined.substr(std::exchange(next, next + size), size));
  }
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
  const Tree tree{group.size()};
  std::vector<std::string> texts = {own};
  for (const int child : tree.ChildrenOf(group.rank())) {
    ReceiveTexts(group, tree.SubtreeOf(child).size(), child, texts);
  }
  if (group.rank() == 0) return texts;
  SendTexts(group, texts, Tree::ParentOf(group.rank()));
  return {};
}

std::string ScatterTexts(const Group& group, const std::vector<std::string>& texts) {
  const Tree tree{group.size()};
  const int self = group.rank();
  std::vector<std::string> received;
  if (self > 0) ReceiveTexts(group, tree.SubtreeOf(self).size(), Tree::ParentOf(self), received);
  const std::span<const std::string> below = self > 0 ? received : texts;
  TORCH_CHECK(std::ssize(below) == tree.SubtreeOf(self).size(), "Each rank needs a text");
  for (const int child : tree.ChildrenOf(self)) {
    SendTexts(group, below.subspan(child - self, tree.SubtreeOf(child).size()), child);
  }
  return below[0];
}

void ConnectToFirstRank(const Group& group) {
  if (group.rank() > 0) return group.Send(at::zeros({1}, at::kByte), 0);
  std::vector<Message> greetings;
  for (int rank = 1; rank < group.size(); ++rank)
    greetings.push_back({at::empty({1}, at::kByte), rank});
  group.Exchange({}, greetings);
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
