#include "trainer/families/structure_prediction.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "models/alphafold/features.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/data/protein/predicted_files.h"
#include "trainer/families/protein_data.h"
#include "trainer/report/out_folder.h"
#include "trainer/report/pictures.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// For weights that come with no `data.alignments`, as DeepMind runs its published models.
constexpr int64_t kPublishedSequences = 512;
constexpr int64_t kPublishedExtraSequences = 5120;
constexpr int64_t kMaxResidues = 1 << 14;

// One protein to predict.
struct Task {
  fs::path Beside(const char* suffix) const { return fs::path(file).replace_extension(suffix); }

  std::string name;
  std::function<absl::StatusOr<Protein>()> read;
  fs::path file;
};

fs::path WithoutGzip(const fs::path& file) {
  return absl::EqualsIgnoreCase(file.extension().string(), ".gz") ? file.stem() : file.filename();
}

bool IsAlignmentFile(const fs::path& file) {
  constexpr auto kSuffixes = std::to_array<std::string_view>(
      {".a3m", ".a2m", ".afa", ".fa", ".fas", ".fasta", ".sto", ".stk", ".stockholm", ".aln",
       ".faa", ".mfa", ".clustal", ".clw"});
  return std::ranges::count(kSuffixes,
                            absl::AsciiStrToLower(WithoutGzip(file).extension().string())) > 0;
}

// OpenFold and DeepMind keep these beside the alignments. They list templates, and have no query.
bool IsOfTemplateHits(const fs::path& file) {
  return WithoutGzip(file) == "hmm_output.sto" || WithoutGzip(file) == "pdb_hits.sto";
}

std::string NameOfFile(const fs::path& file) {
  return IsAlignmentFile(file) ? WithoutGzip(file).stem() : file.filename();
}

