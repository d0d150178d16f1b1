#include "api/internal.hpp"

#include "api/calls.hpp"
#include "ops/arguments.hpp"
#include "ops/moe/layer.hpp"

namespace ragtile::internal {
namespace {

View view_of(const Tensor& tensor) { return Argument(tensor, "a tensor").view(); }

Routing routing_of(const SlotRouting& routing) {
  const View rows = view_of(routing.slot_rows);
  return {static_cast<const int32_t*>(rows.data), rows.columns, view_of(routing.weights)};
}

template <class Make>
void run(const Tensor& out, void* stream, Make make_op) {
  detail::check(api::guarded([&] { api::run_on(out.device, stream, make_op()); }));
}

}  // namespace

bool has_aligned_rows(const Tensor& tensor) { return has_gemm_layout(view_of(tensor)); }

std::string_view gemm_kernels(Device device) {
  std::string_view name = "cpu";
  if (api::is_cpu(device)) return name;
  detail::check(api::guarded([&] {
    api::on_gpu(device, nullptr, [&](auto queue) {
      name = gpu::gemm_kernels(queue.device) == gpu::GemmKernels::kHopper ? "hopper" : "portable";
    });
  }));
  return name;
}

void sort(const Tensor& ids, const Tensor& ends, const Tensor& slot_rows, void* stream) {
  run(slot_rows, stream, [&] {
    return Sort{{static_cast<int32_t*>(ends.data), static_cast<int32_t*>(slot_rows.data)},
                {view_of(ids), view_of(ends).columns}};
  });
}

void merge_runs(const Tensor& counts, const Tensor& routing, void* stream) {
  run(routing, stream, [&] {
    const int32_t experts = view_of(counts).columns;
    const int32_t rows = (view_of(routing).columns - experts) / 2;
    return MergeRuns{SortedSlots::packed_in(view_of(routing), experts, rows), view_of(counts)};
  });
}

void scatter(const Tensor& tokens, const SlotRouting& routing, const Tensor& out,
             const Tensor& out_scales, void* stream) {
  if (out_scales.dtype == RAGTILE_DTYPE_NONE) {
    return run(out, stream,
               [&] { return Scatter{view_of(tokens), view_of(out), routing_of(routing)}; });
  }
  run(out, stream, [&] {
    const BlockFp8View rows{view_of(out), view_of(out_scales)};
    return QuantizingScatter{view_of(tokens), rows, routing_of(routing)};
  });
}

void combine(const Tensor& rows, const SlotRouting& routing, const Tensor& out, void* stream) {
  run(out, stream, [&] { return Combine{view_of(out), view_of(rows), routing_of(routing)}; });
}

void refresh(const Tensor& weight, const Quantized& out, const Quantized* transposed,
             const Tensor& fingerprints, RefreshOptions options, void* stream) {
  run(weight, stream, [&] {
    const Refresh problem{check_both_ways(weight, {}, &out, transposed, {}),
                          static_cast<uint32_t*>(fingerprints.data), options.rounding,
                          options.reads_all, options.only_records};
    require(view_of(fingerprints).columns >= problem.strips(), "fingerprints has ",
            view_of(fingerprints).columns, " entries; this weight needs ", problem.strips());
    return problem;
  });
}

}  // namespace ragtile::internal
