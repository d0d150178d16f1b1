// Stands in for a libcuda.so.1 that supports only CUDA 11.4.
#include <string_view>

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned) { return 0; }

int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, void*) {
  const std::string_view wanted = name;
  *function = wanted == "cuInit"               ? reinterpret_cast<void*>(cuInit)
              : wanted == "cuDriverGetVersion" ? reinterpret_cast<void*>(cuDriverGetVersion)
              : wanted == "cuGetProcAddress"   ? reinterpret_cast<void*>(cuGetProcAddress_v2)
                                               : nullptr;
  return 0;
}
}
