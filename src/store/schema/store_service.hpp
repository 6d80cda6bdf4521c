// All that a client asks of a store. No byte of a page passes through it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvferry/store.hpp"
#include "store/schema/cells.hpp"
#include "store/schema/pool.hpp"

namespace kvferry::detail::store {

/// A span without its memory: its cache's spec, narrowed to its planes and layers.
struct Selection {
  CacheSpec spec;
  Range tokens;
};

/// Parts of one shape in consecutive pages, and which of their cells move.
struct Extent {
  std::uint32_t plane = 0;  ///< Of the selection.
  Cells stored;
  Cells moved;
  std::int64_t first_page = 0;
  std::vector<std::uint32_t> slots{};
  /// Empty: all of the selection's rows. Otherwise there is one page, and just these of its rows.
  std::vector<Range> rows{};
};

/// Memory that is the client's to read or write until it finishes the ticket.
struct Grant {
  std::uint64_t ticket = 0;
  std::vector<Extent> extents{};
  std::uint64_t dropped_pages = 0;  ///< Of a put, for lack of room.
};

/// Thread-safe. When it is destroyed, its leases and tickets end.
class Directory {
 public:
  Directory() = default;
  virtual ~Directory() = default;
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  Directory(Directory&&) = delete;
  Directory& operator=(Directory&&) = delete;

  [[nodiscard]] virtual const Pool& pool() const = 0;
  [[nodiscard]] virtual std::int64_t page_tokens() const = 0;

  virtual std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) = 0;
  virtual Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) = 0;
  virtual void release(const Hit& hit) = 0;
  virtual Grant begin_put(const Selection& selection, const PageKeys& keys) = 0;
  virtual Grant begin_restore(const Selection& selection, const Hit& hit) = 0;
  /// Only once nothing touches the grant's memory. `moved`: all of it was copied.
  virtual void finish(std::uint64_t ticket, bool moved) = 0;
  /// The same, but other clients may see it late. It still throws unless the grant lasted till now.
  virtual void finish_soon(std::uint64_t ticket, bool moved) { finish(ticket, moved); }
  virtual void purge(const std::string& model) = 0;
  /// Saves up to `pages` that wait for the tier, for a moment. Returns how many of them are left.
  virtual std::uint64_t flush(std::uint64_t pages) = 0;
  virtual StoreStats stats() = 0;
};

}  // namespace kvferry::detail::store
