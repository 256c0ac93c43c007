#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace dtrain::engine {

struct Metric {
  const char* name;
  bool higher_is_better;
  const char* wording;  ///< For fmt.
  double shown_factor = 1;
};

/// In the order in which they are shown.
inline constexpr std::array kMetrics{
    Metric{"loss", false, "loss {:.4g}"}, Metric{"accuracy", true, "accuracy {:.2f}%", 100},
    Metric{"top5_accuracy", true, "top-5 {:.2f}%", 100}, Metric{"perplexity", false, "perplexity {:.5g}"},
    Metric{"psnr", true, "PSNR {:.2f} dB"}};

std::vector<std::string> metric_names();

/// A model's scores on one data set.
struct Evaluation {
  std::map<std::string, double> metrics;  ///< The loss, and those that go with it.
  int64_t samples = 0;

  /// NaN if it has none of that name.
  double metric(const std::string& name) const;
  /// Whether it is finite in that metric, and better than `other` by more than `margin`.
  bool beats(const Evaluation& other, const std::string& name, double margin) const;
  std::string describe() const;
};

// A number that is not finite travels as null, and comes back as NaN.
void to_json(nlohmann::ordered_json& json, const Evaluation& evaluation);
void from_json(const nlohmann::ordered_json& json, Evaluation& evaluation);

}  // namespace dtrain::engine
