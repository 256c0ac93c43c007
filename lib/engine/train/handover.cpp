#include "handover.hpp"

#include <ATen/ops/zeros.h>

#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {

std::vector<int64_t> gather_numbers(int64_t own, Group& group) {
  const Tensor slots = at::zeros({group.size()}, at::kLong);
  slots[group.rank()] = own;
  const Tensor all = group.total(slots);
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + group.size()};
}

TensorFile hand_over(TensorFile file, int source, at::Device device, Group& group) {
  constexpr int64_t kPiece = int64_t{64} << 20;  // Bounds what a GPU must find room for.
  if (group.size() == 1) return file;
  const bool sends = group.rank() == source;
  const EncodedFile encoded(sends ? file : TensorFile(), /*sealed=*/false);
  const Tensor bytes =
      at::empty({gather_numbers(static_cast<int64_t>(encoded.size()), group)[source]}, at::kByte);
  if (sends) {
    auto* place = static_cast<char*>(bytes.data_ptr());
    for (const std::string_view part : encoded.parts()) place = std::ranges::copy(part, place).out;
  }
  for (const Tensor& piece : bytes.split(kPiece)) {
    const Tensor travelling = piece.to(device);
    group.broadcast(travelling, source);
    group.wait();
    piece.copy_(group.receive(Download(travelling)));
  }
  return sends ? std::move(file) : TensorFile::parse({bytes_of(bytes), std::make_shared<Tensor>(bytes)});
}

void confirm_identical(const TensorFile& file, Group& group) {
  const std::string digest = checksum(EncodedFile(file, /*sealed=*/false).parts());
  const auto digests = gather_numbers(static_cast<int64_t>(std::stoull(digest, nullptr, 16)), group);
  for (int rank = 1; rank < group.size(); ++rank) {
    if (digests[rank] != digests[0]) {
      throw Error(
          "rank {} has ended with other weights than rank 0; check that the nodes have the same kind of "
          "processor, and that the model changes no parameter by itself",
          rank);
    }
  }
}

}  // namespace dtrain::engine
