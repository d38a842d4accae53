#include "trainer/checkpoint/tensor_files.h"

#include <ATen/ATen.h>

#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"

namespace tessera {
namespace {

at::Tensor AsStored(const at::Tensor& values, Range part, at::ScalarType dtype) {
  return values.slice(0, part.begin, part.end).to(at::kCPU, dtype).contiguous();
}

// A whole tensor keeps its name and shape. A part of a tensor is stored flat, as NAME@INDEX.
std::vector<SafetensorsEntry> EntriesOf(const ShardList& pieces) {
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, region, dtype, shard] : pieces) {
    if (region == Region::Whole(region.whole_shape())) {
      entries.push_back({name, dtype, region.whole_shape()});
    } else {
      entries.push_back({absl::StrCat(name, "@", entries.size()), dtype, {region.size()}});
    }
  }
  return entries;
}

absl::StatusOr<FileSummary> WritePieces(const std::filesystem::path& path, const ShardList& pieces,
                                        const std::vector<at::Tensor>& values) {
  if (pieces.empty()) return FileSummary();
  OutputFile file(path);
  file.Append(SafetensorsHeader(EntriesOf(pieces)));
  for (size_t i = 0; i < pieces.size(); ++i) {
    for (const Range chunk : Chunks({0, values[i].numel()}, kChunkElements)) {
      file.Append(BytesOf(AsStored(values[i], chunk, pieces[i].dtype)));
    }
  }
  return file.Finish();
}

// Adds a file and its pieces to the manifest. The pieces are the file's last bytes, so their
// offsets follow from its size.
void Record(const std::string& file, FileSummary summary, const ShardList& pieces,
            Manifest& manifest) {
  const std::vector<SafetensorsEntry> entries = EntriesOf(pieces);
  int64_t offset = summary.bytes;
  for (const SafetensorsEntry& entry : entries) offset -= entry.bytes();
  for (size_t i = 0; i < pieces.size(); ++i) {
    manifest.stored.tensors[pieces[i].name].pieces.push_back({file, offset, pieces[i].region});
    offset += entries[i].bytes();
  }
  manifest.files[file] = summary;
}

void RecordShapes(const WritePlan& plan, Manifest& manifest) {
  for (const auto& [name, dtype, shape] : plan.tensors) {
    manifest.stored.tensors[name] = {dtype, shape};
  }
  for (const auto& [name, old] : plan.renamed_from) {
    manifest.stored.tensors[name].renamed_from = old;
  }
}

// Splits a whole tensor into chunks, as ranges of flat indices.
std::vector<Range> ChunksOf(const std::vector<int64_t>& shape) {
  return Chunks(Region::Whole(shape).elements, kChunkElements);
}

// Returns the piece's values that fall in `chunk` of the whole tensor. They are viewed as bytes,
// which every communication backend can send.
at::Tensor InChunk(const ShardMetadata& piece, const at::Tensor& values, Range chunk) {
  return AsStored(values, ClipTo(piece.region.Within(chunk).elements, piece.region.elements),
                  piece.dtype)
      .view(at::kByte);
}

// Sends this rank's pieces to the first rank, in the order in which Assemble receives them.
void SendPieces(const Group& group, const ShardList& pieces,
                const std::vector<at::Tensor>& values) {
  for (size_t first = 0, end = 0; first < pieces.size(); first = end) {
    while (end < pieces.size() && pieces[end].name == pieces[first].name) ++end;
    for (const Range chunk : ChunksOf(pieces[first].region.whole_shape())) {
      for (size_t i = first; i < end; ++i) {
        if (pieces[i].region.Within(chunk).size() > 0) {
          group.Send(InChunk(pieces[i], values[i], chunk), 0);
        }
      }
    }
  }
}

// For each piece of a tensor: its rank, and its index among that rank's pieces.
using Places = std::vector<std::pair<int, size_t>>;

void Assemble(const Group& group, const WritePlan& plan, const std::vector<at::Tensor>& values,
              const Places& places, Range chunk, const at::Tensor& target) {
  const int64_t width = target.element_size();
  for (const auto& [rank, i] : places) {
    const Region part = plan.by_rank[rank][i].region.Within(chunk);
    if (part.size() == 0) continue;
    const at::Tensor bytes = rank == 0 ? InChunk(plan.own[i], values[i], chunk)
                                       : at::empty({part.size() * width}, at::kByte);
    if (rank > 0) group.Receive(bytes, rank);
    const char* next = BytesOf(bytes).data();
    part.box.ForEachRun(part.elements, [&](Range run) {
      std::memcpy(static_cast<char*>(target.data_ptr()) + (run.begin - chunk.begin) * width, next,
                  run.size() * width);
      next += run.size() * width;
    });
  }
}

absl::Status WriteWholeTensors(const Group& group, const WritePlan& plan,
                               const std::vector<at::Tensor>& values, Manifest& manifest) {
  std::map<std::string, Places> places;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (size_t i = 0; const ShardMetadata& piece : plan.by_rank[rank]) {
      places[piece.name].emplace_back(rank, i++);
    }
  }
  OutputFile file(manifest.stored.folder / kWholeTensorsFile);
  file.Append(SafetensorsHeader(plan.tensors));
  ShardList wholes;
  for (const SafetensorsEntry& tensor : plan.tensors) {
    wholes.push_back({tensor.name, Region::Whole(tensor.shape), tensor.dtype});
    for (const Range chunk : ChunksOf(tensor.shape)) {
      const at::Tensor whole = at::empty({chunk.size()}, tensor.dtype);
      Assemble(group, plan, values, places[tensor.name], chunk, whole);
      file.Append(BytesOf(whole));
    }
  }
  TESSERA_ASSIGN_OR_RETURN(const FileSummary summary, file.Finish());
  RecordShapes(plan, manifest);
  Record(kWholeTensorsFile, summary, wholes, manifest);
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteFileForEachRank(const Group& group, const WritePlan& plan,
                                  const std::vector<at::Tensor>& values, Manifest& manifest) {
  const absl::StatusOr<FileSummary> own =
      WritePieces(manifest.stored.folder / RankFile(group.rank()), plan.own, values);
  TESSERA_RETURN_IF_ERROR(Agree(group, own.status()));
  const at::Tensor summaries =
      group.AllGather(at::tensor({own->bytes, int64_t{static_cast<uint32_t>(own->crc32c)}}), 0,
                      int64_t{2} * group.size());
  const auto* const numbers = summaries.data_ptr<int64_t>();
  RecordShapes(plan, manifest);
  for (size_t rank = 0; rank < plan.by_rank.size(); ++rank) {
    if (plan.by_rank[rank].empty()) continue;
    Record(RankFile(rank), {numbers[2 * rank], absl::crc32c_t(numbers[2 * rank + 1])},
           plan.by_rank[rank], manifest);
  }
  return absl::OkStatus();
}

absl::Status WriteOneFile(const Group& group, const WritePlan& plan,
                          const std::vector<at::Tensor>& values, Manifest& manifest) {
  if (group.rank() == 0) return Agree(group, WriteWholeTensors(group, plan, values, manifest));
  SendPieces(group, plan.own, values);
  return Agree(group, absl::OkStatus());
}

}  // namespace tessera
