#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/config/interpreter.hpp"
#include "dtrain/engine/config/options.hpp"

namespace dtrain::engine {

/// Maps the `type` of a section to the component that reads the rest of it.
template <typename Product, typename... Context>
class Registry {
 public:
  using Factory = std::function<std::shared_ptr<Product>(const Options&, Context...)>;

  Registry(std::initializer_list<std::pair<const std::string, Factory>> entries) : factories_(entries) {}

  /// The factory of a class whose constructor takes the options.
  template <typename Component>
  static std::shared_ptr<Product> construct(const Options& options, Context... context) {
    return std::make_shared<Component>(options, context...);
  }

  template <typename Component>
  void add(const std::string& type) {
    add(type, construct<Component>);
  }

  void add(const std::string& type, Factory factory) {
    if (!factories_.emplace(type, std::move(factory)).second) {
      throw UsageError("cannot register the type {}: the name is taken", type);
    }
    added_.insert(type);
  }

  /// For every type that has a dot in it, and is not registered.
  void set_python_factory(Factory factory) { python_factory_ = std::move(factory); }

  /// Null if the section is too wrong to build from; the mistake has then been noted.
  std::shared_ptr<Product> make(const Options& options, Context... context) const {
    const Factory* factory = find(options);
    std::shared_ptr<Product> product;
    if (factory == nullptr) {
      options.abandon();
    } else {
      options.attempt([&] { product = (*factory)(options, context...); });
    }
    return product;
  }

  /// Whether a type that is not built in has been used.
  bool has_made_added() const { return has_made_added_; }

 private:
  const Factory* find(const Options& options) const {
    const std::string written = options.peek("type");
    if (python_factory_ && is_python_type(written) && !factories_.contains(written)) {
      has_made_added_ = true;
      return &python_factory_;
    }
    const auto types = factories_ | std::views::keys | std::ranges::to<std::vector>();
    const auto found = factories_.find(options.choice("type", kRequired, types));
    if (found == factories_.end()) return nullptr;
    has_made_added_ = has_made_added_ || added_.contains(found->first);
    return &found->second;
  }

  Factory python_factory_;
  std::map<std::string, Factory> factories_;
  std::set<std::string> added_;
  mutable bool has_made_added_ = false;
};

}  // namespace dtrain::engine
