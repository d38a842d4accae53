#include "parallel/backend.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tessera {
namespace {

std::string Elements(const at::Tensor& tensor) {
  return absl::StrCat(tensor.numel(), " ", c10::toString(tensor.scalar_type()));
}

const char* Name(ReduceOp op) {
  if (op == ReduceOp::kSum) return "sum";
  return op == ReduceOp::kMax ? "max" : "min";
}

}  // namespace

std::string Call::ToString() const {
  switch (kind) {
    case Kind::kAllReduce:
      return absl::StrCat("all-reduce (", Name(op), ") of ", Elements(output));
    case Kind::kAllGather:
      return absl::StrCat("all-gather of ", Elements(output), ", first block ", output_blocks[0]);
    case Kind::kReduceScatter:
      return absl::StrCat("reduce-scatter of ", Elements(input), ", first block ", input_blocks[0]);
    case Kind::kAllToAll:
      return absl::StrCat("all-to-all of ", c10::toString(input.scalar_type()));
    case Kind::kBroadcast:
      return absl::StrCat("broadcast of ", Elements(output), " from member ", root);
    case Kind::kExchange: {
      std::vector<std::string> parts;
      parts.reserve(sends.size() + receives.size());
      for (const auto& [tensor, peer] : sends) {
        parts.push_back(absl::StrCat("send of ", Elements(tensor), " to member ", peer));
      }
      for (const auto& [tensor, peer] : receives) {
        parts.push_back(absl::StrCat("receive of ", Elements(tensor), " from member ", peer));
      }
      return absl::StrJoin(parts, ", ");
    }
    case Kind::kBarrier:
      break;
  }
  return "barrier";
}

int64_t Call::bytes() const {
  const at::Tensor& whole =
      kind == Kind::kReduceScatter || kind == Kind::kAllToAll ? input : output;
  size_t sum = whole.defined() ? whole.nbytes() : 0;
  for (const Message& message : sends) sum += message.tensor.nbytes();
  for (const Message& message : receives) sum += message.tensor.nbytes();
  return static_cast<int64_t>(sum);
}

double WallSeconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void Call::ForEachTensor(const std::function<void(at::Tensor&, bool is_output)>& visit) {
  if (input.defined()) visit(input, false);
  if (output.defined()) visit(output, true);
  for (Message& message : sends) visit(message.tensor, false);
  for (Message& message : receives) visit(message.tensor, true);
}

at::Tensor AsBytes(const at::Tensor& flat) {
  // A tensor of one element or none counts as contiguous whatever its stride.
  return flat.as_strided({flat.numel()}, {1}).view(at::kByte);
}

std::string Membership::Fingerprint() const {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, which is the same in every process.
  for (const int rank : ranks) hash = (hash ^ static_cast<uint64_t>(rank)) * 0x100000001b3;
  return absl::StrCat(ranks.front(), "-", ranks.back(), "-", size(), "-", absl::Hex(hash));
}

std::string DescribeRanks(std::span<const int> ranks) {
  if (ranks.size() <= 16) return absl::StrJoin(ranks, ", ");
  return absl::StrCat(absl::StrJoin(ranks.first(3), ", "), " ... ", ranks.back(), ", ",
                      ranks.size(), " in all");
}

std::string Describe(const Call& call, const Membership& membership) {
  std::string text = absl::StrCat(call.ToString(), " on group \"",
                                  call.group.empty() ? membership.name : call.group, "\" (ranks ",
                                  DescribeRanks(membership.ranks), "), call ", call.number);
  if (call.shape) absl::StrAppend(&text, ", of shape [", absl::StrJoin(*call.shape, ", "), "]");
  if (!call.caller.empty()) absl::StrAppend(&text, ", in ", call.caller);
  return text;
}

std::optional<std::string> FailureOf(const Call& call, const Membership& membership,
                                     const std::function<void()>& action) {
  std::string cause;
  try {
    action();
    return std::nullopt;
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  // Gloo's messages begin with a source path from the machine that built it. Drop that path.
  if (const size_t end = cause.find("] "); cause.starts_with("[/") && end != std::string::npos) {
    cause.erase(0, end + 2);
  }
  return absl::StrCat("The ", Describe(call, membership), ", failed: ", cause);
}

}  // namespace tessera
