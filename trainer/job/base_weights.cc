#include "trainer/job/base_weights.h"

#include <ATen/ATen.h>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/format.h"
#include "base/hash.h"
#include "base/json.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

// Checkpoints store the sum of these, so it must never change.
absl::StatusOr<uint64_t> HashOfTensor(const StoredTensors& stored, const std::string& name) {
  const StoredTensor& tensor = stored.tensors.at(name);
  const Region whole = Region::Whole(tensor.shape);
  absl::crc32c_t crc{0};
  for (const Range chunk : Chunks(whole.elements, kChunkElements)) {
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, stored.Read(name, whole.Slice(chunk)));
    crc = absl::ExtendCrc32c(crc, BytesOf(values));
  }
  return ExtendHash(kEmptyHash, absl::StrCat(static_cast<uint32_t>(crc), " ",
                                             SafetensorsName(tensor.dtype).value_or(""), " ",
                                             absl::StrJoin(tensor.shape, ","), " ", name));
}

}  // namespace

absl::StatusOr<Base> Base::Parse(const std::string& text, const std::string& file) {
  TESSERA_ASSIGN_OR_RETURN(Json json, ParseJsonObject(text, file));
  const auto field = [&](const char* key) {
    return json[key].is_string() ? json[key].get<std::string>() : "";
  };
  return Base{field("path"), field("hub_id"), field("revision"), field("checksum"),
              json["left_out"] == true};
}

std::string Base::ToText() const {
  const Json json = {{"path", path},         {"hub_id", hub_id},        {"revision", revision},
                     {"checksum", checksum}, {"left_out", is_left_out}, {"help", HowToRestore()}};
  return DumpJson(json) + "\n";
}

std::string Base::HowToRestore() const {
  return absl::StrCat(hub_id.empty()
                          ? "Put the same weights at " + path + ", or"
                          : "Get the weights with `hf download " + ShellWord(hub_id) +
                                " --revision " + ShellWord(revision) + " --local-dir FOLDER`, and",
                      " name their folder with --set='model { pretrained: \"FOLDER\" }'.");
}

absl::StatusOr<std::string> ChecksumOf(const Group& group, const StoredTensors& stored,
                                       bool first_rank_reads) {
  uint64_t sum = 0;
  absl::Status read;
  for (int64_t turn = 0; const auto& [name, tensor] : stored.tensors) {
    if ((first_rank_reads ? 0 : turn++ % group.size()) != group.rank()) continue;
    const absl::StatusOr<uint64_t> hash = HashOfTensor(stored, name);
    read.Update(hash.status());
    sum += hash.value_or(0);
  }
  TESSERA_RETURN_IF_ERROR(Agree(group, read));
  // In halves, as a signed sum must not overflow.
  const at::Tensor halves =
      at::tensor({static_cast<int64_t>(sum >> 32), static_cast<int64_t>(sum & 0xffffffff)});
  group.AllReduce(halves);
  const auto half = [&](int i) { return static_cast<uint64_t>(halves[i].item<int64_t>()); };
  return absl::StrFormat("%016x", (half(0) << 32) + half(1));
}

}  // namespace tessera
