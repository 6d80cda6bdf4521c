// A compact binary encoding for plain structs. To make a struct `T` serializable, define
// `fields(MaybeConst<T> auto&)`, which ties its members and is found by argument-dependent lookup.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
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

enum class Encoding : std::uint8_t {
  /// A struct is just its fields.
  fixed,
  /// A struct starts with its size, so that a later release can append fields. A reader skips the
  /// fields that it does not know. A release lists those that it appends in `added_fields`, which
  /// is defined like `fields`; they keep their defaults if the writer left them out.
  extensible,
};

/// Appends values to a string.
class Writer {
 public:
  explicit Writer(std::string& out, Encoding encoding = Encoding::fixed)
      : out_(&out), encoding_(encoding) {}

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
    const auto put_each = [this](const auto&... field) { (this->put(field), ...); };
    if (encoding_ == Encoding::fixed) {
      std::apply(put_each, fields(value));
      return;
    }
    const std::size_t start = out_->size();
    put(std::uint32_t{0});
    std::apply(put_each, fields(value));
    if constexpr (requires { added_fields(value); }) std::apply(put_each, added_fields(value));
    const auto size = static_cast<std::uint32_t>(out_->size() - start - sizeof(std::uint32_t));
    std::memcpy(&(*out_)[start], &size, sizeof size);
  }

  /// Writes the index of the alternative as one byte, and then the alternative.
  template <typename... Alternatives>
  void put(const std::variant<Alternatives...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([this](const auto& body) { this->put(body); }, value);
  }

 private:
  std::string* out_;
  Encoding encoding_;
};

/// Reads what a `Writer` wrote. Safe on untrusted input: it never reads out of bounds, and
/// allocates only in proportion to the input's size.
class Reader {
 public:
  explicit Reader(std::string_view in, Encoding encoding = Encoding::fixed)
      : in_(in), encoding_(encoding) {}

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
    if (encoding_ == Encoding::fixed) {
      std::apply([this](auto&... field) { (this->get(field), ...); }, fields(value));
      return;
    }
    Reader body(read<std::string_view>(), encoding_);
    std::apply([&body](auto&... field) { (body.get(field), ...); }, fields(value));
    if constexpr (requires { added_fields(value); }) {
      std::apply([&body](auto&... field) { ((body.at_end() ? void() : body.get(field)), ...); },
                 added_fields(value));
    }
  }

  template <typename... Alternatives>
  void get(std::variant<Alternatives...>& value) {
    const std::size_t type = read<std::uint8_t>();
    require(type < sizeof...(Alternatives), "there is no message of type ", type);
    std::size_t index = 0;
    ((index++ == type ? get(value.template emplace<Alternatives>()) : void()), ...);
  }

  template <typename T>
  T read() {
    T value{};
    get(value);
    return value;
  }

  [[nodiscard]] std::string_view rest() const { return in_; }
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
  Encoding encoding_;
};

template <typename T>
std::string to_bytes(const T& value, Encoding encoding = Encoding::fixed) {
  std::string bytes;
  Writer(bytes, encoding).put(value);
  return bytes;
}

template <typename T>
T from_bytes(std::string_view bytes, Encoding encoding = Encoding::fixed) {
  Reader reader(bytes, encoding);
  T value = reader.read<T>();
  reader.finish();
  return value;
}

}  // namespace detail
}  // namespace kvferry
