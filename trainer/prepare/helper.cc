#include "trainer/prepare/helper.h"

#include <ATen/ATen.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <ostream>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/hash.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/job/stop_request.h"
#include "trainer/prepare/helper_files.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

absl::Status WriteText(const fs::path& file, std::string_view text) {
  return WriteFileWhole(file, [&](std::ostream& stream) { stream << text; });
}

// Returns the command that runs `script`, after unpacking the helpers if they are not in the cache.
absl::StatusOr<std::vector<std::string>> CommandFor(const std::string& script) {
  uint64_t hash = kEmptyHash;
  for (const auto& [name, text] : HelperFiles()) hash = ExtendHash(ExtendHash(hash, name), text);
  const fs::path folder = CacheFolder() / "helpers" / absl::StrFormat("%016x", hash);
  std::error_code error;
  fs::create_directories(folder, error);
  absl::Status status = FileError("create the folder", folder, error);
  for (const auto& [name, text] : HelperFiles()) {
    if (status.ok() && !Exists(folder / name)) status = WriteText(folder / name, text);
  }
  if (!status.ok()) return BadInput(status.message(), " Name another cache in TESSERA_CACHE.");
  return std::vector<std::string>{"bash", folder / "with_python.sh", script};
}

std::vector<char*> ArgumentsOf(std::vector<std::string>& command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  return arguments;
}

// One running request, and the temporary folder of its files.
class HelperCall {
 public:
  HelperCall() = default;
  HelperCall(const HelperCall&) = delete;
  HelperCall& operator=(const HelperCall&) = delete;

  ~HelperCall() {
    if (process_ > 0) {
      kill(process_, SIGTERM);
      waitpid(process_, nullptr, 0);
    }
    std::error_code error;
    if (!folder_.empty()) fs::remove_all(folder_, error);
  }

  absl::Status Start(Json request, const SideFiles& tokenizer) {
    TESSERA_ASSIGN_OR_RETURN(std::vector<std::string> command, CommandFor("for_trainer.py"));
    std::string name = CacheFolder() / "helpers" / "request-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) return BadInput(DescribeFileError("create", name));
    folder_ = name;
    if (!tokenizer.empty()) {
      request["tokenizer"] = folder_ / "tokenizer";
      TESSERA_RETURN_IF_ERROR(WriteModelFolder(folder_ / "tokenizer", {}, at::kFloat, tokenizer));
    }
    TESSERA_RETURN_IF_ERROR(WriteText(folder_ / "request.json", DumpJson(request)));
    command.insert(command.end(), {folder_ / "request.json", folder_ / "reply.json"});
    errno = posix_spawnp(&process_, "bash", nullptr, nullptr, ArgumentsOf(command).data(), environ);
    return errno == 0 ? absl::OkStatus() : BadInput(DescribeFileError("run", "bash"));
  }

  bool IsRunning() {
    if (process_ > 0 && waitpid(process_, &status_, WNOHANG) != 0) process_ = 0;
    return process_ > 0;
  }

  absl::StatusOr<std::string> Reply() const {
    const bool is_bad_input = WIFEXITED(status_) && WEXITSTATUS(status_) == 2;
    const absl::StatusOr<Json> reply = ReadJsonObject(folder_ / "reply.json");
    if (reply.ok() && !reply->contains("error")) return DumpJson(*reply);
    return absl::Status(
        is_bad_input ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kUnavailable,
        reply.ok() ? reply->at("error").get<std::string>()
                   : "The helper that downloads and tokenizes has failed.");
  }

 private:
  fs::path folder_;
  pid_t process_ = 0;
  int status_ = 0;
};

}  // namespace

absl::StatusOr<Json> AskHelper(const Group& group, const Json& request,
                               const SideFiles& tokenizer) {
  HelperCall call;
  TESSERA_RETURN_IF_ERROR(
      Agree(group, group.rank() == 0 ? call.Start(request, tokenizer) : absl::OkStatus()));
  for (bool runs = true; runs;) {
    if (group.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const at::Tensor news = at::tensor(
        {call.IsRunning() ? 1 : 0, PendingStop(std::nullopt) == StopRequest::kSignal ? 1 : 0});
    group.AllReduce(news, ReduceOp::kMax);
    if (news[1].item<bool>()) {
      return absl::CancelledError("Stopped by a signal. To go on, run the same command.");
    }
    runs = news[0].item<bool>();
  }
  TESSERA_ASSIGN_OR_RETURN(const std::string reply,
                           FromFirstRank(group, [&] { return call.Reply(); }));
  return Json::parse(reply);
}

absl::Status ExecTokenize(std::span<const std::string> arguments) {
  TESSERA_ASSIGN_OR_RETURN(std::vector<std::string> command, CommandFor("main.py"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  execvp("bash", ArgumentsOf(command).data());
  return BadInput(DescribeFileError("run", "bash"));
}

}  // namespace tessera
