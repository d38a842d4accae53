#include "trainer/data/protein/alignment.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "models/evoformer/features.h"
#include "parallel/status.h"
#include "trainer/data/lines.h"

namespace tessera {
namespace {

struct GrowingRow {
  void AddColumn(uint8_t residue) {
    row.residues.push_back(static_cast<char>(residue));
    row.deletions.push_back(std::min<int64_t>(std::exchange(dropped, 0), 255));
  }

  absl::Status CheckWidth(const AlignedRow& query) const {
    if (row.residues.empty() && query.residues.empty()) {
      return last.Error("The query has no residues.");
    }
    if (row.residues.size() == query.residues.size()) return absl::OkStatus();
    return last.Error("This sequence has ", row.residues.size(), " columns, but the query has ",
                      query.residues.size(), ".");
  }

  AlignedRow row;
  int64_t dropped = 0;
  Line last;  // The row's last line, for errors. Its text is not kept.
};

absl::Status UnknownSymbol(const Line& line, char symbol) {
  return line.Error("'", absl::CHexEscape({&symbol, 1}), "' is no residue and no gap.");
}

class A3mReader {
 public:
  absl::Status Add(const Line& line) {
    if (line.text.starts_with('#')) {
      return IsOfComplex(line.text)
                 ? line.Error("This is the alignment of a complex, and not of one chain.")
                 : absl::OkStatus();
    }
    if (line.text.starts_with('>')) {
      TESSERA_RETURN_IF_ERROR(EndRecord());
      in_annotation_ = IsAnnotation(line.text);
      if (!in_annotation_) record_ = {.last = {line.file, line.number}};
      return absl::OkStatus();
    }
    if (in_annotation_) return absl::OkStatus();
    if (!record_) {
      return line.Error(
          "An A3M file begins with >, a Stockholm file with # STOCKHOLM, and a manifest, which "
          "also names structures, with {.");
    }
    record_->last.number = line.number;
    for (const char symbol : line.text) {
      if (const std::optional<uint8_t> residue = ResidueOf(symbol)) {
        record_->AddColumn(*residue);
      } else if (absl::ascii_islower(symbol)) {
        ++record_->dropped;
      } else if (symbol != '.' &&
                 !absl::ascii_isblank(symbol)) {  // A dot pads another row's insertion.
        return UnknownSymbol(line, symbol);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Alignment> Finish() {
    TESSERA_RETURN_IF_ERROR(EndRecord());
    return std::move(rows_);
  }

 private:
  // ColabFold begins a complex with the chains' lengths and copy counts, as in "#73,50<tab>1,1".
  static bool IsOfComplex(std::string_view comment) {
    return comment.find_first_not_of("#0123456789,\t") == std::string_view::npos &&
           absl::StrContains(comment, ',') && absl::StrContains(comment, '\t');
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
    TESSERA_RETURN_IF_ERROR(record->CheckWidth(rows_.empty() ? record->row : rows_[0]));
    rows_.push_back(std::move(record->row));
    return absl::OkStatus();
  }

  Alignment rows_;
  std::optional<GrowingRow> record_;
  bool in_annotation_ = false;
};

// Reads block by block, so the columns where the query has a gap are never kept in memory.
class StockholmReader {
 public:
  absl::Status Add(const Line& line) {
    last_ = {line.file, line.number};
    if (line.text.starts_with('#')) return absl::OkStatus();
    if (ended_) {
      return line.Error("A second alignment follows the //. Put each into a file of its own.");
    }
    ended_ = line.text == "//";
    if (ended_) return absl::OkStatus();
    const std::vector<std::string_view> fields =
        absl::StrSplit(line.text, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (fields.size() != 2) {
      return line.Error("A Stockholm line has a name and a piece of its sequence.");
    }
    const size_t place = places_.try_emplace(fields[0], rows_.size()).first->second;
    if (place == rows_.size()) rows_.emplace_back();
    if (place == 0) query_piece_ = fields[1];
    rows_[place].last = last_;
    return AddPiece(line, fields[1], rows_[place]);
  }

  absl::StatusOr<Alignment> Finish() {
    if (!ended_) return last_.Error("The file ends without //, so it may be cut short.");
    for (const GrowingRow& row : rows_) TESSERA_RETURN_IF_ERROR(row.CheckWidth(rows_[0].row));
    Alignment alignment;
    for (GrowingRow& row : rows_) alignment.push_back(std::move(row.row));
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
      if (!IsGap(query_piece_[i])) {
        row.AddColumn(*residue);
      } else if (residue != kGap) {
        ++row.dropped;
      }
    }
    return absl::OkStatus();
  }

  std::vector<GrowingRow> rows_;
  absl::flat_hash_map<std::string, size_t> places_;
  std::string query_piece_;
  bool ended_ = false;
  Line last_;
};

}  // namespace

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

absl::StatusOr<Alignment> ReadAlignment(const std::string& file) {
  A3mReader a3m;
  StockholmReader stockholm;
  std::optional<bool> is_stockholm;
  TESSERA_RETURN_IF_ERROR(ForEachLine(file, [&](const Line& line) {
    if (line.text.empty()) return absl::OkStatus();
    if (!is_stockholm) is_stockholm = line.text.starts_with("# STOCKHOLM");
    return *is_stockholm ? stockholm.Add(line) : a3m.Add(line);
  }));
  TESSERA_ASSIGN_OR_RETURN(Alignment alignment,
                           is_stockholm.value_or(false) ? stockholm.Finish() : a3m.Finish());
  if (alignment.empty()) return BadInput(file, " has no sequences.");
  return alignment;
}

absl::StatusOr<Alignment> ReadMerged(const std::vector<std::string>& files) {
  Alignment merged;
  absl::flat_hash_set<std::string> seen;
  for (const std::string& file : files) {
    TESSERA_ASSIGN_OR_RETURN(Alignment alignment, ReadAlignment(file));
    if (!merged.empty() && alignment[0].residues != merged[0].residues) {
      return BadInput(file, " has another query than ", files[0], ", so the two cannot be merged.");
    }
    for (AlignedRow& row : alignment) {
      if (seen.insert(row.residues).second) merged.push_back(std::move(row));
    }
  }
  return merged;
}

}  // namespace tessera
