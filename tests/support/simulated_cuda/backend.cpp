// Registers the simulation as the CUDA backend of a CPU build of torch.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernels.h"

namespace simulated {

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  SetAllocator(kCUDA, &card_allocator);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_any_operator>());
}

// For startup/simulated_torch_cuda.py.
extern "C" {

int64_t simulated_used_bytes() {
  return used_bytes;
}

int64_t simulated_pinned_bytes() {
  return pinned_bytes;
}

int64_t simulated_touched_cards() {
  return touched_cards;
}

void simulated_limit_bytes(int64_t nbytes) {
  limit_bytes = nbytes;
}

void simulated_break_context() {
  context_is_broken = true;
}

// False if the card is full: an exception cannot cross ctypes.
bool simulated_resize(StorageImpl* storage, int64_t nbytes) {
  OnCard on_card(storage->device());
  try {
    auto data = card_allocator.allocate(nbytes);
    if (size_t kept = std::min<size_t>(nbytes, storage->nbytes())) {
      drain(current_stream(current_card));
      memcpy(data.get(), storage->data(), kept);
    }
    storage->set_data_ptr_noswap(std::move(data));
  } catch (const OutOfMemoryError&) {
    return false;
  }
  storage->set_nbytes(nbytes);
  return true;
}

}  // extern "C"

}  // namespace simulated

namespace at {

// torch looks the hooks up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}

  bool hasCUDA() const override {
    return true;
  }

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasPrimaryContext(DeviceIndex card) const override {
    return (simulated::touched_cards >> card) & 1;
  }

  bool isPinnedPtr(const void* pointer) const override {
    return simulated::pinned_block(pointer) != nullptr;
  }

  Allocator* getPinnedMemoryAllocator() const override {
    return &simulated::pinned_allocator;
  }

  Allocator* getCUDADeviceAllocator() const override {
    return &simulated::card_allocator;
  }

  DeviceIndex deviceCount() const override {
    return simulated::card_count();
  }

  DeviceIndex getCurrentDevice() const override {
    return simulated::current_card;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace c10d {

// DDP's reducer needs a timer for each kind of device.
struct NoTimer : Timer {
  explicit NoTimer(c10::Device) {}

  std::optional<int64_t> measureDifference(Event, Event) override {
    return std::nullopt;
  }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);

}  // namespace c10d
