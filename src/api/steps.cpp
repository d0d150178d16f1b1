#include "api/steps.hpp"

#include "api/calls.hpp"
#include "plan/arguments.hpp"
#include "plan/layer.hpp"

namespace ragtile::steps {
namespace {

plan::View view_of(const Tensor& tensor) { return plan::Argument(tensor, "a tensor").view(); }

plan::Routing routing_of(const Routing& routing) {
  const plan::View rows = view_of(routing.rows);
  return {static_cast<const int32_t*>(rows.data), rows.columns, view_of(routing.weights)};
}

template <class Make>
void run(const Tensor& out, void* stream, Make make_step) {
  detail::check(api::guarded([&] { api::run_on(out.device, stream, make_step()); }));
}

}  // namespace

void sort(const Tensor& ids, const Tensor& ends, const Tensor& rows, void* stream) {
  run(rows, stream, [&] {
    return plan::Sort{view_of(ids), view_of(ends).columns, static_cast<int32_t*>(ends.data),
                      static_cast<int32_t*>(rows.data)};
  });
}

void scatter(const Tensor& tokens, const Routing& routing, const Tensor& out,
             const Tensor& out_scales, void* stream) {
  if (out_scales.dtype == RAGTILE_DTYPE_NONE) {
    return run(out, stream,
               [&] { return plan::Scatter{view_of(tokens), view_of(out), routing_of(routing)}; });
  }
  run(out, stream, [&] {
    const plan::BlockFp8View rows{view_of(out), view_of(out_scales)};
    return plan::QuantizingScatter{view_of(tokens), rows, routing_of(routing)};
  });
}

void combine(const Tensor& rows, const Routing& routing, const Tensor& out, void* stream) {
  run(out, stream, [&] { return plan::Combine{view_of(out), view_of(rows), routing_of(routing)}; });
}

void slot_products(const Tensor& tokens, const Tensor& rows, const Routing& routing,
                   const Tensor& out, void* stream) {
  run(out, stream, [&] {
    return plan::SlotProducts{view_of(tokens), view_of(rows), routing_of(routing),
                              static_cast<float*>(out.data)};
  });
}

void gate(const Tensor& both, const Tensor& dy, const ragtile_gating& gating, const Tensor& out,
          void* stream) {
  const auto halves = [&](const Tensor& tensor) {
    return plan::Halves::of(view_of(tensor), gating.interleaved);
  };
  if (dy.dtype == RAGTILE_DTYPE_NONE) {
    return run(out, stream, [&] {
      return plan::Gate{{halves(both), plan::check_gating(gating)}, view_of(out)};
    });
  }
  run(out, stream, [&] {
    return plan::GateGradient{halves(both), view_of(dy), halves(out), plan::check_gating(gating)};
  });
}

void guard(const Tensor& sample_now, const Tensor& sample_then, const Tensor& numbers,
           const Tensor& out, void* stream) {
  run(out, stream, [&] {
    return plan::Guard{view_of(sample_now), view_of(sample_then), view_of(numbers), view_of(out)};
  });
}

}  // namespace ragtile::steps
