// From a problem to its kernel on Hopper. Each kernel family in ops/gemm_families.hpp needs an
// overload of `launch` here, and an instance of its kernel in instances/, or the library does not
// build.
#include "cuda/gemm/dispatch.hpp"

#include "cuda/gemm/sm90/launch.hpp"

namespace ragtile::gpu::sm90 {
namespace {

void launch_block_fp8(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  choose_fp8_geometry(problem.groups, problem.out.columns, sms, [&]<class Geometry>(Geometry) {
    launch_fp8_gemm<Geometry, MGrouped>(scope, problem, sms);
  });
}

void launch_block_fp8(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  choose_wide_or_paired(
      problem.gemm.groups, problem.gemm.b.rows, sms,
      [&]<class Geometry>(Geometry) { launch_gated_gemm<Geometry>(scope, problem, sms); });
}

template <class A, class B>
void launch_mixed_input(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  launch_mixed_input_gemm<A, B>(scope, problem, sms);
}

template <class A, class B>
void launch_mixed_input(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  launch_gated_mixed_input_gemm<A, B>(scope, problem, sms);
}

const QuantizedView& weights_of(const MGroupedGemm& problem) { return problem.weights; }
const QuantizedView& weights_of(const GatedGemm& problem) { return problem.gemm.weights; }

template <class A, class B, class Problem>
void launch(OperandFormats<A, B, BlockFp8Family>, const DeviceScope& scope, const Problem& problem,
            int sms) {
  launch_block_fp8(scope, problem, sms);
}

template <class A, class B, class Problem>
void launch(OperandFormats<A, B, RowScaledFp8Family>, const DeviceScope& scope,
            const Problem& problem, int sms) {
  is_mixed_input(weights_of(problem)) ? launch_mixed_input<A, B>(scope, problem, sms)
                                      : launch_block_fp8(scope, problem, sms);
}

template <class A, class B, class Problem>
void launch(OperandFormats<A, B, Bf16RowsFamily>, const DeviceScope& scope, const Problem& problem,
            int sms) {
  launch_mixed_input<A, B>(scope, problem, sms);
}

template <class A, class B>
void launch(OperandFormats<A, B, BlockFp8Family>, const DeviceScope& scope,
            const StreamingGemm& problem, int sms) {
  launch_streaming_fp8_gemm<B>(scope, problem, sms);
}

template <class A, class B>
void launch(OperandFormats<A, B, RowScaledFp8Family>, const DeviceScope& scope,
            const StreamingGemm& problem, int sms) {
  launch_streaming_fp8_gemm<B>(scope, problem, sms);
}

template <class A, class B>
void launch(OperandFormats<A, B, Bf16RowsFamily>, const DeviceScope& scope,
            const StreamingGemm& problem, int sms) {
  launch_streaming_mixed_input_gemm<B>(scope, problem, sms);
}

template <class Problem>
void launch_by_formats(FormatPair pair, const DeviceScope& scope, const Problem& problem, int sms) {
  visit_operand_formats(pair, [&](auto formats) { launch(formats, scope, problem, sms); });
}

}  // namespace

void run(const DeviceScope& scope, const StreamingGemm& problem, int sms) {
  launch_by_formats(problem.formats(), scope, problem, sms);
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (problem.groups.kind == Groups::Kind::kWhole && !problem.b.empty()) {
    const StreamingGemm dense = StreamingGemm::dense(problem);
    if (streaming::pays_for(dense, sms)) {
      return launch_by_formats(dense.formats(), scope, dense, sms);
    }
  }
  launch_by_formats(problem.formats(), scope, problem, sms);
}

void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms) {
  choose_wide_or_paired(
      KGrouped::output_rows(problem), problem.out.columns, sms,
      [&]<class Geometry>(Geometry) { launch_fp8_gemm<Geometry, KGrouped>(scope, problem, sms); });
}

void run(const DeviceScope& scope, const GatheringGemm& problem, int sms) {
  choose_wide_or_paired(
      problem.gemm.groups, problem.gemm.out.columns, sms,
      [&]<class Geometry>(Geometry) { launch_gathering_gemm<Geometry>(scope, problem, sms); });
}

void run(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  launch_by_formats(problem.gemm.formats(), scope, problem, sms);
}

}  // namespace ragtile::gpu::sm90
