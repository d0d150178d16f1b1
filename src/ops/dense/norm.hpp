// The residual sum and RMSNorm that may come before a dense product or a router.
#pragma once

#include <algorithm>

#include "ops/arguments.hpp"

namespace ragtile {

// As ragtile_norm.
struct Norm {
  View weight;
  View residual;
  View sum;
  float eps;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool present() const { return weight.present(); }
};

// Takes BF16 rows through the norm, if there is one, and writes each result that is present.
struct Normalize {
  static constexpr int kPieceLength = 16;  // what a GPU's thread holds of a row

  View x;
  Norm norm;
  View plain;
  BlockFp8View fp8;

  [[nodiscard]] bool has_work() const { return !x.empty(); }

  [[nodiscard]] bool has_whole_pieces() const {
    const auto is_aligned = [](const View& view) {
      return !view.present() || view.has_aligned_rows();
    };
    return x.columns % kPieceLength == 0 &&
           std::ranges::all_of(std::array{x, norm.weight, norm.residual, norm.sum, plain, fp8.data},
                               is_aligned);
  }

  // Whether the blocks of a product can each do it for themselves, which is worth while only for
  // the usual layout.
  [[nodiscard]] bool can_ride() const {
    return has_whole_pieces() && (!norm.present() || norm.weight.dtype == RAGTILE_DTYPE_BFLOAT16);
  }
};

// A norm whose tensors fit the rows `x`.
struct NormArgument {
  NormArgument(const ragtile_norm& given, const Argument& x);

  // A kernel's blocks each read the norm's inputs, so no output may lie among them.
  void require_apart_from(const Argument& output) const {
    output.require_apart_from({&weight, &residual, &sum});
  }

  Argument weight;
  Argument residual;
  Argument sum;
  Norm norm;
};

}  // namespace ragtile
