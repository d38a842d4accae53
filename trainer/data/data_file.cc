#include "trainer/data/data_file.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "base/large_file.h"
#include "parallel/status.h"

namespace tessera {

struct DataFile::State {
  std::string name;
  int64_t size = 0;
  std::atomic<int64_t> time = 0;
  std::optional<std::string> bytes;  // Set only for an in-memory file.
};

absl::StatusOr<DataFile> DataFile::Open(const std::string& name) {
  TESSERA_ASSIGN_OR_RETURN(const InputFile opened, InputFile::Open(name));
  DataFile file;
  file.state_ = std::make_shared<State>(name, opened.size(), opened.time());
  return file;
}

DataFile DataFile::InMemory(std::string name, std::string bytes) {
  DataFile file;
  file.state_ = std::make_shared<State>(std::move(name), std::ssize(bytes));
  file.state_->bytes = std::move(bytes);
  return file;
}

const std::string& DataFile::name() const { return state_->name; }
int64_t DataFile::size() const { return state_->size; }
int64_t DataFile::time() const { return state_->time; }

absl::StatusOr<std::string> DataFile::Read(Range bytes) const {
  if (state_->bytes) return state_->bytes->substr(bytes.begin, bytes.size());
  TESSERA_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(name()));
  std::string content(bytes.size(), '\0');
  const absl::Status read = file.Read(bytes.begin, bytes.size(), content.data());
  // A write updates the modification time before it changes a byte, so this check must follow the
  // read.
  TESSERA_RETURN_IF_ERROR(file.Refresh());
  if (file.size() != size() || file.time() != time()) return Changed();
  TESSERA_RETURN_IF_ERROR(read);
  return content;
}

absl::Status DataFile::CheckUnchanged() const { return Read({}).status(); }

absl::StatusOr<std::string> DataFile::ReadHead(int64_t bytes) const {
  return Read({0, std::min(bytes, size())});
}

absl::StatusOr<int64_t> DataFile::CurrentTime() const {
  if (state_->bytes) return time();
  TESSERA_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(name()));
  if (file.size() != size()) return Changed();
  return file.time();
}

void DataFile::AcceptTime(int64_t time) const { state_->time = time; }

absl::Status DataFile::Changed() const {
  return absl::DataLossError(absl::StrCat(
      Printable(name()), " has changed since the run began. To resume, put back what it held."));
}

}  // namespace tessera
