#include "trainer/report/out_folder.h"

#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "parallel/status.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

absl::Status FolderError(const fs::path& folder, const std::error_code& error) {
  return BadInput("Cannot create the folder ", folder.string(), ": ", error.message(),
                  ". Choose another with --out.");
}

}  // namespace

absl::StatusOr<std::string> CreateFirstFree(const std::function<std::string(int)>& name) {
  for (int number = 1;; ++number) {
    std::error_code error;
    if (fs::create_directories(name(number), error)) return name(number);
    if (error) return FolderError(name(number), error);
  }
}

fs::path CheckpointsIn(const fs::path& folder) { return folder / "checkpoints"; }

absl::StatusOr<std::string> NewOutFolder() {
  const std::string stem =
      absl::FormatTime("runs/%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
  return CreateFirstFree(
      [&](int number) { return number == 1 ? stem : absl::StrCat(stem, "-", number); });
}

absl::Status CreateFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? FolderError(folder, error) : absl::OkStatus();
}

}  // namespace tessera
