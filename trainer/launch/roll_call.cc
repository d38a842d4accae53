#include "trainer/launch/roll_call.h"

#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "parallel/backend.h"

namespace tessera {
namespace {

constexpr const char* kWaiting = "waiting in ";
constexpr int kMostLines = 12;

}  // namespace

std::string AnswerToRollCall(const CallHistory* history) {
  if (history == nullptr) return "still joining the job";
  if (const std::optional<std::string> call = history->Awaited()) return kWaiting + *call;
  const std::string newest = history->Newest();
  return newest.empty() ? "not yet at the first collective"
                        : "never arrived, and busy since " + newest;
}

std::string DescribeRollCall(const std::vector<std::string>& answers) {
  std::map<std::pair<bool, std::string>, std::vector<int>> ranks_by_answer;
  for (int rank = 0; const std::string& answer : answers) {
    ranks_by_answer[{answer.starts_with(kWaiting), answer}].push_back(rank++);
  }
  std::string text;
  for (int lines = 0; const auto& [key, ranks] : ranks_by_answer) {
    if (lines++ == kMostLines) return text + "  And others.\n";
    absl::StrAppend(&text, ranks.size() == 1 ? "  Rank " : "  Ranks ", DescribeRanks(ranks), ": ",
                    key.second.empty() ? "no answer, so ended, stopped or cut off" : key.second,
                    ".\n");
  }
  return text;
}

}  // namespace tessera
