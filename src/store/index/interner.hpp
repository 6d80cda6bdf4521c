#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "store/schema/cells.hpp"

namespace kvferry::detail::store {

/// Which cells a part has. They lie in the order layer, head, row, dim, so that any rank of any
/// layout reads whole heads of a page in one run.
struct PartShape {
  const PlaneKind* plane = nullptr;
  CellRect cells;
  std::int64_t rows = 0;
  std::uint64_t bytes = 0;
  std::uint64_t tag = 0;  ///< Random-looking, and its own.
};

struct InternedModel {
  std::string name;
  std::uint64_t seed = 0;  ///< For the hashes of its keys.
};

/// Keeps one copy of each model, kind of plane and shape, for good, so that pointers compare them.
class Interner {
 public:
  explicit Interner(std::int64_t page_tokens) : page_tokens_(page_tokens) {}

  [[nodiscard]] std::int64_t page_tokens() const { return page_tokens_; }

  const InternedModel* intern(const std::string& model);
  const PlaneKind* intern(const PlaneKind& plane);
  const PartShape* intern(const PlaneKind* plane, const CellRect& cells);
  /// Null for one that was never added.
  [[nodiscard]] const InternedModel* find(const std::string& model) const;
  [[nodiscard]] const PlaneKind* find(const PlaneKind& plane) const;

 private:
  std::int64_t page_tokens_;
  std::map<std::string, InternedModel> models_;
  std::map<std::string, PlaneKind> planes_;
  std::map<std::string, PartShape> shapes_;
};

}  // namespace kvferry::detail::store
