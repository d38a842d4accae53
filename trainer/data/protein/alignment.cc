#include "trainer/data/protein/alignment.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"
#include "trainer/data/lines.h"

namespace tessera {
namespace {

struct GrowingRow {
  // A column where the query has a gap is none of the result's.
  void Add(uint8_t residue, bool query_has_gap) {
    ++width;
    if (query_has_gap) {
      dropped += residue != kGap ? 1 : 0;
      return;
    }
    if (dropped > 0) {
      row.insertions.push_back(
          {static_cast<uint32_t>(row.residues.size()), std::exchange(dropped, 0)});
    }
    row.residues.push_back(static_cast<char>(residue));
  }

  absl::Status CheckWidth(const GrowingRow& query) const {
    if (query.row.residues.empty()) return query.last.Error("The query has no residues.");
    if (width == query.width) return absl::OkStatus();
    return last.Error("This sequence has ", width, " columns, but the query has ", query.width,
                      ". The sequences must be aligned, and each protein needs a file of its own.");
  }

  AlignedRow row;
  size_t width = 0;  // The columns in the file.
  uint32_t dropped = 0;
  Line last;  // The row's last line, for errors. Its text is not kept.
};

absl::Status UnknownSymbol(const Line& line, char symbol) {
  return line.Error("'", absl::CHexEscape({&symbol, 1}), "' is no residue and no gap.");
}

// Aligned FASTA is A3M with no lower case, and usually with gaps in the query.
class A3mReader {
 public:
  explicit A3mReader(const ReadOptions& options)
      : keeps_query_gaps_(options.version < 2), is_for_prediction_(options.is_for_prediction) {}

  absl::Status Add(const Line& line) {
    if (line.text.starts_with('#')) {
      return IsOfComplex(line.text)
                 ? line.Error("This is the alignment of a complex, and not of one chain.")
                 : absl::OkStatus();
    }
    if (line.text.starts_with('>')) {
      TESSERA_RETURN_IF_ERROR(EndRecord());
      in_annotation_ = IsAnnotation(line.text);
      if (in_annotation_) return absl::OkStatus();
      record_ = {.last = {line.file, line.number}};
      if (query_) record_->row.residues.reserve(query_->row.residues.size());
      return absl::OkStatus();
    }
    if (in_annotation_) return absl::OkStatus();
    if (!record_) {
      return line.Error(
          "An A3M file begins with >, as FASTA does, a Stockholm file with # STOCKHOLM, a Clustal "
          "file with CLUSTAL, and a manifest, which also names structures, with {.");
    }
    return AddResidues(line, *record_);
  }

  absl::StatusOr<Alignment> Finish() {
    TESSERA_RETURN_IF_ERROR(EndRecord());
    return std::move(rows_);
  }

 private:
  absl::Status AddResidues(const Line& line, GrowingRow& record) {
    // Some programs write FASTA in lower case, which would leave an A3M query with no residues.
    if (!query_ && record.width == 0 && record.dropped == 0 && !keeps_query_gaps_) {
      ignores_case_ = std::ranges::none_of(line.text, absl::ascii_isupper);
    }
    record.last.number = line.number;
    // A * at the end stands for the stop codon.
    for (const char symbol : absl::StripSuffix(line.text, "*")) {
      if (const auto residue = ResidueOf(ignores_case_ ? absl::ascii_toupper(symbol) : symbol)) {
        if (!query_) query_gaps_.push_back(residue == kGap && !keeps_query_gaps_);
        record.Add(*residue, record.width < query_gaps_.size() && query_gaps_[record.width]);
      } else if (absl::ascii_islower(symbol)) {
        if (!query_ && is_for_prediction_) {
          return line.Error(
              "The query has lower case, which in an alignment marks residues to leave out. Write "
              "those to fold in upper case, and remove the others.");
        }
        ++record.dropped;
      } else if (symbol != '.' &&
                 !absl::ascii_isblank(symbol)) {  // A dot pads another row's insertion.
        return UnknownSymbol(line, symbol);
      }
    }
    return absl::OkStatus();
  }

