// Cards, streams and events. A stream is a queue whose jobs run only when something waits for it.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace simulated {

using namespace c10;

constexpr int MAX_CARDS = 2;

struct Queue {
  std::deque<std::function<void()>> jobs;
  uint64_t queued = 0;
  uint64_t done = 0;
};

// What an event remembers: how much had been queued on a stream.
struct Mark {
  Stream stream;
  uint64_t position;
};

using Lock = std::lock_guard<std::recursive_mutex>;

// Never destroyed, because threads may outlive the statics.
auto& mutex = *new std::recursive_mutex;
auto& queues = *new std::unordered_map<Stream, Queue>;

thread_local int current_card = 0;
thread_local StreamId current_stream_ids[MAX_CARDS] = {};
std::atomic<StreamId> last_stream_id{0};
std::atomic<bool> context_is_broken{false};
std::atomic<int> touched_cards{0};  // One bit for each card that a driver would have a context on.

int card_count() {
  return std::min(MAX_CARDS, atoi(getenv("SIMULATED_CUDA_CARDS")));
}

int card_of(Device device) {
  return device.has_index() ? device.index() : current_card;
}

void touch(int card) {
  touched_cards |= 1 << card;
}

void check_card(int card) {
  TORCH_CHECK(card < card_count(), "CUDA error: invalid device ordinal");
}

void check_context() {
  TORCH_CHECK(!context_is_broken, "CUDA error: device-side assert triggered");
}

Stream make_stream(int card, StreamId id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, card), id);
}

Stream current_stream(int card) {
  return make_stream(card, current_stream_ids[card]);
}

// A kernel knows nothing of autograd, autocast or the Python modes of the thread that runs it.
struct AsKernel {
  InferenceMode no_autograd;
  impl::ExcludeDispatchKeyGuard no_modes{autocast_dispatch_keyset | python_ks};
};

void enqueue(Stream stream, std::function<void()> job) {
  Lock lock(mutex);
  touch(stream.device_index());
  queues[stream].jobs.push_back(std::move(job));
  queues[stream].queued++;
}

void drain(Stream stream, uint64_t position = UINT64_MAX) {
  Lock lock(mutex);
  AsKernel as_kernel;
  auto& queue = queues[stream];
  while (queue.done < position && !queue.jobs.empty()) {
    auto job = std::move(queue.jobs.front());
    queue.jobs.pop_front();
    queue.done++;
    job();
  }
}

// Makes a card current for a scope.
struct OnCard {
  int previous = current_card;

  explicit OnCard(std::optional<Device> device) {
    int card = device ? card_of(*device) : current_card;
    check_card(card);
    touch(card);
    current_card = card;
  }

  ~OnCard() {
    current_card = previous;
  }
};

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override {
    return kCUDA;
  }

  DeviceIndex deviceCount() const noexcept override {
    return card_count();
  }

  Device getDevice() const override {
    return Device(kCUDA, current_card);
  }

  // Since CUDA 12, switching to a card makes a context on it.
  void setDevice(Device device) const override {
    int card = card_of(device);
    check_card(card);
    if (card != current_card) {
      touch(card);
    }
    current_card = card;
  }

  // torch's guards switch back with this, which makes no context.
  void uncheckedSetDevice(Device device) const noexcept override {
    current_card = card_of(device);
  }

  Device exchangeDevice(Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return current_stream(card_of(device));
  }

  Stream getDefaultStream(Device device) const override {
    return make_stream(card_of(device), 0);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    touch(card_of(device));
    return make_stream(card_of(device), ++last_stream_id);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    auto previous = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return previous;
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    check_context();
    Lock lock(mutex);
    touch(stream.device_index());
    delete static_cast<Mark*>(*event);
    *event = new Mark{stream, queues[stream].queued};
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    if (auto mark = static_cast<Mark*>(event)) {
      enqueue(stream, [mark = *mark] { drain(mark.stream, mark.position); });
    }
  }

  void synchronizeEvent(void* event) const override {
    check_context();
    if (auto mark = static_cast<Mark*>(event)) {
      drain(mark->stream, mark->position);
    }
  }

  void synchronizeStream(const Stream& stream) const override {
    check_context();
    touch(stream.device_index());
    drain(stream);
  }

  void synchronizeDevice(DeviceIndex card) const override {
    check_context();
    touch(card);
    for (StreamId id = 0; id <= last_stream_id; id++) {
      drain(make_stream(card, id));
    }
  }

  // Asking counts as waiting, or a loop that polls would never end.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  double elapsedTime(void*, void*, DeviceIndex) const override {
    return 1;
  }
};

}  // namespace simulated
