#pragma once

#include <vector>

#include "dtrain/launcher/job/settings.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::job {

/// Whether this launcher is to host the coordinator of a new launch, given what the endpoint resolves to.
bool owns_endpoint(const Settings& settings, const std::vector<os::Address>& resolved);

/// Opens the coordinator's port. Returns nothing if another launcher, perhaps of this job, has it.
/// Throws Error if trying again is of no use.
std::vector<boost::asio::ip::tcp::acceptor> open_port(boost::asio::io_context& io, const Settings& settings,
                                                      const std::vector<os::Address>& resolved);

}  // namespace dtrain::job
