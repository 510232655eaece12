// Card memory and pinned memory. Both are host memory that reads as NaN until it is written.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>

#include "streams.h"

namespace simulated {

using at::Tensor;

// Queued jobs share a block with its tensor, so it outlives the tensor until they have run.
using Block = std::shared_ptr<char>;

struct Allocation {
  Block block;
  size_t nbytes;
};

Allocation* new_allocation(size_t nbytes) {
  Block block(static_cast<char*>(alloc_cpu(nbytes)), free_cpu);
  std::fill_n(block.get(), nbytes, '\xff');
  return new Allocation{block, nbytes};
}

struct HostBacked : Allocator {
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
};

std::atomic<int64_t> used_bytes{0};
std::atomic<int64_t> limit_bytes{INT64_MAX};

struct CardAllocator : HostBacked {
  DataPtr allocate(size_t nbytes) override {
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        nbytes == 0 || used_bytes + static_cast<int64_t>(nbytes) <= limit_bytes,
        "CUDA out of memory. Tried to allocate ", nbytes, " bytes");
    used_bytes += nbytes;
    auto allocation = new_allocation(nbytes);
    return {allocation->block.get(), allocation, release, Device(kCUDA, current_card)};
  }

  static void release(void* context) {
    auto allocation = static_cast<Allocation*>(context);
    used_bytes -= allocation->nbytes;
    delete allocation;
  }
} card_allocator;

// A lock of its own: Python frees tensors while it holds the GIL, which a kernel may need.
auto& pinned_mutex = *new std::recursive_mutex;
auto& pinned_allocations = *new std::map<const char*, Allocation*>;
auto& idle_pinned_blocks = *new std::map<size_t, int>;  // How many of each size.
std::atomic<int64_t> pinned_bytes{0};

// Counts as torch's does: it rounds a block up to a power of two, and never gives one back.
struct PinnedAllocator : HostBacked {
  DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) {
      return {nullptr, Device(kCPU)};
    }
    Lock lock(pinned_mutex);
    if (!touched_cards) {  // torch borrows any context that there is.
      touch(current_card);
    }
    size_t rounded = std::bit_ceil(nbytes);
    if (idle_pinned_blocks[rounded] > 0) {
      idle_pinned_blocks[rounded]--;
    } else {
      pinned_bytes += rounded;
    }
    auto allocation = new_allocation(nbytes);
    pinned_allocations[allocation->block.get()] = allocation;
    return {allocation->block.get(), allocation, release, Device(kCPU)};
  }

  static void release(void* context) {
    Lock lock(pinned_mutex);
    auto allocation = static_cast<Allocation*>(context);
    idle_pinned_blocks[std::bit_ceil(allocation->nbytes)]++;
    pinned_allocations.erase(allocation->block.get());
    delete allocation;
  }
} pinned_allocator;

// The pinned block that holds an address, if there is one.
Block pinned_block(const void* pointer) {
  Lock lock(pinned_mutex);
  auto address = static_cast<const char*>(pointer);
  auto after = pinned_allocations.upper_bound(address);
  if (after == pinned_allocations.begin()) {
    return nullptr;
  }
  auto [start, allocation] = *std::prev(after);
  return address < start + allocation->nbytes ? allocation->block : nullptr;
}

Block block_of(const Storage& storage) {
  auto allocation = storage.data_ptr().cast_context<Allocation>(CardAllocator::release);
  return allocation ? allocation->block : pinned_block(storage.data());
}

// The same memory as a CPU tensor, for CPU kernels to work on.
Tensor cpu_alias(const Tensor& tensor) {
  auto& storage = tensor.storage();
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  DataPtr data(storage.mutable_data(), new Block(block_of(storage)), release, Device(kCPU));
  Storage shared(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<TensorImpl>(
      std::move(shared), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

Tensor empty(
    IntArrayRef sizes,
    std::optional<ScalarType> dtype,
    std::optional<Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pinned*/,
    std::optional<MemoryFormat> format) {
  OnCard on_card(device);
  return at::detail::empty_generic(
      sizes, &card_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(
    IntArrayRef sizes,
    IntArrayRef strides,
    std::optional<ScalarType> dtype,
    std::optional<Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pinned*/) {
  OnCard on_card(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &card_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

}  // namespace simulated