// Sorted, and without hidden entries.
absl::StatusOr<std::vector<fs::path>> VisibleIn(const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(const FolderEntries entries, ListFolder(folder));
  std::vector<fs::path> paths;
  for (const fs::directory_entry& entry : entries) {
    if (!entry.path().filename().string().starts_with('.')) paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

Task OfAlignments(std::string name, std::vector<std::string> files, const ReadOptions& options) {
  return {std::move(name), [files = std::move(files), options]() -> absl::StatusOr<Protein> {
            TESSERA_ASSIGN_OR_RETURN(Alignment alignment, ReadMerged(files, options));
            return Protein{std::move(alignment)};
          }};
}

// Each alignment is a protein, and so is each subfolder, whose alignments are merged.
absl::StatusOr<std::vector<Task>> TasksInFolder(const PredictRequest& request,
                                                const ReadOptions& options) {
  const fs::path folder = request.input;
  std::vector<Task> tasks;
  TESSERA_ASSIGN_OR_RETURN(const std::vector<fs::path> entries, VisibleIn(folder));
  for (const fs::path& entry : entries) {
    const fs::path deepminds = entry / "msas";
    TESSERA_ASSIGN_OR_RETURN(std::vector<fs::path> files,
                             VisibleIn(Exists(deepminds) ? deepminds : entry));
    if (files.empty()) files = {entry};
    std::erase_if(files, std::not_fn(IsAlignmentFile));
    std::erase_if(files, IsOfTemplateHits);
    if (files.empty()) {
      request.say(absl::StrCat(entry.string(),
                               ": skipped, as it is not named like an alignment, and holds none"));
      continue;
    }
    tasks.push_back(OfAlignments(NameOfFile(entry), {files.begin(), files.end()}, options));
  }
  if (!tasks.empty()) return tasks;
  return BadInput(folder.string(), " has no alignment, such as NAME.a3m, NAME.fasta or NAME.sto.");
}

absl::StatusOr<std::vector<Task>> TasksOf(const PredictRequest& request,
                                          const AlphaFoldOptions& model) {
  ReadOptions options = ReadOptionsFor(*request.data, model);
  options.is_for_prediction = true;
  if (std::error_code error; fs::is_directory(request.input, error))
    return TasksInFolder(request, options);
  TESSERA_ASSIGN_OR_RETURN(const Proteins proteins, OpenProteins({request.input}, options));
  std::vector<Task> tasks;
  tasks.reserve(proteins.readers.size());
  for (size_t i = 0; i < proteins.readers.size(); ++i) {
    tasks.push_back({NameOfFile(proteins.names[i]), proteins.readers[i]});
  }
  return tasks;
}

// Names each task's file, and checks that writing it would lose nothing.
absl::Status PlaceFiles(const fs::path& to, std::vector<Task>& tasks) {
  const fs::path pattern = IsStructureFile(to) ? to : to / "*.cif";
  if (std::error_code error;
      !IsStructureFile(to) && to.has_extension() && !fs::is_directory(to, error)) {
    return BadInput("--to is ", to.string(), ", but must end with .cif or .pdb, or be a folder.");
  }
  std::map<fs::path, const Task*> taken;
  for (Task& task : tasks) {
    task.file = absl::StrReplaceAll(pattern.string(), {{"*", task.name}});
    if (const auto [other, is_new] = taken.emplace(task.file, &task); !is_new) {
      return other->second->name == task.name
                 ? BadInput("--input has two proteins named ", task.name, ".")
                 : BadInput("--input has ", tasks.size(),
                            " proteins, so --to must be a folder, or have a * for their names.");
    }
    TESSERA_RETURN_IF_ERROR(CheckMayWrite(task.file));
    TESSERA_RETURN_IF_ERROR(CheckMayWrite(task.Beside("pae.json")));
    if (const fs::path picture = task.Beside("pae.png"); Exists(picture) && !IsPicture(picture)) {
      return BadInput(picture.string(),
                      " exists, and is no picture of Tessera's. It is not replaced.");
    }
  }
  for (const Task& task : tasks) {
    if (task.file.has_parent_path()) TESSERA_RETURN_IF_ERROR(CreateFolder(task.file.parent_path()));
  }
  return absl::OkStatus();
}

// The whole protein, with no padding but for the one row that an empty extra MSA needs.
Batch BatchOf(const Protein& protein, const AlphaFoldOptions& model,
              const PredictRequest& request) {
  config::Data data = *request.data;
  config::Alignments& alignments = *data.mutable_alignments();
  const int64_t rows = std::ssize(protein.alignment);
  alignments.set_sequences(
      std::min(rows, alignments.has_sequences() ? alignments.sequences() : kPublishedSequences));
  alignments.set_extra_sequences(std::clamp<int64_t>(
      rows - alignments.sequences(), 1,
      alignments.has_extra_sequences() ? alignments.extra_sequences() : kPublishedExtraSequences));
  data.set_sequence_length(std::ssize(protein.alignment[0].residues));
  SampleOptions options = SampleOptionsFor(data, model, std::ssize(protein.templates));
  options.seed = request.seed;
  options.alphafold.value().has_targets = false;
  Batch batch = BlankBatch(1, options);
  FillSample(protein, /*position=*/0, options, SampleOf(batch, 0));
  return batch;
}

absl::Status WritePrediction(const Task& task, const Protein& protein, const at::Tensor& packed,
                             const PredictRequest& request) {
  if (!packed.isfinite().all().item<bool>()) return BadInput("Its prediction is not finite.");
  const std::string& query = protein.alignment[0].residues;
  const PredictedStructure structure = PredictedStructure::Unpack(packed);
  TESSERA_RETURN_IF_ERROR(WriteStructure(task.file, query, structure));
  std::string line = absl::StrFormat(
      "%s: %d residues, %d sequences, %d templates, pLDDT %.1f", task.file.string(), query.size(),
      protein.alignment.size(),
      std::min(std::ssize(protein.templates), request.data->alignments().max_templates()),
      structure.plddt.mean().item<double>());
  if (structure.aligned_error.defined()) {
    TESSERA_RETURN_IF_ERROR(WriteAlignedError(task.Beside("pae.json"), structure));
    TESSERA_RETURN_IF_ERROR(
        WritePicture(task.Beside("pae.png"), structure.aligned_error / kMaxAlignedError));
    absl::StrAppendFormat(&line, ", pTM %.2f", structure.tm_score.item<double>());
  } else {  // Those of an earlier prediction would pass for this one's.
    std::error_code ignored;
    for (const char* const suffix : {"pae.json", "pae.png"})
      fs::remove(task.Beside(suffix), ignored);
  }
  request.say(line);
  return absl::OkStatus();
}

absl::Status PredictOne(const Task& task, const AlphaFoldOptions& model,
                        const PredictRequest& request) {
  const absl::StatusOr<Protein> protein = task.read();
  TESSERA_RETURN_IF_ERROR(Agree(request.everyone, protein.status()));
  if (protein->is_skipped) return absl::OkStatus();
  if (const int64_t length = std::ssize(protein->alignment[0].residues); length > kMaxResidues) {
    return BadInput("It has ", length, " residues, and the limit is ", kMaxResidues, ".");
  }
  const at::Tensor packed = request.run(BatchOf(*protein, model, request));
  return Agree(request.everyone, request.everyone.rank() == 0
                                     ? WritePrediction(task, *protein, packed[0], request)
                                     : absl::OkStatus());
}

}  // namespace

absl::Status PredictStructures(const AlphaFoldOptions& options, const PredictRequest& request) {
  TESSERA_RETURN_IF_ERROR(CheckProteinData(*request.data, /*is_for_alphafold=*/true));
  const Group& everyone = request.everyone;
  absl::StatusOr<std::vector<Task>> tasks = TasksOf(request, options);
  TESSERA_RETURN_IF_ERROR(Agree(everyone, tasks.status()));
  TESSERA_RETURN_IF_ERROR(
      CheckSameOnAll(everyone, {{"the proteins of --input", absl::StrCat(tasks->size())}}));
  TESSERA_RETURN_IF_ERROR(
      Agree(everyone, everyone.rank() == 0 ? PlaceFiles(request.to, *tasks) : absl::OkStatus()));
  int64_t failures = 0;
  for (const Task& task : *tasks) {
    const absl::Status status = PredictOne(task, options, request);
    if (status.ok()) continue;
    if (tasks->size() == 1) return BadInput(task.name, ": ", status.message());
    request.say(absl::StrCat(task.name, ": ", status.message()));
    ++failures;
  }
  if (failures == 0) return absl::OkStatus();
  return BadInput(failures, " of ", tasks->size(),
                  " proteins were not predicted. The lines above say why.");
}

}  // namespace tessera
