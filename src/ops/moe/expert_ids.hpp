#pragma once

#include "core/view.hpp"

namespace ragtile {

constexpr int32_t kNoExpert = -1;

// The expert that each slot chose. A slot is one of a token's k choices.
struct ExpertIds {
  View view;  // [1, T, k], INT32 or INT64
  int32_t experts;
  View map = {};  // INT32 [1, 1, ids], with each id's expert; or absent, if an id is its expert

  [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t slots() const { return view.rows * view.columns; }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t token_of(uint32_t slot) const {
    return static_cast<int32_t>(slot / view.columns);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE int64_t offset_of(uint32_t slot) const {
    if (view.row_stride == view.columns && view.column_stride == 1) return slot;
    return slot / view.columns * view.row_stride + slot % view.columns * view.column_stride;
  }

  template <bool kEarly = false>
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t expert_of(int64_t id) const {
    if (map.present())
      id = id >= 0 && id < map.columns ? load<kEarly>(map.at<int32_t>(0, 0, id)) : kNoExpert;
    return id >= 0 && id < experts ? static_cast<int32_t>(id) : kNoExpert;
  }

  // The second streaming GEMM calls this before its wait.
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t expert_at(uint32_t slot) const {
    return expert_at_offset(offset_of(slot));
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t expert_at_offset(int64_t offset) const {
    return expert_of<true>(view.dtype == RAGTILE_DTYPE_INT64
                               ? load<true>(static_cast<const int64_t*>(view.data) + offset)
                               : load<true>(static_cast<const int32_t*>(view.data) + offset));
  }
};

}  // namespace ragtile
