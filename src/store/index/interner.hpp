// The models, kinds of plane and shapes of parts that a store has seen.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "kvferry/store.hpp"
#include "store/schema/cells.hpp"

namespace kvferry::detail::store {

/// Which cells a part has room for. They are stored in the order layer, head, row, dim, so that a
/// rank of any layout reads each whole head of a page in one run.
struct PartShape {
  const PlaneKind* plane = nullptr;
  CellRect cells;
  std::int64_t rows = 0;
  std::uint64_t row_bytes = 0;  ///< Over all layers and heads, and not packed.
  std::uint64_t bytes = 0;      ///< What the part takes of the pool.
  std::uint64_t tag = 0;        ///< A hash that identifies the shape.
  /// Set if the part is packed. All rows of such a part are written at once.
  std::optional<packing::Layout> packed{};
  const PartShape* as_packed = nullptr;  ///< The shape of the same cells when packed, if any.
};

struct InternedModel {
  std::string name;
  std::uint64_t seed = 0;      ///< Seeds the hashes of the model's page keys.
  mutable ModelUsage usage{};  ///< `PageIndex` keeps it up to date.
};

/// Keeps one copy of each distinct value, so that values can be compared by pointer. Entries are
/// never removed.
class Interner {
 public:
  explicit Interner(std::int64_t page_tokens) : page_tokens_(page_tokens) {}

  [[nodiscard]] std::int64_t page_tokens() const { return page_tokens_; }
  [[nodiscard]] const std::map<std::string, InternedModel>& models() const { return models_; }

  const InternedModel* intern(const std::string& model);
  const PlaneKind* intern(const PlaneKind& plane);
  /// Returns the shape that is not packed.
  const PartShape* intern(const PlaneKind* plane, const CellRect& cells);
  /// Both return null for a value that was never interned.
  [[nodiscard]] const InternedModel* find(const std::string& model) const;
  [[nodiscard]] const PlaneKind* find(const PlaneKind& plane) const;

  /// A window is no part of a plane's kind. This records the kinds that a client has used with one.
  void note_window(const PlaneKind* plane) { windowed_.insert(plane); }
  [[nodiscard]] bool has_window(const PlaneKind* plane) const { return windowed_.contains(plane); }

 private:
  std::int64_t page_tokens_;
  std::map<std::string, InternedModel> models_;
  std::map<std::string, PlaneKind> planes_;
  std::map<std::string, PartShape> shapes_;
  std::set<const PlaneKind*> windowed_;
};

}  // namespace kvferry::detail::store
