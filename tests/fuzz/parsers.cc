#include "tests/fuzz/parsers.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <type_traits>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "models/evoformer/features.h"
#include "parallel/host_list.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/peft_folder.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/data/protein/alignment.h"
#include "trainer/data/protein/proteins.h"
#include "trainer/data/protein/structure.h"
#include "trainer/data/tokens/open_files.h"
#include "trainer/data/tokens/token_source.h"
#include "trainer/families/hugging_face/config_file.h"

namespace tessera {
namespace {

using Seeds = std::vector<std::string>;

// Between the files of one input.
constexpr std::string_view kNext = "<next>";

// A file whose part is empty or missing does not exist.
void WriteFiles(std::string_view input, std::initializer_list<const char*> names) {
  std::vector<std::string_view> parts = absl::StrSplit(input, kNext);
  parts.resize(names.size());
  for (size_t i = 0; const char* const name : names) {
    std::filesystem::remove(name);
    if (const std::string_view part = parts[i++]; !part.empty())
      std::ofstream(name, std::ios::binary) << part;
  }
}

template <typename Result>
bool Accepts(const absl::StatusOr<Result>& result) {
  TORCH_CHECK(
      result.ok() || (!absl::IsInternal(result.status()) && !result.status().message().empty()),
      "A refusal must say why: ", result.status().ToString());
  return result.ok();
}

template <typename Number>
std::string Bytes(std::initializer_list<std::type_identity_t<Number>> numbers) {
  return {reinterpret_cast<const char*>(numbers.begin()), numbers.size() * sizeof(Number)};
}

std::string Numpy(std::string_view type, int count, std::string_view values) {
  const std::string header =
      absl::StrFormat("{'descr': '%s', 'fortran_order': False, 'shape': (%d,), }\n", type, count);
  return absl::StrCat("\x93NUMPY", Bytes<uint8_t>({1, 0}),
                      Bytes<uint16_t>({static_cast<uint16_t>(header.size())}), header, values);
}

Seeds TokenSeeds() {
  const std::string tokens = Bytes<uint16_t>({300, 1, 2, 999, 4, 500, 6, 7});
  const std::string index =
      absl::StrCat("MMIDIDX", Bytes<uint8_t>({0, 0}), Bytes<int64_t>({1}), "\x08",
                   Bytes<int64_t>({2, 3}), Bytes<int32_t>({3, 5}), Bytes<int64_t>({0, 6, 0, 1, 2}));
  std::string llm_c = Bytes<int32_t>({20240520, 1, 8});
  llm_c.resize(1024);
  std::string raw;  // Enough of them to tell their type.
  for (int i = 0; i < 512; ++i) raw += Bytes<uint16_t>({static_cast<uint16_t>(i * 37 % 1000)});
  return {raw, llm_c + tokens, absl::StrCat(tokens, kNext, index),
          absl::StrCat(Numpy("<u2", 8, tokens), kNext, kNext,
                       Numpy("|b1", 8, Bytes<uint8_t>({0, 1, 1, 0, 1, 1, 1, 1})), kNext,
                       Numpy("<i8", 3, Bytes<int64_t>({0, 3, 8})))};
}

bool CheckTokens(std::string_view input) {
  constexpr int64_t kVocabulary = 1000;
  WriteFiles(input, {"t.bin", "t.idx", "t.mask.npy", "t.starts.npy"});
  const auto files = OpenTokenFiles({"t.bin"}, {.vocab_size = kVocabulary});
  if (!Accepts(files)) return false;
  const TokenArray& all = files->at(0).tokens;
  TORCH_CHECK(all.size() >= 0 && std::cmp_less_equal(all.ByteOffsetOf(all.size()),
                                                     std::filesystem::file_size("t.bin")));
  for (const bool pack : {false, true}) {
    const auto source = MakeTokenSource(
        *files, {.sequence_length = 3,
                 .shuffle_seed = 1,
                 .vocab_size = kVocabulary,
                 .pack = pack,
                 .long_examples = pack ? LongExamples::kSplit : LongExamples::kRefuse});
    if (!Accepts(source) || (*source)->size() == 0) continue;
    const absl::StatusOr<Batch> batch =
        (*source)->Read({0, std::min<int64_t>((*source)->size() + 1, 20)});
    if (!Accepts(batch)) continue;
    TORCH_CHECK(batch->at("tokens").min().item<int64_t>() >= 0);
    for (const char* const name : {"tokens", "targets"})
      TORCH_CHECK(batch->at(name).max().item<int64_t>() < kVocabulary);
  }
  return true;
}

Seeds SafetensorsSeeds() {
  const std::string file =
      SafetensorsHeader(
          {{"a", at::kFloat, {2, 3}}, {"b", at::kBFloat16, {}}, {"c", at::kByte, {0, 4}}}) +
      std::string(26, 'x');
  return {file, absl::StrCat(kNext, R"({"weight_map": {"a": "part", "b": "part"}})", kNext, file)};
}

bool CheckSafetensors(std::string_view input) {
  WriteFiles(input, {kWeightsFile, kWeightsIndex, "part"});
  const absl::StatusOr<StoredTensors> stored = OpenSafetensors(".");
  if (!Accepts(stored)) return false;
  for (const auto& [name, tensor] : stored->tensors) {
    TORCH_CHECK(tensor.pieces.at(0).file == kWeightsFile || tensor.pieces.at(0).file == "part");
    const Region whole = Region::Whole(tensor.shape);
    TORCH_CHECK(stored->Read(name, whole).value().numel() == whole.size());
  }
  return true;
}

// An input lacks the checksum of a manifest, which no mutation would get right.
Seeds ManifestSeeds() {
  return {
      R"({"format":"tessera-checkpoint","version":1,"name":"n","step":3,"counters":{"position":8},
      "files":{"part":{"bytes":64,"crc32c":7}},"tensors":{"w":{"dtype":"F32","shape":[2,4],"renamed_from":"v","pieces":[
      {"file":"part","offset":8,"box":[[0,2],[0,1]],"elements":[0,2]},
      {"file":"part","offset":16,"box":[[0,2],[1,4]],"elements":[0,4]},
      {"file":"part","offset":32,"box":[[0,2],[1,4]],"elements":[4,6]}]}})"};
}

bool CheckManifest(std::string_view input) {
  const auto checksum = static_cast<uint32_t>(absl::ComputeCrc32c(input));
  const auto manifest =
      Manifest::Parse(absl::StrFormat("%s,\"crc32c\":\"%08x\"}\n", input, checksum), ".");
  if (!Accepts(manifest)) return false;
  TORCH_CHECK(Manifest::Parse(manifest->ToText(), ".").value().ToText() == manifest->ToText());
  for (const auto& [name, summary] : manifest->files)
    TORCH_CHECK(std::filesystem::path(name).filename() == name && name != "..");
  WriteFiles(std::string(64, '\1'), {"part"});
  for (const auto& [name, tensor] : manifest->stored.tensors) {
    const Region whole = Region::Whole(tensor.shape);
    if (whole.size() > 64) continue;
    // Every element comes from the file.
    const absl::StatusOr<at::Tensor> values = manifest->stored.Read(name, whole);
    TORCH_CHECK(!Accepts(values) ||
                BytesOf(*values).find_first_not_of('\1') == std::string_view::npos);
  }
  return true;
}

Seeds AlignmentSeeds() {
  const std::string a3m = "#4\t1\n>query\nAC\nDE\n>other\nAkk-DB\n";
  const std::string stockholm =
      "# STOCKHOLM 1.0\n#=GS q DE x\nq AC.\nr -Ck\n#=GC RF xx.\n\nq DE\nr XE\n//\n";
  return {a3m, stockholm, ">q\nA-CD*\n>r\nAKC-\n", "CLUSTAL W\n\nq A-C 2\nr AKC 3\n  * *\n",
          absl::StrCat(R"({"name": "x", "alignments": ["a", "b"], "skip": false})", "\n", kNext,
                       a3m, kNext, stockholm)};
}

// Alignments, and the manifests that list them.
bool CheckAlignment(std::string_view input) {
  WriteFiles(input, {"first", "a", "b"});
  const absl::StatusOr<Proteins> proteins = OpenProteins({"first"});
  if (!Accepts(proteins)) return false;
  for (const auto& read : proteins->readers) {
    const absl::StatusOr<Protein> protein = read();
    if (!Accepts(protein)) continue;
    const size_t columns = protein->alignment.at(0).residues.size();
    for (const auto& [residues, insertions] : protein->alignment) {
      TORCH_CHECK(columns > 0 && residues.size() == columns);
      TORCH_CHECK(insertions.empty() || insertions.back().column < columns);
      TORCH_CHECK(
          std::ranges::all_of(residues, [](uint8_t x) { return x < kResidueLetters.size(); }));
    }
  }
  return true;
}

constexpr const char* kQuery = "ACDEFG";

Seeds StructureSeeds() {
  std::string pdb = "SEQRES   1 A    6  ALA CYS ASP GLU PHE GLY\n";
  std::string cif = "data_x\nloop_\n";
  for (const char* const column :
       {"id", "type_symbol", "label_atom_id", "label_alt_id", "label_comp_id", "label_asym_id",
        "label_seq_id", "auth_seq_id", "Cartn_x", "Cartn_y", "Cartn_z"}) {
    absl::StrAppend(&cif, "_atom_site.", column, "\n");
  }
  for (int residue = 1, atom = 0;
       const char *const kind : {"ALA", "CYX", "ASP", "GLU", "PHE", "GLY"}) {
    for (const std::string name : {"N", "CA", "C"}) {
      const double x = 1.3 * ++atom;
      absl::StrAppendFormat(&pdb, "ATOM  %5d  %-3s %s A%4d    %8.3f   0.000   0.000  1.00  0.00\n",
                            atom, name, kind, residue, x);
      absl::StrAppendFormat(&cif, "%d %c %s . %s A %d %d %g 0 0\n", atom, name[0], name, kind,
                            residue, residue, x);
    }
    ++residue;
  }
  return {pdb, absl::StrCat(cif, kNext, "AC-dEFG")};
}

// gemmi parses the file. What is ours is the matching of its residues to the query's. A template's
// row of an alignment may follow the file.
bool CheckStructure(std::string_view input) {
  WriteFiles(input, {"structure"});
  const std::pair<std::string_view, std::string> parts = absl::StrSplit(input, kNext);
  std::string query = kQuery;
  for (char& letter : query) letter = static_cast<char>(kResidueLetters.find(letter));
  bool accepts = true;
  for (const absl::StatusOr<Chain>& chain : {ReadChain({"structure"}, query, {.all_atoms = true}),
                                             ReadTemplate({"structure"}, query, parts.second)}) {
    accepts &= Accepts(chain);
    if (!chain.ok()) continue;
    TORCH_CHECK(chain->residues.size() == query.size() &&
                chain->atoms.size(0) == std::ssize(query));
    TORCH_CHECK(!chain->atoms.isinf().any().item<bool>());
  }
  return accepts;
}

Seeds ModelConfigSeeds() {
  Seeds seeds;
  for (const Family& family : AllFamilies()) {
    Json json = Json::parse(family.defaults);
    json["model_type"] = family.model_type;
    seeds.push_back(DumpJson(json));
  }
  for (const char* const rope : {R"("yarn", "beta_fast": 32, "mscale": 1)",
                                 R"("llama3", "low_freq_factor": 1, "high_freq_factor": 4)",
                                 R"("longrope", "short_factor": [1, 2], "long_factor": [3, 4])"}) {
    seeds.push_back(absl::StrCat(
        R"({"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2,)",
        R"( "rope_scaling": {"factor": 4, "original_max_position_embeddings": 8, "rope_type": )",
        rope, "}}"));
  }
  return seeds;
}

// Hugging Face's config.json.
bool CheckModelConfig(std::string_view input) {
  const absl::StatusOr<Json> json = ParseJsonObject(input, "config.json");
  if (!Accepts(json)) return false;
  const absl::StatusOr<FamilyModel> model = ReadConfig(*json, "");
  if (!Accepts(model)) return false;
  const absl::StatusOr<LlamaOptions> options = model->options.Resolve(/*tensor_degree=*/1);
  if (!Accepts(options)) return false;
  const LlamaOptions last = options->ForLayer(options->layers - 1);
  TORCH_CHECK(last.dim > 0 && last.heads > 0 && HeadDim(last) > 0);
  return true;
}

Seeds AdapterSeeds() {
  const std::string layer = "base_model.model.q";
  return {absl::StrCat(
      R"({"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_rslora": true, "alpha_pattern": {"q": 3}})",
      kNext,
      SafetensorsHeader(
          {{layer + kAdapterA, at::kFloat, {1, 3}}, {layer + kAdapterB, at::kFloat, {2, 1}}}),
      Bytes<float>({1, 2, 3, 4, 5}))};
}

// PEFT's folder.
bool CheckAdapter(std::string_view input) {
  WriteFiles(input, {"adapter_config.json", "adapter_model.safetensors"});
  const absl::StatusOr<Adapter> adapter = ReadPeftFolder(".", {}, /*rank=*/0, /*alpha=*/0);
  if (!Accepts(adapter)) return false;
  TORCH_CHECK(adapter->rank > 0 && adapter->alpha > 0 && std::isfinite(adapter->alpha));
  for (const auto& [name, tensor] : adapter->factors.tensors) {
    TORCH_CHECK(tensor.shape.at(name.ends_with(kAdapterA) ? 0 : 1) == adapter->rank);
  }
  return true;
}

Seeds HostListSeeds() { return {"gpu[01-04,7],rack[1-2]n[8-9],login", "a.b-c_d"}; }

bool CheckHostList(std::string_view input) {
  const absl::StatusOr<std::string> first = FirstOfHostList(input);
  if (!Accepts(first)) return false;
  TORCH_CHECK(!first->empty() && first->find_first_of("[], /") == std::string::npos);
  TORCH_CHECK(FirstOfHostList(*first) == first &&
              FirstOfHostList(absl::StrCat(input, ",z[1-2]")) == first);
  return true;
}

}  // namespace

const std::vector<Parser>& Parsers() {
  static const std::vector<Parser> parsers = {{"tokens", TokenSeeds, CheckTokens},
                                              {"safetensors", SafetensorsSeeds, CheckSafetensors},
                                              {"manifest", ManifestSeeds, CheckManifest},
                                              {"alignment", AlignmentSeeds, CheckAlignment},
                                              {"structure", StructureSeeds, CheckStructure},
                                              {"model_config", ModelConfigSeeds, CheckModelConfig},
                                              {"adapter", AdapterSeeds, CheckAdapter},
                                              {"host_list", HostListSeeds, CheckHostList}};
  return parsers;
}

}  // namespace tessera
