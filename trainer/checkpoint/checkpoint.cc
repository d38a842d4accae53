#include "trainer/checkpoint/checkpoint.h"

#include <ATen/ATen.h>

#include <sstream>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/directory.h"
#include "trainer/checkpoint/load.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Turns a read error into kUnavailable. An I/O failure does not show that the checkpoint is
// damaged, so Find must not skip the checkpoint for an older one.
absl::Status AsUnavailable(const absl::Status& status) {
  return status.ok() ? status : absl::UnavailableError(status.message());
}

bool IsMissing(const fs::path& path) {
  std::error_code error;
  return !fs::is_regular_file(path, error) &&
         (!error || error == std::errc::no_such_file_or_directory);
}

absl::StatusOr<absl::crc32c_t> ChecksumOf(const fs::path& path, int64_t size, Range part,
                                          bool is_first_rank) {
  const absl::StatusOr<InputFile> opened = InputFile::Open(path);
  if (!opened.ok()) {
    return is_first_rank && IsMissing(path) ? opened.status() : AsUnavailable(opened.status());
  }
  const InputFile& file = *opened;
  if (file.size() != size) {
    return BadInput(path.string(), " has ", file.size(), " bytes, but was saved with ", size, ".");
  }
  absl::crc32c_t checksum{0};
  std::string block;
  for (const Range chunk : Chunks(part, kChunkElements)) {
    block.resize(chunk.size());
    TESSERA_RETURN_IF_ERROR(AsUnavailable(file.Read(chunk.begin, chunk.size(), block.data())));
    checksum = absl::ExtendCrc32c(checksum, block);
  }
  return checksum;
}

// Checks every file against its CRC in the manifest. The files are treated as one concatenated byte
// string, and each of the first `readers` ranks checksums a slice of it. A collective.
absl::Status Verify(const Group& group, int readers, const Manifest& manifest) {
  int64_t total = 0;
  std::vector<Range> places;
  for (const auto& [name, file] : manifest.files) {
    places.push_back({total, total + file.bytes});
    total += file.bytes;
  }
  const auto part = [&](int rank, size_t file) {
    return ClipTo(SplitRange(total, readers, rank), places[file]);
  };
  std::string own;  // The index and the checksum of each file that this rank has a part of.
  absl::Status status;
  for (size_t i = 0; const auto& [name, file] : manifest.files) {
    if (status.ok() && (group.rank() == 0 || part(group.rank(), i).size() > 0)) {
      const auto checksum = ChecksumOf(manifest.stored.folder / name, file.bytes,
                                       part(group.rank(), i), group.rank() == 0);
      status = checksum.status();
      absl::StrAppend(&own, i, " ", static_cast<uint32_t>(checksum.value_or(absl::crc32c_t{0})),
                      " ");
    }
    ++i;
  }
  TESSERA_RETURN_IF_ERROR(Agree(group, status));
  std::vector<absl::crc32c_t> checksums(places.size(), absl::crc32c_t{0});
  for (int rank = 0; const std::string& text : GatherTexts(group, own)) {
    std::istringstream numbers(text);
    uint32_t checksum = 0;
    for (size_t i = 0; numbers >> i >> checksum;) {
      checksums[i] =
          absl::ConcatCrc32c(checksums[i], absl::crc32c_t(checksum), part(rank, i).size());
    }
    ++rank;
  }
  for (size_t i = 0; const auto& [name, file] : manifest.files) {
    if (group.rank() > 0 || checksums[i++] == file.crc32c) continue;
    status.Update(
        BadInput((manifest.stored.folder / name).string(), " does not match its checksum."));
  }
  return Agree(group, status);
}

