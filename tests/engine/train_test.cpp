#include <ATen/ATen.h>

#include "catch.hpp"
#include "checkpoint_policy.hpp"
#include "dtrain/engine/config/identity.hpp"
#include "dtrain/engine/parallel/flat_buffers.hpp"

namespace dtrain::engine {
namespace {

TEST_CASE("only buffers that have changed travel, however they were written") {
  const Tensor mask = at::ones({1000});
  const Tensor mean = at::zeros({4});
  const Tensor counter = at::zeros({}, at::kLong);
  FlatBuffers buffers({mask, mean, counter}, at::kCPU);
  const auto end_step = [&] {
    if (buffers.may_have_changed()) buffers.track(buffers.changes());
    const Tensor packed = at::empty({buffers.size()}, at::kDouble);
    buffers.pack(packed);
    buffers.adopt(packed);
  };

  *mean.mutable_data_ptr<float>() = 7;  // As LibTorch's batch_norm does, unseen by autograd.
  end_step();
  CHECK(buffers.size() == 4);
  CHECK_FALSE(buffers.may_have_changed());

  counter.add_(1);
  end_step();
  CHECK(buffers.size() == 8);

  for (const Tensor& buffer : {mask, mean, counter}) buffer.add_(5);
  buffers.roll_back();
  CHECK((mask.sum() + mean.sum() + counter).item<double>() == 1000 + 7 + 1);
}

TEST_CASE("by default a checkpoint follows each pause, and comes within ten minutes without one") {
  CheckpointPolicy policy(std::nullopt, /*saved=*/0, /*now=*/100);
  CHECK_FALSE(policy.due({.step = 4}));
  CHECK(policy.due({.step = 4, .concluded = 4}));
  policy.observe({.still_saving = true});
  CHECK_FALSE(policy.due({.step = 4, .concluded = 4}));

  CHECK_FALSE(policy.overdue(699));
  CHECK(policy.overdue(701));
  policy.observe({.save = true});
  CHECK(policy.due({.step = 5}));
  CHECK(policy.begin_save({.step = 5}, 701));
  CHECK_FALSE(policy.begin_save({.step = 5}, 702));
  CHECK_FALSE((policy.overdue(703) || policy.due({.step = 6})));
  CHECK_FALSE(CheckpointPolicy(50, 0, 0).overdue(1e6));
}

TEST_CASE("each view of an identity leaves out more than the one before") {
  const Identity identity({{"data.threads", "2"},
                           {"train.micro_batch_size", "3"},
                           {"stages.0.epochs", "1"},
                           {"stages.1.steps", "9"},
                           {"seed", "5"}},
                          {{"data.train.inputs", "abc"}});
  const Settings fixed{{"data.train.inputs", "abc"}, {"seed", "5"}, {"stages.0.epochs", "1"}};
  CHECK(identity.fixed() == fixed);
  CHECK(differences(fixed, identity.defining()) == "stages.1.steps was unset and is now 9");
  CHECK(differences(identity.defining(), identity.shared()) ==
        "train.micro_batch_size was unset and is now 3");
}

}  // namespace
}  // namespace dtrain::engine
