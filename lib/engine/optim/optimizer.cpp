#include "dtrain/engine/optim/optimizer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "dtrain/engine/core/pieces.hpp"

namespace dtrain::engine {

Optimizer::Optimizer(const FlatParameters& parameters, std::vector<ParameterGroup> groups,
                     const std::vector<Rate>& rates, const Tensor& gradients)
    : parameters_(parameters), groups_(std::move(groups)), pieces_(parameters.entries().size()) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const size_t member : groups_[group].members) {
      const auto& entry = parameters.entries()[member];
      Piece& piece = pieces_[member];
      piece = {.values = parameters.own_values(entry),
               .gradient = entry.owned.of(gradients),
               .state_names = groups_[group].rule->state_names(rates[group])};
      for (const std::string& name : piece.state_names) {
        if (!state_.contains(name)) state_[name] = parameters.new_owned_buffer();
        piece.state.push_back(entry.owned.of(state_[name]));
      }
    }
  }
}

void Optimizer::step(const std::vector<Rate>& rates, const std::vector<bool>& used) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    std::map<int64_t, Pieces> by_update;
    for (const size_t member : groups_[group].members) {
      if (!used[member]) continue;
      Piece& piece = pieces_[member];
      ++piece.updates;
      if (piece.values.numel() == 0) continue;
      Pieces& pieces = by_update[piece.updates];
      pieces.values.push_back(piece.values);
      pieces.gradients.push_back(piece.gradient);
      pieces.state.resize(piece.state.size());
      for (size_t i = 0; i < piece.state.size(); ++i) pieces.state[i].push_back(piece.state[i]);
    }
    for (const auto& [update, pieces] : by_update) groups_[group].rule->apply(pieces, update, rates[group]);
  }
}

std::string Optimizer::key(size_t entry, const std::string& name) const {
  return fmt::format("optimizer/{}/{}", parameters_.entries()[entry].name, name);
}

void Optimizer::save(std::map<std::string, Tensor>& tensors, const Sharding& sharding) const {
  if (sharding.holds_pieces()) return save_pieces(tensors);
  std::map<std::string, Tensor> flats;
  for (const auto& [name, owned] : state_) flats[name] = sharding.gather(owned);
  if (!sharding.gets_whole_state()) return;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (pieces_[i].updates == 0) continue;
    tensors[key(i, "step")] = at::scalar_tensor(pieces_[i].updates, at::kLong);
    for (const std::string& name : pieces_[i].state_names) {
      tensors[key(i, name)] = FlatParameters::view(parameters_.entries()[i], flats[name]);
    }
  }
}

void Optimizer::save_pieces(std::map<std::string, Tensor>& tensors) const {
  for (const auto& [i, piece] : std::views::enumerate(pieces_)) {
    if (piece.updates == 0) continue;
    tensors[key(i, "step")] = at::scalar_tensor(piece.updates, at::kLong);
    for (const auto& [name, state] : std::views::zip(piece.state_names, piece.state)) {
      if (state.numel() > 0) tensors[piece_name(key(i, name), parameters_.entries()[i].offset())] = state;
    }
  }
}

void Optimizer::load(const std::map<std::string, Tensor>& tensors) {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const auto updates = tensors.find(key(i, "step"));
    if (updates == tensors.end()) continue;
    Piece& piece = pieces_[i];
    piece.updates = updates->second.item<int64_t>();
    const auto& entry = parameters_.entries()[i];
    if (entry.mine.size == 0) continue;
    for (size_t slot = 0; slot < piece.state.size(); ++slot) {
      if (entry.tensor.is_contiguous()) {
        copy_stretch(tensors, key(i, piece.state_names[slot]), entry.offset(), piece.state[slot]);
        continue;
      }
      const Tensor in_memory_order = at::empty({entry.whole.size});
      FlatParameters::view(entry, in_memory_order, entry.whole.begin)
          .copy_(tensors.at(key(i, piece.state_names[slot])));
      piece.state[slot].copy_(in_memory_order.narrow(0, entry.offset(), entry.mine.size));
    }
  }
}

size_t Optimizer::state_bytes() const {
  size_t bytes = 0;
  for (const auto& entry : state_) bytes += entry.second.nbytes();
  return bytes;
}

}  // namespace dtrain::engine
