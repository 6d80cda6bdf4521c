// The receiver's records of one receive, and of its flow from each source.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "transfer/protocol/events.hpp"
#include "transfer/protocol/path_choice.hpp"
#include "transfer/protocol/stats_builder.hpp"
#include "transfer/protocol/wave.hpp"

namespace kvferry::detail {

/// The receiver's side of a flow: what one receive reads from one source.
struct ReceiveFlow {
  enum class Stage : std::uint8_t {
    asked,       ///< Waits for the Offer.
    offered,     ///< Waits for the receive to be planned.
    moving,      ///< Reads its share.
    checking,    ///< Computes the checksum of its share.
    confirming,  ///< Has sent Done, and waits for Confirm.
    ended,
  };

  LinkId link = 0;
  std::string address;
  Stage stage = Stage::asked;
  Time last_progress;
  std::optional<message::Offer> offer;  ///< Held until the path is chosen.
  std::optional<OfferedSource> source;  ///< Set once the path is chosen.
  Share share;                          ///< The cells that this source was elected for.
  std::string meta;
  bool checksum = false;

  // The share is taken in steps, each of all the cells that became ready since the step before.
  Readiness ready;
  Readiness taken;
  bool may_have_new_cells = true;
  std::uint64_t untaken_bytes = 0;

  // The staged path.
  std::optional<LaneChoice> lane;
  Wave wave;                    ///< The latest wave.
  std::uint64_t granted = 0;    ///< Chunks that were given a slot.
  std::uint64_t announced = 0;  ///< Chunks whose read has started.
  std::uint64_t arrived = 0;    ///< Chunks whose read has ended.
  std::uint32_t running_scatters = 0;
  bool queued = false;  ///< The flow is in ChunkReceiver's queue.

  /// Null on the direct path, and until the path is chosen.
  [[nodiscard]] const StagedPath* staged_path() const {
    return source ? std::get_if<StagedPath>(&source->path) : nullptr;
  }
  [[nodiscard]] bool moving_directly() const {
    return stage == Stage::moving && staged_path() == nullptr;
  }
  /// Whether Done must wait for the scatters. A scatter of a borrowed chunk is a read of the
  /// sender's memory, and Confirm vouches only for the reads before Done.
  [[nodiscard]] bool done_follows_scatters() const { return checksum || lends_chunks(wave.lane); }
  /// Whether the next step is the sender's. Only then can the flow time out.
  [[nodiscard]] bool waits_for_peer() const {
    if (stage != Stage::moving) return stage == Stage::asked || stage == Stage::confirming;
    const bool waits_for_cells = untaken_bytes > 0 && !may_have_new_cells;
    return waits_for_cells || (granted > announced && announced == arrived);
  }

  /// The cells of the share that have become ready since the last call.
  Share take_ready_cells() {
    if (!std::exchange(may_have_new_cells, false) || untaken_bytes == 0) return {};
    Share cells = newly_ready(share, *source->span, taken, ready);
    taken = ready;
    untaken_bytes -= cells.bytes;
    return cells;
  }
};

/// A receive that has not finished.
struct OpenReceive {
  event::Receive request;
  std::vector<ReceiveFlow> flows;  ///< One for each source, in the caller's order.
  /// From this time on, the receive is planned as soon as the offers that it has cover its span.
  Time straggler_deadline = kNever;
  bool planned = false;
  bool copying = false;               ///< A direct copy is running or queued.
  std::uint32_t running_kernels = 0;  ///< The receive cannot finish while a kernel uses its blocks.
  std::optional<Error> error;
  StatsBuilder stats;
};

}  // namespace kvferry::detail
