#pragma once

// Reads the profiles of ranks: where their time goes, and where one's extra time does.

#include <map>
#include <span>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "dtrain/common/channel.hpp"

namespace dtrain::report {

struct RankProfile {
  int rank = 0;
  std::string host;
  channel::Profile profile;
};

/// Whether each stack names frames that are there. Only such a profile may be passed to what follows.
bool is_sound(const channel::Profile& profile);

/// "data.py:41 in decode"
std::string frame_text(const channel::Frame& frame);

/// The innermost frame of the user's own code, or else the innermost of all. Null for an empty stack.
const channel::Frame* relevant_frame(const channel::Profile& profile, const channel::Profile::Stack& stack);

/// Shares of time by frame_text(). Each has the time of the frames that it calls, without waits for other
/// ranks.
using WorkShares = std::map<std::string, double>;
WorkShares mean_work_shares(std::span<const RankProfile> ranks);

struct ExtraWork {
  std::string place;  ///< Empty if there is none.
  double share = 0;
  bool is_distinct = false;  ///< It is at a line of the user's own, at which the peers spend next to no time.
};

/// The innermost line that holds much of the work that a rank has over its peers; the user's own, if one
/// does.
ExtraWork find_extra_work(const channel::Profile& slow, const WorkShares& peers);

void to_json(nlohmann::json& json, const RankProfile& profile);
void from_json(const nlohmann::json& json, RankProfile& profile);

}  // namespace dtrain::report
