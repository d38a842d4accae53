#include "trainer/prepare/shared_folder.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {
namespace {

using FileSizes = std::map<std::string, int64_t>;

FileSizes SizesIn(const std::filesystem::path& folder) {
  FileSizes sizes;
  for (const auto& entry : ListFolder(folder).value_or(FolderEntries())) {
    std::error_code error;
    if (!entry.is_regular_file(error)) continue;
    sizes[entry.path().filename()] = static_cast<int64_t>(entry.file_size(error));
  }
  return sizes;
}

// Broadcasts the first rank's file. A rank with a `target` that is not empty writes it there.
absl::Status BroadcastFile(const Group& group, const std::filesystem::path& source, int64_t size,
                           const std::filesystem::path& target) {
  constexpr int64_t kChunkBytes = 1 << 24;
  const absl::StatusOr<InputFile> input =
      group.rank() == 0 ? InputFile::Open(source) : absl::NotFoundError("");
  absl::Status status = group.rank() == 0 ? input.status() : absl::OkStatus();
  std::optional<OutputFile> output;
  if (!target.empty()) output.emplace(target);
  for (const Range chunk : Chunks({0, size}, kChunkBytes)) {
    const at::Tensor bytes = at::empty({chunk.size()}, at::kByte);
    if (input.ok()) status.Update(input->Read(chunk.begin, chunk.size(), bytes.data_ptr()));
    group.Broadcast(bytes, 0);
    if (output) output->Append(BytesOf(bytes));
  }
  if (output) status.Update(output->Finish().status());
  return Agree(group, status);
}

}  // namespace

absl::StatusOr<std::filesystem::path> ShareFolder(World& world, const std::filesystem::path& folder,
                                                  const std::filesystem::path& cache) {
  if (world.num_hosts() == 1) return folder;
  const Group everyone = world.Everyone();
  const std::string listing =
      BroadcastText(everyone, world.rank() == 0 ? DumpJson(Json(SizesIn(folder))) : "", 0);
  const FileSizes sizes = Json::parse(listing);
  const std::filesystem::path copy =
      cache / "received" /
      absl::StrFormat(
          "%016x", ExtendHash(ExtendHash(kEmptyHash, BroadcastText(everyone, folder, 0)), listing));
  const bool sees = std::ranges::includes(SizesIn(folder), sizes);
  const std::vector<int> hosts = world.HostNumbers();
  const bool leads_host =
      std::ranges::find(hosts, hosts[world.rank()]) - hosts.begin() == world.rank();
  const bool receives = !sees && leads_host && SizesIn(copy) != sizes;
  const at::Tensor receivers = at::tensor(receives ? 1 : 0);
  everyone.AllReduce(receivers);
  if (receivers.item<int>() == 0) return sees ? folder : copy;

  // Hosts may share a cache, so each writes a folder of its own, and the first to finish wins.
  std::string partial = receives ? copy.string() + ".partial-XXXXXX" : "";
  std::error_code error;
  if (receives) std::filesystem::create_directories(copy.parent_path(), error);
  const bool failed = receives && mkdtemp(partial.data()) == nullptr;
  TESSERA_RETURN_IF_ERROR(
      Agree(everyone, failed ? BadInput(DescribeFileError("create", partial)) : absl::OkStatus()));
  const absl::Cleanup remove_partial = [&] { std::filesystem::remove_all(partial, error); };
  for (const auto& [name, size] : sizes) {
    TESSERA_RETURN_IF_ERROR(BroadcastFile(everyone, folder / name, size,
                                          receives ? std::filesystem::path(partial) / name : ""));
  }
  if (receives) std::filesystem::rename(partial, copy, error);
  const bool is_whole = !receives || SizesIn(copy) == sizes;
  TESSERA_RETURN_IF_ERROR(
      Agree(everyone, is_whole ? absl::OkStatus() : FileError("create", copy, error)));
  return sees ? folder : copy;
}

}  // namespace tessera
