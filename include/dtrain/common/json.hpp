#pragma once

// How structs travel as JSON. This header is slow to compile: include it from sources, not from headers.

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include <nlohmann/json.hpp>

#include "dtrain/common/error.hpp"

/// Maps the named fields to JSON keys. A missing key leaves the default, so fields can be added freely.
#define DTRAIN_JSON(Type, ...) NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Type, __VA_ARGS__)

/// The same, for a type whose header declares to_json and from_json so that other files can use them.
#define DTRAIN_JSON_DECLARED(Type, ...)                                                     \
  void to_json(nlohmann::json& nlohmann_json_j, const Type& nlohmann_json_t) {              \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))                \
  }                                                                                         \
  void from_json(const nlohmann::json& nlohmann_json_j, Type& nlohmann_json_t) {            \
    const Type nlohmann_json_default_obj{};                                                 \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM_WITH_DEFAULT, __VA_ARGS__)) \
  }

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  template <typename Json>
  static void to_json(Json& json, const std::optional<T>& value) {
    json = value ? Json(*value) : Json();
  }
  template <typename Json>
  static void from_json(const Json& json, std::optional<T>& value) {
    value = json.is_null() ? std::nullopt : std::optional<T>(json.template get<T>());
  }
};

/// The library would cast any number to an integer, whether or not it fits.
template <std::integral T>
  requires(!std::same_as<T, bool>)
struct nlohmann::adl_serializer<T> {
  template <typename Json>
  static void to_json(Json& json, T value) {
    nlohmann::to_json(json, value);
  }
  template <typename Json>
  static void from_json(const Json& json, T& value) {
    const auto take = [&value](const auto* given) {
      if (given != nullptr) value = static_cast<T>(*given);
      return given != nullptr && std::cmp_equal(+value, *given);
    };
    const bool fits = json.is_number_unsigned() ? take(json.template get_ptr<const uint64_t*>())
                                                : take(json.template get_ptr<const int64_t*>());
    if (!fits) throw Json::out_of_range::create(406, "expected a whole number that fits its field", &json);
  }
};

namespace dtrain {

// The parser and the printer are compiled once, for nlohmann::json and nlohmann::ordered_json.

/// As Json::parse.
template <typename Json = nlohmann::json>
Json parse_json(std::string_view text, bool allow_exceptions = true);

/// Like json.dump(), but bytes that are not UTF-8, as in a worker's output, become U+FFFD.
template <typename Json>
std::string dump_json(const Json& json, int indent = -1);

/// One line holding the message's fields, and its `kType` under "type".
template <typename... Messages>
std::string to_json_line(const std::variant<Messages...>& message) {
  return std::visit(
      []<typename Message>(const Message& fields) {
        nlohmann::json json;
        if constexpr (!std::is_empty_v<Message>) json = fields;
        json["type"] = Message::kType;
        return dump_json(json) + '\n';
      },
      message);
}

/// The message on a line, or nothing if it is malformed or of an unknown type.
template <typename Variant>
std::optional<Variant> from_json_line(std::string_view line) try {
  const auto json = parse_json(line);
  const auto& type = json.at("type").template get_ref<const std::string&>();
  std::optional<Variant> result;
  const auto read_as = [&]<typename Message>(Message fields) {
    if (type != Message::kType) return;
    if constexpr (!std::is_empty_v<Message>) json.get_to(fields);
    result = std::move(fields);
  };
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    (read_as(std::variant_alternative_t<Index, Variant>{}), ...);
  }(std::make_index_sequence<std::variant_size_v<Variant>>());
  return result;
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

/// The same, where such a line leaves no way to go on. Throws Error.
template <typename Variant>
Variant require_json_line(std::string_view line) {
  auto message = from_json_line<Variant>(line);
  if (!message) {
    throw Error("the message {:?} is malformed. Use one release of dtrain throughout", line.substr(0, 80));
  }
  return std::move(*message);
}

}  // namespace dtrain