  // ColabFold begins a complex with the chains' lengths and copy counts, as in "#73,50<tab>1,1".
  // The alignment for copies of one chain, as in "#73<tab>2", is good to train on.
  bool IsOfComplex(std::string_view comment) const {
    return comment.find_first_not_of("#0123456789,\t") == std::string_view::npos &&
           absl::StrContains(comment, '\t') &&
           (absl::StrContains(comment, ',') || (is_for_prediction_ && !comment.ends_with("\t1")));
  }

  // HH-suite stores secondary structure and the like as if they were sequences.
  static bool IsAnnotation(std::string_view header) {
    constexpr auto kNames = std::to_array<std::string_view>(
        {">ss_pred", ">ss_conf", ">ss_dssp", ">sa_dssp", ">aa_dssp", ">aa_pred"});
    return std::ranges::any_of(kNames,
                               [&](std::string_view name) { return header.starts_with(name); });
  }

  absl::Status EndRecord() {
    std::optional<GrowingRow> record = std::exchange(record_, {});
    if (!record) return absl::OkStatus();
    if (!query_) query_ = record;
    TESSERA_RETURN_IF_ERROR(record->CheckWidth(*query_));
    rows_.push_back(std::move(record->row));
    return absl::OkStatus();
  }

  bool keeps_query_gaps_;
  bool is_for_prediction_;
  Alignment rows_;
  std::optional<GrowingRow> query_;
  std::vector<bool> query_gaps_;  // By the file's column.
  std::optional<GrowingRow> record_;
  bool ignores_case_ = false;
  bool in_annotation_ = false;
};

// Reads Stockholm or Clustal block by block, so the columns where the query has a gap are never
// kept in memory.
class BlockReader {
 public:
  explicit BlockReader(bool is_clustal) : is_clustal_(is_clustal) {}

