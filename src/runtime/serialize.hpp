// A compact binary encoding for plain structs. To make a struct `T` serializable, define
// `fields(MaybeConst<T> auto&)`, which ties its members and is found by argument-dependent lookup.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "runtime/require.hpp"

namespace kvferry {

/// `T` is `Plain` or `const Plain`, so that one `fields` function serves reading and writing.
template <typename T, typename Plain>
concept MaybeConst = std::same_as<std::remove_const_t<T>, Plain>;

namespace detail {

static_assert(std::endian::native == std::endian::little);

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Appends values to a string.
class Writer {
 public:
  explicit Writer(std::string& out) : out_(&out) {}

  template <Scalar T>
  void put(T value) {
    out_->append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    out_->append(text);
  }

  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    if constexpr (Scalar<T>) {
      out_->append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
    } else {
      for (const T& item : items) put(item);
    }
  }

  template <typename T>
    requires requires(const T& value) { fields(value); }
  void put(const T& value) {
    std::apply([this](const auto&... field) { (this->put(field), ...); }, fields(value));
  }

 private:
  std::string* out_;
};

/// Reads what a `Writer` wrote. Safe on untrusted input: it never reads out of bounds, and
/// allocates only in proportion to the input's size.
class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}

  template <Scalar T>
  void get(T& value) {
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  }

  void get(bool& value) { value = read<std::uint8_t>() != 0; }
  void get(std::string& text) { text = read<std::string_view>(); }
  /// `text` becomes a view into the input.
  void get(std::string_view& text) { text = take(read<std::uint32_t>()); }

  template <typename T>
  void get(std::vector<T>& items) {
    const std::size_t count = read<std::uint32_t>();
    if constexpr (Scalar<T>) {
      const std::string_view bytes = take(count * sizeof(T));
      items.resize(count);
      bytes.copy(reinterpret_cast<char*>(items.data()), bytes.size());
    } else {
      for (std::size_t i = 0; i < count; ++i) get(items.emplace_back());
    }
  }

  template <typename T>
    requires requires(T& value) { fields(value); }
  void get(T& value) {
    std::apply([this](auto&... field) { (this->get(field), ...); }, fields(value));
  }

  template <typename T>
  T read() {
    T value{};
    get(value);
    return value;
  }

  [[nodiscard]] bool at_end() const { return in_.empty(); }
  void finish() const { require(at_end(), "the data has ", in_.size(), " B too many"); }

 private:
  std::string_view take(std::size_t count) {
    require(count <= in_.size(), "the data is cut short: ", count, " B expected, ", in_.size(),
            " B left");
    const std::string_view bytes = in_.substr(0, count);
    in_.remove_prefix(count);
    return bytes;
  }

  std::string_view in_;
};

template <typename T>
std::string to_bytes(const T& value) {
  std::string bytes;
  Writer(bytes).put(value);
  return bytes;
}

template <typename T>
T from_bytes(std::string_view bytes) {
  Reader reader(bytes);
  T value = reader.read<T>();
  reader.finish();
  return value;
}

}  // namespace detail
}  // namespace kvferry
