#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "store/schema/cells.hpp"

namespace kvferry::detail::store {

/// Which cells a part has. They lie in the order layer, head, row, dim, so that any rank of any
/// layout reads whole heads of a page in one run.
struct Shape {
  const PlaneKind* plane = nullptr;
  Cells cells;
  std::int64_t rows = 0;
  std::uint64_t bytes = 0;
  std::uint64_t tag = 0;  ///< Random-looking, and its own.
};

struct Model {
  std::string name;
  std::uint64_t seed = 0;  ///< For the hashes of its keys.
};

/// Keeps one copy of each model, kind of plane and shape, for good, so that pointers compare them.
class Catalogue {
 public:
  explicit Catalogue(std::int64_t page_tokens) : page_tokens_(page_tokens) {}

  [[nodiscard]] std::int64_t page_tokens() const { return page_tokens_; }

  const Model* add(const std::string& model);
  const PlaneKind* add(const PlaneKind& plane);
  const Shape* add(const PlaneKind* plane, const Cells& cells);
  /// Null for one that was never added.
  [[nodiscard]] const Model* find(const std::string& model) const;
  [[nodiscard]] const PlaneKind* find(const PlaneKind& plane) const;

 private:
  std::int64_t page_tokens_;
  std::map<std::string, Model> models_;
  std::map<std::string, PlaneKind> planes_;
  std::map<std::string, Shape> shapes_;
};

}  // namespace kvferry::detail::store
