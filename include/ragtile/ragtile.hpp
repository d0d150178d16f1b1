// The C interface with references in place of pointers and exceptions in place of statuses.
#pragma once

#include <ragtile/expert_cache.h>
#include <ragtile/ragtile.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

namespace ragtile {

using Device = ragtile_device;
using Tensor = ragtile_tensor;
using Quantized = ragtile_quantized;
using QuantizeOptions = ragtile_quantize_options;
using GemmOptions = ragtile_gemm_options;
using WeightGradientOptions = ragtile_weight_gradient_options;
using LinearOptions = ragtile_linear_options;
using RouteOptions = ragtile_route_options;
using MoeOptions = ragtile_moe_options;
using MoeGradients = ragtile_moe_gradients;

class Error : public std::runtime_error {
 public:
  Error(ragtile_status status, const char* message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] ragtile_status status() const noexcept { return status_; }

 private:
  ragtile_status status_;
};

namespace detail {

inline void check(ragtile_status status) {
  if (status != RAGTILE_OK) throw Error(status, ragtile_last_error());
}

}  // namespace detail

// Describes contiguous memory: `tensor(pointer, RAGTILE_DTYPE_FLOAT32, {rows, columns})`.
template <std::size_t kRank>
  requires(kRank <= RAGTILE_MAX_RANK)
Tensor tensor(void* data, ragtile_dtype dtype, const std::int64_t (&shape)[kRank],
              Device device = {}) {
  Tensor result{data, dtype, device, static_cast<std::int32_t>(kRank), {}, {}};
  std::int64_t stride = 1;
  for (std::size_t axis = kRank; axis-- > 0;) {
    result.shape[axis] = shape[axis];
    result.strides[axis] = stride;
    stride *= shape[axis];
  }
  return result;
}

inline bool supports(Device device, ragtile_format a, ragtile_format b) {
  return ragtile_supports(device, a, b);
}

inline void quantize(const Tensor& x, const Quantized& out, const QuantizeOptions& options = {},
                     void* stream = nullptr) {
  detail::check(ragtile_quantize(&x, &out, &options, stream));
}

inline void dequantize(const Quantized& q, const Tensor& out, void* stream = nullptr) {
  detail::check(ragtile_dequantize(&q, &out, stream));
}

inline void grouped_gemm(const Quantized& a, const Quantized& b, const Tensor& offs,
                         const Tensor& out, const GemmOptions& options = {},
                         void* stream = nullptr) {
  detail::check(ragtile_grouped_gemm(&a, &b, &offs, &out, &options, stream));
}

inline void masked_grouped_gemm(const Quantized& a, const Quantized& b, const Tensor& counts,
                                const Tensor& out, const GemmOptions& options = {},
                                void* stream = nullptr) {
  detail::check(ragtile_masked_grouped_gemm(&a, &b, &counts, &out, &options, stream));
}

inline void gemm(const Quantized& a, const Quantized& b, const Tensor& out,
                 const GemmOptions& options = {}, void* stream = nullptr) {
  detail::check(ragtile_gemm(&a, &b, &out, &options, stream));
}

inline std::size_t linear_workspace_size(const Tensor& x, const Quantized& weight,
                                         const LinearOptions& options = {}) {
  std::size_t bytes = 0;
  detail::check(ragtile_linear_workspace_size(&x, &weight, &options, &bytes));
  return bytes;
}

inline void linear(const Tensor& x, const Quantized& weight, const Tensor& out, void* workspace,
                   std::size_t workspace_bytes, const LinearOptions& options = {},
                   void* stream = nullptr) {
  detail::check(ragtile_linear(&x, &weight, &out, workspace, workspace_bytes, &options, stream));
}

inline std::size_t route_workspace_size(const Tensor& hidden, const Tensor& weight,
                                        const RouteOptions& options = {}) {
  std::size_t bytes = 0;
  detail::check(ragtile_route_workspace_size(&hidden, &weight, &options, &bytes));
  return bytes;
}

inline void route(const Tensor& hidden, const Tensor& weight, const Tensor& topk_weights,
                  const Tensor& topk_ids, void* workspace, std::size_t workspace_bytes,
                  const RouteOptions& options = {}, void* stream = nullptr) {
  detail::check(ragtile_route(&hidden, &weight, &topk_weights, &topk_ids, workspace,
                              workspace_bytes, &options, stream));
}

// Any of the three pointers may be null.
inline void quantize_both_ways(const Tensor& x, const Tensor* offs, const Quantized* out,
                               const Quantized* transposed, const QuantizeOptions& options = {},
                               void* stream = nullptr) {
  detail::check(ragtile_quantize_both_ways(&x, offs, out, transposed, &options, stream));
}

inline void requantize_transposed(const Quantized& weights, const Quantized& transposed,
                                  void* stream = nullptr) {
  detail::check(ragtile_requantize_transposed(&weights, &transposed, stream));
}

inline void weight_gradient(const Quantized& dy, const Quantized& x, const Tensor& offs,
                            const Tensor& out, const WeightGradientOptions& options = {},
                            void* stream = nullptr) {
  detail::check(ragtile_weight_gradient(&dy, &x, &offs, &out, &options, stream));
}

inline void bias_gradient(const Tensor& dy, const Tensor& offs, const Tensor& out,
                          void* stream = nullptr) {
  detail::check(ragtile_bias_gradient(&dy, &offs, &out, stream));
}

inline std::size_t moe_workspace_size(const Tensor& hidden, const Quantized& gate_up,
                                      const Quantized& down, const Tensor& topk_ids,
                                      const MoeOptions& options = {}) {
  std::size_t bytes = 0;
  detail::check(ragtile_moe_workspace_size(&hidden, &gate_up, &down, &topk_ids, &options, &bytes));
  return bytes;
}

inline void moe(const Tensor& hidden, const Quantized& gate_up, const Quantized& down,
                const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& out,
                void* workspace, std::size_t workspace_bytes, const MoeOptions& options = {},
                void* stream = nullptr) {
  detail::check(ragtile_moe(&hidden, &gate_up, &down, &topk_ids, &topk_weights, &out, workspace,
                            workspace_bytes, &options, stream));
}

inline std::size_t moe_backward_workspace_size(const Tensor& dy, const Tensor* hidden,
                                               const Quantized* gate_up_transposed,
                                               const Quantized* down_transposed,
                                               const Tensor& topk_weights,
                                               const MoeGradients& gradients,
                                               const MoeOptions& options) {
  std::size_t bytes = 0;
  detail::check(ragtile_moe_backward_workspace_size(&dy, hidden, gate_up_transposed,
                                                    down_transposed, &topk_weights, &gradients,
                                                    &options, &bytes));
  return bytes;
}

inline void moe_backward(const Tensor& dy, const Tensor* hidden,
                         const Quantized* gate_up_transposed, const Quantized* down_transposed,
                         const Tensor& topk_weights, const MoeGradients& gradients, void* workspace,
                         std::size_t workspace_bytes, const MoeOptions& options,
                         void* stream = nullptr) {
  detail::check(ragtile_moe_backward(&dy, hidden, gate_up_transposed, down_transposed,
                                     &topk_weights, &gradients, workspace, workspace_bytes,
                                     &options, stream));
}

inline std::size_t masked_moe_workspace_size(const Tensor& hidden, const Quantized& gate_up,
                                             const Quantized& down, const MoeOptions& options) {
  std::size_t bytes = 0;
  detail::check(ragtile_masked_moe_workspace_size(&hidden, &gate_up, &down, &options, &bytes));
  return bytes;
}

inline void masked_moe(const Tensor& hidden, const Quantized& gate_up, const Quantized& down,
                       const Tensor& counts, const Tensor& out, void* workspace,
                       std::size_t workspace_bytes, const MoeOptions& options,
                       void* stream = nullptr) {
  detail::check(ragtile_masked_moe(&hidden, &gate_up, &down, &counts, &out, workspace,
                                   workspace_bytes, &options, stream));
}

// Owns a ragtile_expert_cache.
class ExpertCache {
 public:
  ExpertCache(void* pool, std::size_t pool_bytes, Device device) {
    ragtile_expert_cache* cache = nullptr;
    detail::check(ragtile_expert_cache_create(pool, pool_bytes, device, &cache));
    cache_.reset(cache);
  }

  static std::size_t size_for(const Quantized& gate_up, const Quantized& down, int32_t experts) {
    std::size_t bytes = 0;
    detail::check(ragtile_expert_cache_size(&gate_up, &down, experts, &bytes));
    return bytes;
  }

  std::pair<Quantized, Quantized> add(const Quantized& gate_up, const Quantized& down) {
    std::pair<Quantized, Quantized> cached;
    detail::check(
        ragtile_expert_cache_add(cache_.get(), &gate_up, &down, &cached.first, &cached.second));
    return cached;
  }

  void update(const Quantized& cached, const Quantized& source) {
    detail::check(ragtile_expert_cache_update(cache_.get(), &cached, &source));
  }

  [[nodiscard]] ragtile_expert_cache_stats stats() const {
    ragtile_expert_cache_stats stats{};
    detail::check(ragtile_expert_cache_read_stats(cache_.get(), &stats));
    return stats;
  }

 private:
  std::unique_ptr<ragtile_expert_cache, void (*)(ragtile_expert_cache*)> cache_{
      nullptr, ragtile_expert_cache_destroy};
};

}  // namespace ragtile
