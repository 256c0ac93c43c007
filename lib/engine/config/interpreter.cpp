#include "dtrain/engine/config/interpreter.hpp"

namespace dtrain::engine {

Interpreter*& interpreter() {
  static Interpreter* installed = nullptr;
  return installed;
}

}  // namespace dtrain::engine
