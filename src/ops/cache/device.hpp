#pragma once

#include <cstddef>
#include <memory>

namespace ragtile {

using HostMemory = std::unique_ptr<std::byte, void (*)(std::byte*)>;

// What an expert cache needs of its device, besides the operations. A call's steps come in the
// order of their declarations.
class CacheDevice {
 public:
  virtual ~CacheDevice() = default;

  // The device can read it at the same address.
  virtual HostMemory allocate(size_t bytes) = 0;
  // Waits for all that the device has been given.
  virtual void synchronize() = 0;
  // These two take memory of either kind, and return when they are done.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void clear(void* memory, size_t bytes) = 0;

  // Puts a call after the previous one. Returns whether a graph is capturing it.
  virtual bool begin_call(void* /*stream*/) { return false; }
  // Returns a stream whose work runs beside the call's, until `join`.
  virtual void* fork(void* stream) { return stream; }
  virtual void join(void* /*stream*/) {}
  virtual void end_call(void* /*stream*/) {}
};

}  // namespace ragtile