  absl::Status Add(const Line& line) {
    last_ = {line.file, line.number};
    // Clustal marks the conserved columns in a line that has no name.
    if (line.text.starts_with('#') || (is_clustal_ && absl::ascii_isblank(line.text[0]))) {
      return absl::OkStatus();
    }
    if (ended_) {
      return line.Error("A second alignment follows the //. Put each into a file of its own.");
    }
    ended_ = line.text == "//";
    if (ended_) return absl::OkStatus();
    const std::vector<std::string_view> fields =
        absl::StrSplit(line.text, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    // Clustal may add the number of residues so far.
    if (fields.size() != 2 && (!is_clustal_ || fields.size() != 3)) {
      return line.Error("A ", is_clustal_ ? "Clustal" : "Stockholm",
                        " line has a name and a piece of its sequence.");
    }
    const size_t place = places_.try_emplace(fields[0], rows_.size()).first->second;
    if (line.number != std::exchange(next_in_block_, line.number + 1)) block_start_ = line.number;
    if (place == rows_.size()) {
      rows_.emplace_back();
    } else if (is_clustal_ && rows_[place].last.number >= block_start_) {
      return line.Error("This block has a second sequence named ", fields[0],
                        ". Give each a name of its own, which Clustal does not cut short.");
    }
    if (place == 0) query_piece_ = fields[1];
    rows_[place].last = last_;
    return AddPiece(line, fields[1], rows_[place]);
  }

  absl::StatusOr<Alignment> Finish() {
    if (!ended_ && !is_clustal_)
      return last_.Error("The file ends without //, so it may be cut short.");
    // A row may lack a block in which the query has only gaps.
    for (GrowingRow& row : rows_) {
      row.width = row.row.residues.size();
      TESSERA_RETURN_IF_ERROR(row.CheckWidth(rows_[0]));
    }
    Alignment alignment;
    for (GrowingRow& row : rows_) {
      alignment.emplace_back(std::move(row.row)).residues.shrink_to_fit();
    }
    return alignment;
  }

 private:
  static bool IsGap(char symbol) { return absl::StrContains("-._~", symbol); }

  absl::Status AddPiece(const Line& line, std::string_view piece, GrowingRow& row) const {
    if (piece.size() != query_piece_.size()) {
      return line.Error("This piece is ", piece.size(), " wide, but the query's is ",
                        query_piece_.size(), ".");
    }
    for (size_t i = 0; i < piece.size(); ++i) {
      const std::optional<uint8_t> residue =
          IsGap(piece[i]) ? kGap : ResidueOf(absl::ascii_toupper(piece[i]));
      if (!residue) return UnknownSymbol(line, piece[i]);
      row.Add(*residue, IsGap(query_piece_[i]));
    }
    return absl::OkStatus();
  }

  bool is_clustal_;
  std::vector<GrowingRow> rows_;
  absl::flat_hash_map<std::string, size_t> places_;
  std::string query_piece_;
  int64_t block_start_ = 0;    // The number of the block's first line.
  int64_t next_in_block_ = 0;  // The number of a line that would continue the block.
  bool ended_ = false;
  Line last_;
};

// MUSCLE and ProbCons write Clustal's format under a heading of their own.
bool IsClustalHeading(std::string_view line) {
  return line.starts_with("CLUSTAL") || (!line.starts_with('>') && !line.starts_with('#') &&
                                         absl::StrContains(line, "multiple sequence alignment"));
}

}  // namespace

std::vector<uint32_t> AlignedRow::Deletions() const {
  std::vector<uint32_t> counts(residues.size());
  for (const auto [column, length] : insertions) counts[column] = length;
  return counts;
}

std::vector<uint8_t> AlignedRow::CappedDeletions() const {
  std::vector<uint8_t> counts(residues.size());
  for (const auto [column, length] : insertions) counts[column] = std::min<uint32_t>(length, 255);
  return counts;
}

std::optional<uint8_t> ResidueOf(char letter) {
  static constexpr auto kPlaces = [] {
    std::array<std::optional<uint8_t>, 256> places;
    for (uint8_t place = 0; const char known : kResidueLetters) places[known] = place++;
    for (const std::string_view alias : {"BD", "ZE", "UC", "JX", "OX"}) {
      places[alias[0]] = places[alias[1]];
    }
    return places;
  }();
  return kPlaces[static_cast<uint8_t>(letter)];
}

absl::StatusOr<Alignment> ReadAlignment(const std::string& file, const ReadOptions& options) {
  A3mReader a3m(options);
  std::optional<BlockReader> blocks;
  bool is_first = true;
  TESSERA_RETURN_IF_ERROR(ForEachLine(file, [&](const Line& line) {
    if (line.text.empty()) return absl::OkStatus();
    if (std::exchange(is_first, false)) {
      if (line.text.starts_with("# STOCKHOLM")) blocks.emplace(/*is_clustal=*/false);
      if (IsClustalHeading(line.text)) {
        blocks.emplace(/*is_clustal=*/true);
        return absl::OkStatus();
      }
    }
    return blocks ? blocks->Add(line) : a3m.Add(line);
  }));
  TESSERA_ASSIGN_OR_RETURN(Alignment alignment, blocks ? blocks->Finish() : a3m.Finish());
  if (alignment.empty()) return BadInput(file, " has no sequences.");
  return alignment;
}

absl::StatusOr<Alignment> ReadMerged(const std::vector<std::string>& files,
                                     const ReadOptions& options) {
  Alignment merged;
  // Indices into `merged`, so that no sequence is held twice.
  const auto hash = [&](size_t i) { return absl::HashOf(merged[i].residues); };
  const auto equal = [&](size_t a, size_t b) { return merged[a].residues == merged[b].residues; };
  absl::flat_hash_set<size_t, decltype(hash), decltype(equal)> seen(0, hash, equal);
  for (const std::string& file : files) {
    TESSERA_ASSIGN_OR_RETURN(Alignment alignment, ReadAlignment(file, options));
    if (!merged.empty() && alignment[0].residues != merged[0].residues) {
      return BadInput(file, " has another query than ", files[0], ", so the two cannot be merged.");
    }
    merged.reserve(merged.size() + alignment.size());
    for (AlignedRow& row : alignment) {
      merged.push_back(std::move(row));
      if (!seen.insert(merged.size() - 1).second) merged.pop_back();
    }
  }
  return merged;
}

}  // namespace tessera
