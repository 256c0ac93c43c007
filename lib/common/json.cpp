#include "dtrain/common/json.hpp"

namespace dtrain {

template <typename Json>
Json parse_json(std::string_view text, bool allow_exceptions) {
  return Json::parse(text.data(), text.data() + text.size(), nullptr, allow_exceptions);
}

template <typename Json>
std::string dump_json(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

template nlohmann::json parse_json(std::string_view, bool);
template nlohmann::ordered_json parse_json(std::string_view, bool);
template std::string dump_json(const nlohmann::json&, int);
template std::string dump_json(const nlohmann::ordered_json&, int);

}  // namespace dtrain
