// The two sets of GEMM kernels. Each serves every problem, so all GPUs run the same plans.
#pragma once

#include "ops/moe/plan.hpp"

namespace ragtile::gpu {

class DeviceScope;

namespace sm90 {
void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms);
}  // namespace sm90

namespace sm80 {
void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms);
}  // namespace sm80

}  // namespace ragtile::gpu
