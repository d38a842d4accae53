#include "trainer/data/data_hashes.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/catching.h"
#include "base/json.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

// The hash of what the run trains on, and the stamp of the files when they last had that hash.
struct Record {
  uint32_t stamp = 0;
  std::optional<uint32_t> hash;
};

uint32_t StampOf(const FileSet& set) {
  absl::crc32c_t stamp{0};
  for (const DataFile& file : set.files) {
    stamp = absl::ExtendCrc32c(stamp,
                               absl::StrCat(file.name(), " ", file.size(), " ", file.time(), " "));
  }
  return static_cast<uint32_t>(stamp);
}

std::vector<Record> ParseRecords(std::string_view text) {
  std::vector<Record> records;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const std::pair<std::string_view, std::string_view> words = absl::StrSplit(line, ' ');
    Record& record = records.emplace_back();
    if (!absl::SimpleHexAtoi(words.first, &record.stamp) ||
        !absl::SimpleHexAtoi(words.second, &record.hash.emplace())) {
      record.hash.reset();
    }
  }
  return records;
}

// Checks the files again after hashing, because one may have changed after it was read.
absl::StatusOr<uint32_t> Hash(const FileSet& set, const std::stop_token& stop) {
  TESSERA_ASSIGN_OR_RETURN(const uint32_t hash, Catching([&] { return set.hash(stop); }));
  for (const DataFile& file : set.files) TESSERA_RETURN_IF_ERROR(file.CheckUnchanged());
  return hash;
}

absl::Status Differs(const FileSet& set) {
  const auto name = [](std::string* text, const DataFile& file) { *text += file.name(); };
  return BadInput(absl::StrJoin(set.files, " or ", name),
                  " no longer holds what the run began with. To resume, put that back. To train "
                  "on it as it is, start a new run; init.from can give it these weights.");
}

}  // namespace

struct DataHashes::Shared {
  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex);
    while (!stop.stop_requested() && changed.wait(lock, stop, [this] { return !is_idle(); })) {
      std::set<size_t>& queue = to_verify.empty() ? to_hash : to_verify;
      const size_t i = *queue.begin();
      const uint32_t stamp = StampOf(sets[i]);
      lock.unlock();
      const absl::StatusOr<uint32_t> hash = Hash(sets[i], stop);
      lock.lock();
      if (stamp != StampOf(sets[i])) continue;  // The files were touched during the hashing.
      if (hash.ok() && *hash == records[i].hash.value_or(*hash)) {
        records[i] = {stamp, *hash};
      } else if (records[i].hash) {
        error.Update(hash.ok() ? Differs(sets[i]) : hash.status());
      }
      queue.erase(i);
      changed.notify_all();
    }
  }

  // Accepts the files' new modification times, and queues their sets for verification. Returns [set
  // index, file index, time] for each such file.
  absl::StatusOr<Json> AcceptNewTimes() {
    Json accepted = Json::array();
    const std::scoped_lock lock(mutex);
    for (size_t i = 0; i < sets.size(); ++i) {
      for (size_t j = 0; j < sets[i].files.size(); ++j) {
        const DataFile& file = sets[i].files[j];
        TESSERA_ASSIGN_OR_RETURN(const int64_t time, file.CurrentTime());
        if (time == file.time()) continue;
        if (!records[i].hash) return file.Changed();
        file.AcceptTime(time);
        to_verify.insert(i);
        accepted.push_back({i, j, time});
      }
    }
    changed.notify_all();
    return accepted;
  }

  bool is_idle() const { return to_verify.empty() && to_hash.empty(); }

  std::vector<FileSet> sets;

  std::mutex mutex;
  std::condition_variable_any changed;
  std::vector<Record> records;  // By set.
  std::set<size_t> to_verify;
  std::set<size_t> to_hash;
  absl::Status error;
};

DataHashes::DataHashes(Group everyone, std::vector<FileSet> training,
                       std::vector<FileSet> validation, std::string_view stored,
                       std::chrono::milliseconds patience)
    : everyone_(std::move(everyone)),
      patience_(patience),
      training_sets_(training.size()),
      shared_(std::make_shared<Shared>(std::move(training))) {
  std::ranges::move(validation, std::back_inserter(shared_->sets));
  if (everyone_.rank() > 0) return;
  shared_->records = ParseRecords(stored);
  shared_->records.resize(training_sets_);
  shared_->records.resize(shared_->sets.size());
  for (size_t i = 0; i < shared_->sets.size(); ++i) {
    if (shared_->sets[i].files.empty()) continue;
    Record& record = shared_->records[i];
    const uint32_t stamp = StampOf(shared_->sets[i]);
    if (!record.hash) {
      if (std::exchange(record.stamp, stamp) != stamp && i < training_sets_) ++unknown_;
      shared_->to_hash.insert(i);
    } else if (record.stamp != stamp) {
      shared_->to_verify.insert(i);
    }
  }
  thread_ = std::jthread([shared = shared_](const std::stop_token& stop) { shared->Work(stop); });
}

// If the thread is stuck in a read, it is abandoned after a timeout.
DataHashes::~DataHashes() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  RunWithTimeout(std::chrono::seconds(2),
                 [thread = std::move(thread_)]() mutable { thread.join(); });
}

absl::Status DataHashes::Verify() const {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_for(lock, patience_,
                            [this] { return shared_->to_verify.empty() || !shared_->error.ok(); });
  const absl::Status own = shared_->error;
  lock.unlock();
  return Agree(everyone_, own);
}

absl::Status DataHashes::Recheck(const absl::Status& error) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text,
                           FromFirstRank(everyone_, [&]() -> absl::StatusOr<std::string> {
                             TESSERA_ASSIGN_OR_RETURN(const Json times, shared_->AcceptNewTimes());
                             return times.dump();
                           }));
  const std::vector<std::array<int64_t, 3>> accepted = Json::parse(text);
  if (accepted.empty()) return error;
  // A rank that sees a different time has its own copy of the file, which the first rank cannot
  // verify.
  for (const auto& [set, place, time] : accepted) {
    const std::vector<DataFile>& files = shared_->sets.at(set).files;
    if (place < std::ssize(files) && files[place].CurrentTime() == absl::StatusOr<int64_t>(time)) {
      files[place].AcceptTime(time);
    }
  }
  return Verify();
}

bool DataHashes::has_found_change() const {
  const std::scoped_lock lock(shared_->mutex);
  return !shared_->error.ok();
}

bool DataHashes::is_verifying() const {
  const std::scoped_lock lock(shared_->mutex);
  return !shared_->to_verify.empty() || !shared_->error.ok();
}

std::string DataHashes::ToText() const {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_until(lock, start_ + patience_, [this] { return shared_->is_idle(); });
  std::string text;
  for (size_t i = 0; i < std::min(training_sets_, shared_->records.size()); ++i) {
    const auto& [stamp, hash] = shared_->records[i];
    absl::StrAppendFormat(&text, "%08x%s\n", stamp, hash ? absl::StrFormat(" %08x", *hash) : "");
  }
  return text;
}

}  // namespace tessera
