#include "dtrain/engine/models/batch_norm.hpp"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dtrain/engine/kernels/kernels.hpp"

namespace dtrain::engine {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Every rank's loss depends on the sum, so its gradient is summed over ranks too.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  struct Holder : torch::CustomClassHolder {
    explicit Holder(std::shared_ptr<StatisticsPool> shared) : pool(std::move(shared)) {}
    std::shared_ptr<StatisticsPool> pool;
  };

  static Tensor summed(const Tensor& tensor, const StatisticsPool& pool) {
    Tensor sum = tensor.clone(at::MemoryFormat::Contiguous);
    pool.sum_over_ranks(sum);
    return sum;
  }

  static Tensor forward(AutogradContext* context, const Tensor& local,
                        const std::shared_ptr<StatisticsPool>& pool) {
    context->saved_data["pool"] = c10::IValue::make_capsule(c10::make_intrusive<Holder>(pool));
    return summed(local, *pool);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto holder = c10::static_intrusive_pointer_cast<Holder>(context->saved_data["pool"].toCapsule());
    return {summed(gradients[0], *holder->pool), {}};
  }
};

}  // namespace

BatchNorm::BatchNorm(const Settings& settings) : settings_(settings) {
  if (settings.affine) {
    weight_ = add_parameter("weight", {settings.features}, 1);
    bias_ = add_parameter("bias", {settings.features});
  }
  if (settings.track_running_stats) {
    running_mean_ = register_buffer("running_mean", at::zeros({settings.features}));
    running_var_ = register_buffer("running_var", at::ones({settings.features}));
    batches_ = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  }
}

Tensor BatchNorm::normalise(const Tensor& input, bool rectify) {
  TORCH_CHECK(input.dim() >= 2 && input.size(1) == settings_.features, "it was built for ",
              settings_.features, " features");
  const bool tracks = settings_.track_running_stats;
  if (is_training() && tracks) batches_.add_(1);
  const int64_t count = input.numel() / settings_.features;
  // An uneven last batch can leave a rank one value for each channel, which has no variance to learn from.
  const bool measures = !tracks || (is_training() && count > 1);
  Tensor output;
  if (is_training() && pool_) {
    const auto pooled = normalise_across_ranks(input, weight_, bias_, settings_.eps, pool_);
    track(pooled.mean, pooled.unbiased_variance);
    output = pooled.output;
  } else if (auto fast = measures ? kernels::batch_norm2d(input, weight_, bias_, settings_.eps, rectify)
                                  : std::nullopt) {
    track(fast->mean, fast->variance * (static_cast<double>(count) / static_cast<double>(count - 1)));
    return fast->output;
  } else if (measures && tracks && !settings_.momentum) {
    // LibTorch takes the momentum from the host, which would have to wait for the count of batches.
    const Tensor mean = at::zeros_like(running_mean_);
    const Tensor variance = at::zeros_like(running_var_);
    output = at::batch_norm(input, weight_, bias_, mean, variance, true, /*momentum=*/1, settings_.eps,
                            /*cudnn_enabled=*/true);
    track(mean, variance);
  } else {
    output = at::batch_norm(input, weight_, bias_, running_mean_, running_var_, measures,
                            settings_.momentum.value_or(0), settings_.eps, /*cudnn_enabled=*/true);
  }
  return rectify ? output.relu_() : output;
}

void BatchNorm::track(const Tensor& mean, const Tensor& unbiased_variance) {
  if (!settings_.track_running_stats) return;
  const auto move_by = [&](const auto& weight) {
    running_mean_.lerp_(mean.detach(), weight);
    running_var_.lerp_(unbiased_variance.detach(), weight);
  };
  settings_.momentum ? move_by(*settings_.momentum) : move_by(batches_.reciprocal());
}

PooledNormalisation normalise_across_ranks(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                           double eps, const std::shared_ptr<StatisticsPool>& pool) {
  std::vector<int64_t> others(input.dim() - 1);
  std::iota(others.begin() + 1, others.end(), 2);
  const Tensor values = input.to(at::kFloat);
  auto [own_variance, own_mean] =
      at::var_mean(values, others, /*correction=*/at::Scalar(0), /*keepdim=*/true);
  own_mean = own_mean.to(at::kDouble);  // Second moments cancel badly in floats.
  const int64_t own_count = pool->standing_in ? 0 : input.numel() / input.size(1);
  const Tensor sums = SumOverRanks::apply(
      at::stack({at::ones_like(own_mean), own_mean, own_variance + own_mean.square()}) * own_count, pool);

  const Tensor count = sums[0].detach();
  const Tensor mean = sums[1] / count;
  const Tensor variance = (sums[2] / count - mean.square()).clamp_min(0);
  const Tensor unbiased = variance * count / (count - 1).clamp_min(1);
  const Tensor centred = values - mean.to(at::kFloat);
  const Tensor scale = (variance + eps).rsqrt().to(at::kFloat);
  const Tensor factor = weight.defined() ? scale * weight.view_as(scale) : scale;
  const Tensor output = bias.defined() ? at::addcmul(bias.view_as(scale), centred, factor) : centred * factor;
  return {output.to(input.scalar_type()), mean.detach().flatten().to(at::kFloat),
          unbiased.detach().flatten().to(at::kFloat)};
}

}  // namespace dtrain::engine
