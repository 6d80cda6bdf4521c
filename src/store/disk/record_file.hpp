// The file of one record, as docs/store-format.md specifies it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

constexpr std::string_view kRecordSuffix = ".kvpart";
constexpr std::string_view kTemporarySuffix = ".kvtemp";
constexpr std::uint64_t kRecordHeaderBytes = 40;
constexpr std::uint32_t kMaxLabelBytes = 1U << 20U;

/// The subfolder for a record's name. Runs of 256 records share one, and there are at most 4,096.
inline std::string subfolder_of(std::string_view name) { return std::string(name.substr(11, 3)); }
/// Relative to the store's folder.
inline std::string record_path(std::string_view name, std::string_view suffix = kRecordSuffix) {
  return subfolder_of(name).append("/").append(name).append(suffix);
}

/// What a record's file says of itself.
struct RecordSummary {
  TierStatus status = TierStatus::ok;
  std::string label{};
  std::uint64_t data_bytes = 0;
};

// `folder` is the descriptor of the store's folder.
TierStatus write_record(int folder, const TierObject& record);
TierStatus read_record(int folder, const TierObject& record);
RecordSummary summarize_record(int folder, std::string_view name);

/// Writes all the bytes, or returns false with `errno` set.
bool write_all(int file, std::span<const std::byte> bytes);

}  // namespace kvferry::detail::store
