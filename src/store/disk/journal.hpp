// The journal: the records' labels and uses in one file, so that a start need not open each record.
//
// It is only a hint. The records' own files decide what exists, and every read checks its label.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "runtime/os/unique_fd.hpp"
#include "store/disk/local_tier.hpp"

namespace kvferry::detail::store {

/// Not thread-safe. A failure to write is ignored, since it only makes the next start slower.
class Journal {
 public:
  /// `folder` is the descriptor of the store's folder, and must outlive the journal.
  explicit Journal(int folder);

  /// Visits the entries up to the first damaged one, after which later ones are appended.
  void replay(const std::function<void(const ScannedRecord&)>& visit);
  /// An entry with no label is a use.
  void append(std::span<const ScannedRecord> entries);
  /// Keeps one entry for each of `live_ids`, which are ascending, in the order of their last use.
  void compact(std::span<const std::uint64_t> live_ids);

  /// How many entries count toward the next compaction.
  [[nodiscard]] std::uint64_t entries() const { return entries_; }

 private:
  int folder_;
  UniqueFd file_;
  std::uint64_t bytes_ = 0;  ///< Of the valid entries.
  std::uint64_t entries_ = 0;
};

}  // namespace kvferry::detail::store
