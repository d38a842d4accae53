#include "trainer/job/best_checkpoints.h"

#include <algorithm>
#include <ostream>
#include <system_error>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

constexpr const char* kBestSuffix = ".best";

}  // namespace

std::vector<BestCheckpoint> ListBest(const std::filesystem::path& directory) {
  std::vector<BestCheckpoint> best;
  for (const std::filesystem::path& file : ListFolder(directory).value_or(FolderEntries())) {
    BestCheckpoint checkpoint{0, directory / file.stem()};
    if (file.extension() == kBestSuffix && Manifest::IsIn(checkpoint.folder) &&
        absl::SimpleAtod(ReadStart(file).value_or(""), &checkpoint.loss)) {
      best.push_back(checkpoint);
    }
  }
  std::ranges::sort(best, {},
                    [](const BestCheckpoint& one) { return std::tuple(one.loss, one.folder); });
  return best;
}

absl::Status MarkBest(const BestCheckpoint& checkpoint, int64_t count) {
  TESSERA_RETURN_IF_ERROR(WriteFileWhole(
      checkpoint.folder.string() + kBestSuffix,
      [&](std::ostream& stream) { stream << absl::StrFormat("%.17g\n", checkpoint.loss); }));
  const std::vector<BestCheckpoint> best = ListBest(checkpoint.folder.parent_path());
  for (int64_t i = count; i < std::ssize(best); ++i) {
    std::error_code error;
    std::filesystem::remove(best[i].folder.string() + kBestSuffix, error);
  }
  return absl::OkStatus();
}

}  // namespace tessera
