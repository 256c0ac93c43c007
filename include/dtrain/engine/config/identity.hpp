#pragma once

#include <functional>
#include <string>

#include "dtrain/engine/config/settings.hpp"

namespace dtrain::engine {

/// What makes a job the job that it is: its settings in a normal form, and fingerprints of its data and
/// weights. It holds no path, so files may move. Each view leaves out more than the one before.
class Identity {
 public:
  Identity() = default;
  /// `sampled` gives the fingerprints by which job.json's formats 1 and 2 knew the data. They cover only a
  /// part.
  explicit Identity(Settings settings, Settings fingerprints = {}, std::function<Settings()> sampled = {});

  /// What the ranks of one attempt must agree on.
  Settings shared() const;
  /// What defines the training, and so names its default output.
  Settings defining() const;
  /// What may not change on a resume.
  Settings fixed() const;

  /// The same job as an earlier format of job.json described it.
  Identity in_format(int format) const;

 private:
  Settings settings_;
  Settings fingerprints_;
  std::function<Settings()> sampled_;
};

/// The fingerprint of format 2 that stood for what an image folder's files hold. Format 1 had none.
inline constexpr const char* kSampledFilesKey = "sampled_files";

/// The first few keys that differ, each as `sentence` words it from the key and its two values.
std::string differences(const Settings& first, const Settings& second,
                        const std::string& sentence = "{} was {} and is now {}");

std::string encode_settings(const Settings& settings);
Settings decode_settings(std::string_view text);

}  // namespace dtrain::engine
