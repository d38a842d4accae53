#include "trainer/job/reference_margins.h"

#include <ATen/ATen.h>

#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "autograd/ops/launch.h"
#include "base/hash.h"
#include "models/layers/dpo.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/job/trainable.h"

namespace tessera {
namespace {

// As checkpoints store it, in little-endian.
struct StoredMargin {
  uint64_t hash;
  double margin;
};

void AppendMargin(std::string& bytes, const StoredMargin& entry) {
  bytes.append(reinterpret_cast<const char*>(&entry), sizeof entry);
}

struct PlacedPair {
  int64_t place;  // Its flat index in [batch, sequence / 2].
  uint64_t hash;  // Of its tokens and targets. Checkpoints store it, so it must never change.
};

std::vector<PlacedPair> PairsOf(const Batch& batch) {
  const at::Tensor indices = PairIndices(batch).contiguous();
  const at::Tensor has_pair = HasPair(batch).contiguous();
  const at::Tensor tokens = at::stack({batch.at("tokens"), batch.at("targets")}, 2).contiguous();
  const int64_t places = has_pair.size(1);
  std::vector<PlacedPair> pairs;
  for (int64_t i = 0; i < indices.numel(); ++i) {
    const int64_t index = indices.data_ptr<int64_t>()[i];
    const int64_t place = i / indices.size(1) * places + index;
    if (index >= places || !has_pair.data_ptr<bool>()[place]) continue;
    if (pairs.empty() || pairs.back().place != place) pairs.push_back({place, kEmptyHash});
    pairs.back().hash = ExtendHash(
        pairs.back().hash,
        {reinterpret_cast<const char*>(tokens.data_ptr<int64_t>() + 2 * i), 2 * sizeof(int64_t)});
  }
  return pairs;
}

at::Tensor NoMargins(const Batch& batch) {
  const at::Tensor& tokens = batch.at("tokens");
  return at::zeros({tokens.size(0), tokens.size(1) / 2}, at::kDouble);
}

}  // namespace

ReferenceMargins::ReferenceMargins(Group everyone, const std::string& stored)
    : everyone_(std::move(everyone)) {
  if (!stored.empty()) AddBytes(stored);
}

absl::Status ReferenceMargins::Add(Runner& runner, Loader& loader, const OnProgress& on_progress) {
  std::string own;
  const int64_t size = loader.source().size();
  for (int64_t position = 0; position < size; position += loader.batch_size()) {
    if (on_progress) TESSERA_RETURN_IF_ERROR(on_progress(position, size));
    TESSERA_ASSIGN_OR_RETURN(const std::vector<MicroBatch> batches,
                             loader.Read(position, size, /*step=*/0));
    const Tensors predictions = runner.Predict(batches);
    for (size_t i = 0; i < batches.size(); ++i) {
      if (!predictions[i].defined()) continue;
      const at::Tensor margins = predictions[i].cpu().contiguous();
      for (const auto& [place, hash] : PairsOf(batches[i].tensors)) {
        AppendMargin(own, {hash, margins.data_ptr<double>()[place]});
      }
    }
  }
  AddBytes(absl::StrJoin(GatherTexts(everyone_, own), ""));
  AddBytes(BroadcastText(everyone_, ToBytes(), 0));
  return absl::OkStatus();
}

absl::Status ReferenceMargins::Attach(Runner& runner, std::vector<MicroBatch>& batches) const {
  Tensors margins(batches.size());
  absl::Status found;
  if (runner.engine().device().is_meta()) {
    ops::NoteAssumption("The forward of DPO's reference model is left out.");
  } else if (margins_) {
    for (size_t i = 0; i < batches.size(); ++i) {
      const absl::StatusOr<at::Tensor> known = LookUp(batches[i].tensors);
      found.Update(known.status());
      margins[i] = known.value_or(at::Tensor());
    }
    TESSERA_RETURN_IF_ERROR(Agree(everyone_, found));
  } else {
    UseAdapters(runner.model(), false);
    const absl::Cleanup restore = [&] { UseAdapters(runner.model(), true); };
    margins = runner.Predict(batches);
  }
  // Only the last pipeline stage has a prediction, and only it needs one.
  for (size_t i = 0; i < batches.size(); ++i) {
    Batch& batch = batches[i].tensors;
    batch.emplace(kReferenceMargins, margins[i].defined() ? margins[i] : NoMargins(batch));
  }
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> ReferenceMargins::LookUp(const Batch& batch) const {
  at::Tensor margins = NoMargins(batch);
  for (const auto& [place, hash] : PairsOf(batch)) {
    const auto known = margins_.value().find(hash);
    if (known == margins_.value().end()) {
      return BadInput(
          "The data has a pair that it did not have when the run started, and DPO's reference "
          "model "
          "is gone. Use the run's own data.validation_files.");
    }
    margins.data_ptr<double>()[place] = known->second;
  }
  return margins;
}

std::string ReferenceMargins::ToBytes() const {
  std::string bytes;
  if (!margins_) return bytes;
  for (const auto& [hash, margin] : *margins_) AppendMargin(bytes, {hash, margin});
  return bytes;
}

void ReferenceMargins::AddBytes(const std::string& bytes) {
  if (!margins_) margins_.emplace();
  for (size_t at = 0; at + sizeof(StoredMargin) <= bytes.size(); at += sizeof(StoredMargin)) {
    StoredMargin entry{};
    std::memcpy(&entry, &bytes[at], sizeof entry);
    margins_->emplace(entry.hash, entry.margin);
  }
}

}  // namespace tessera