// Returns the names of the checkpoint folders to try, in order, each followed by a NUL.
absl::StatusOr<std::string> Candidates(const fs::path& parent, std::optional<int64_t> step) {
  TESSERA_ASSIGN_OR_RETURN(const std::vector<CheckpointEntry> entries, ListCheckpoints(parent));
  std::string names;
  std::vector<int64_t> steps;
  for (const CheckpointEntry& entry : entries) {
    if (entry.set_aside) continue;
    if (entry.step) steps.insert(steps.begin(), *entry.step);
    if (!step || !entry.step || entry.step == step) names += entry.name + '\0';
  }
  if (!names.empty() || entries.empty()) return names;
  if (steps.empty()) {
    return BadInput(parent.string(), " has only checkpoints that were found damaged, such as ",
                    entries[0].name, ". To start over, use another folder.");
  }
  return BadInput(parent.string(), " has no checkpoint of step ", step.value(),
                  ". It has those of ", absl::StrJoin(steps, ", "), ".");
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const Group& group, const fs::path& folder,
                                            bool first_rank_reads) {
  Checkpoint checkpoint;
  if (group.rank() == 0) checkpoint.borrowed_ = LockAgainstPruning(folder);
  const auto read = [&]() -> absl::StatusOr<std::string> {
    const absl::StatusOr<std::string> text = Manifest::ReadText(folder);
    std::error_code error;
    const bool is_damage =
        IsMissing(folder / kManifestFile) ||
        (fs::file_size(folder / kManifestFile, error) > Manifest::kMaxBytes && !error);
    return text.ok() || is_damage ? text : AsUnavailable(text.status());
  };
  TESSERA_ASSIGN_OR_RETURN(const std::string text, FromFirstRank(group, read));
  TESSERA_ASSIGN_OR_RETURN(Manifest manifest, Manifest::Parse(text, folder));
  TESSERA_RETURN_IF_ERROR(Verify(group, first_rank_reads ? 1 : group.size(), manifest));
  checkpoint.group_ = group;
  checkpoint.first_rank_reads_ = first_rank_reads;
  checkpoint.notes_ = {manifest.step, manifest.counters};
  checkpoint.stored_ = std::move(manifest.stored);
  for (const auto& [name, file] : manifest.files) {
    if (!name.starts_with(kNotesPrefix)) continue;
    const absl::StatusOr<std::string> note =
        FromFirstRank(group, [&] { return ReadFileWhole(folder / name, file.bytes); });
    if (!note.ok()) return AsUnavailable(note.status());  // Its checksum has just been verified.
    checkpoint.notes_.files[name.substr(kNotesPrefix.size())] = *note;
  }
  return checkpoint;
}

absl::StatusOr<std::optional<Checkpoint>> Checkpoint::Find(const Group& group,
                                                           const fs::path& parent,
                                                           bool first_rank_reads,
                                                           std::optional<int64_t> step) {
  TESSERA_ASSIGN_OR_RETURN(const std::string names,
                           FromFirstRank(group, [&] { return Candidates(parent, step); }));
  std::vector<DamagedCheckpoint> damaged;
  std::string list;
  for (const std::string_view name : absl::StrSplit(names, absl::ByChar('\0'), absl::SkipEmpty())) {
    absl::StatusOr<Checkpoint> checkpoint = Open(group, parent / name, first_rank_reads);
    if (checkpoint.ok()) {
      checkpoint->passed_over_ = std::move(damaged);
      return *std::move(checkpoint);
    }
    if (absl::IsUnimplemented(checkpoint.status())) return BadInput(checkpoint.status().message());
    if (absl::IsUnavailable(checkpoint.status())) {
      return BadInput(
          checkpoint.status().message(), "\nTo go back to an earlier checkpoint, move ",
          (parent / name).string(),
          " away. Ranks that share no file system must let the first one read for all.");
    }
    const auto is_gone = [&] {
      std::error_code error;
      return std::string(fs::exists(parent / name, error) || error ? "" : "gone");
    };
    // The run that owns the checkpoint has pruned it since the listing, so a newer one exists.
    if (!FromFirstRank(group, is_gone).value().empty()) {
      return Find(group, parent, first_rank_reads, step);
    }
    damaged.push_back({parent / name, std::string(checkpoint.status().message())});
    absl::StrAppend(&list, "\n  ", damaged.back().damage);
  }
  if (damaged.empty()) return std::nullopt;
  if (step)
    return BadInput(parent.string(), " has no good checkpoint of step ", *step, ":",
                    std::string_view(list));
  return BadInput(
      "Every checkpoint in ", parent.string(), " is damaged:", std::string_view(list),
      "\nNothing was changed. Restore one from a backup, or start over in another folder.");
}

absl::Status Checkpoint::Load(const Shards& state, const TensorRules& rules) const {
  return LoadShards(group_, stored_, state, {.rules = rules, .first_rank_reads = first_rank_reads_})
      .status();
}

}  // namespace tessera
