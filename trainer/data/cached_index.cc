#include "trainer/data/cached_index.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/heartbeat.h"
#include "parallel/status.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A smaller file is read about as fast as its index.
constexpr int64_t kMinFileBytes = 1 << 16;
// A process may have only so many mappings, so a smaller index is copied.
constexpr int64_t kMinMappedValues = 1 << 11;

// The file has the values and then their number, which shows that it is complete. Returns an
// undefined tensor if there is no such file.
at::Tensor Load(const fs::path& path) {
  std::error_code error;
  const auto count = static_cast<int64_t>(fs::file_size(path, error) / sizeof(int64_t)) - 1;
  if (error || count < 1 || access(path.c_str(), R_OK) != 0) return {};
  const at::Tensor all = at::from_file(path.string(), /*shared=*/false, count + 1, at::kLong);
  if (all[count].item<int64_t>() != count) return {};
  const at::Tensor values = all.narrow(0, 0, count);
  return count < kMinMappedValues ? values.clone() : values;
}

void Store(const fs::path& path, const std::vector<int64_t>& values) {
  std::ignore = WriteFileWhole(path, [&](std::ostream& stream) {
    const int64_t count = std::ssize(values);
    stream.write(reinterpret_cast<const char*>(values.data()), count * int64_t{sizeof count});
    stream.write(reinterpret_cast<const char*>(&count), sizeof count);
  });
}

}  // namespace

absl::StatusOr<CachedIndex> CachedIndex::Of(
    const DataFile& file, std::string_view kind,
    const std::function<absl::StatusOr<std::vector<int64_t>>()>& build) {
  CachedIndex index;
  std::error_code error;
  const fs::path source = file.size() < kMinFileBytes ? "" : fs::canonical(file.name(), error);
  if (source.empty()) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> values, build());
    index.values_ = at::tensor(values);
    return index;
  }
  // A copy that keeps the name, size and time of another file still differs in its ends.
  TESSERA_ASSIGN_OR_RETURN(const std::string head, file.ReadHead(1024));
  TESSERA_ASSIGN_OR_RETURN(const std::string tail, file.Read({file.size() - 1024, file.size()}));
  const std::string key =
      absl::StrCat(source.string(), "\n", file.size(), " ", file.time(), " ", kind, head, tail);
  const fs::path path =
      CacheFolder() / "indexes" / absl::StrFormat("%016x", ExtendHash(kEmptyHash, key));
  index.values_ = Load(path);
  if (index.values_.defined()) return index;

  // The ranks that share the cache wait for the one that builds. Without locks, each builds.
  fs::create_directories(path.parent_path(), error);
  const int lock = open((path.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const absl::Cleanup unlock = [lock] { close(lock); };
  for (bool builds = false; !builds;) {
    builds = flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
    if (!builds) {
      // All that wait go on together.
      const LongWait for_the_builder;
      flock(lock, LOCK_SH);
      flock(lock, LOCK_UN);
    }
    index.values_ = Load(path);
    if (index.values_.defined()) return index;
  }
  TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> values, build());
  Store(path, values);
  index.values_ = Load(path);
  if (!index.values_.defined()) index.values_ = at::tensor(values);
  return index;
}

}  // namespace tessera
