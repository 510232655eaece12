// Every CUDA operator is its CPU kernel, run on aliases as late as the stream's order allows.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "memory.h"

namespace simulated {

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  check_context();
  if (to.numel() == 0) {
    return to;
  }
  auto stream = current_stream((to.is_cuda() ? to : from).get_device());
  auto target = cpu_alias(to);
  auto source = cpu_alias(from);
  target._set_conj(to.is_conj());
  source._set_conj(from.is_conj());
  source._set_neg(from.is_neg());
  enqueue(stream, [target, source] { target.copy_(source); });
  // Only a copy between cards, or one with pinned memory, returns before it is done.
  const Tensor& other = to.is_cuda() ? from : to;
  if (other.is_cpu() && !(non_blocking && pinned_block(other.storage().data()))) {
    drain(stream);
  }
  return to;
}

// One call of an operator, with its arguments translated for the CPU kernel.
class Launch {
 public:
  Launch(const OperatorHandle& op, Stack given) : op(op), given(std::move(given)) {
    for (size_t index = 0; index < this->given.size(); index++) {
      auto aliasing = op.schema().arguments()[index].alias_info();
      values.push_back(translate(this->given[index], aliasing && aliasing->isWrite()));
    }
    if (card < 0) {
      card = current_card;
    }
  }

  // A kernel that makes new tensors must run at once, since only it knows their shapes.
  void run() {
    for (auto& result : op.schema().returns()) {
      can_wait &= result.alias_info() != nullptr;
    }
    if (can_wait && !written.empty()) {
      enqueue(current_stream(card), [op = op, values = values]() mutable { op.callBoxed(&values); });
      return;
    }
    Lock lock(mutex);
    drain(current_stream(card));
    {
      AsKernel as_kernel;
      op.callBoxed(&values);
    }
    for (auto& [tensor, alias] : written) {
      bool resized = tensor.sizes() != alias.sizes();
      if (resized || tensor.storage().data() != alias.storage().data()) {
        tensor.resize_(alias.sizes());
        copy(tensor, alias, false);
      }
    }
  }

  IValue result(size_t index) const {
    if (auto aliasing = op.schema().returns()[index].alias_info()) {
      return argument_with(*aliasing);
    }
    auto& value = values[index];
    if (value.isTensor()) {
      return to_card(value.toTensor());
    }
    if (!value.isTensorList()) {
      return value;
    }
    List<Tensor> tensors;
    for (auto& tensor : value.toTensorVector()) {
      tensors.push_back(to_card(tensor));
    }
    return tensors;
  }

 private:
  OperatorHandle op;
  Stack given;
  Stack values;  // The CPU kernel's arguments; once it has run, its results.
  std::vector<std::pair<Tensor, Tensor>> written;  // Each with its alias.
  int card = -1;
  bool can_wait = true;

  IValue translate(const IValue& value, bool writes) {
    if (value.isTensor()) {
      auto& tensor = value.toTensor();
      bool is_number = tensor.defined() && tensor.is_cpu() && tensor.dim() == 0 && !writes;
      return is_number ? snapshot(tensor) : to_cpu(tensor, writes);
    }
    if (value.isTensorList()) {
      List<Tensor> tensors;
      for (auto& tensor : value.toTensorVector()) {
        tensors.push_back(to_cpu(tensor, writes));
      }
      return tensors;
    }
    if (value.isOptionalTensorList()) {
      List<std::optional<Tensor>> tensors;
      for (auto& tensor : value.toOptionalTensorVector()) {
        tensors.push_back(tensor ? std::optional(to_cpu(*tensor, writes)) : std::nullopt);
      }
      return tensors;
    }
    if (value.isDevice()) {
      card = card_of(value.toDevice());
      return Device(kCPU);
    }
    return value;
  }

  // A number goes to a kernel by value.
  static Tensor snapshot(const Tensor& number) {
    AsKernel as_kernel;
    auto clone = number.clone();
    clone.unsafeGetTensorImpl()->set_wrapped_number(number.unsafeGetTensorImpl()->is_wrapped_number());
    return clone;
  }

  Tensor to_cpu(const Tensor& tensor, bool writes) {
    if (!tensor.defined()) {
      return tensor;
    }
    auto& name = op.schema().name();
    if (!tensor.is_cuda()) {
      bool allowed = tensor.dim() == 0 || name.find("index") != std::string::npos;
      TORCH_CHECK(allowed, "Expected all tensors to be on the same device: ", name);
      can_wait = false;
      return tensor;
    }
    bool same_card = card < 0 || card == tensor.get_device();
    TORCH_CHECK(same_card, "Expected all tensors to be on the same device: ", name);
    card = tensor.get_device();
    auto alias = cpu_alias(tensor);
    if (writes) {
      written.emplace_back(tensor, alias);
      can_wait &= tensor.numel() > 0;  // The kernel may resize an empty `out`.
    }
    return alias;
  }

  // The result is known already, but arrives only in the stream's order.
  Tensor to_card(const Tensor& result) const {
    if (!result.defined()) {
      return result;
    }
    Device device(kCUDA, card);
    auto tensor = result.is_non_overlapping_and_dense()
        ? empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {})
        : empty(result.sizes(), result.scalar_type(), {}, device, {}, {});
    enqueue(current_stream(card), [alias = cpu_alias(tensor), result] { alias.copy_(result); });
    return tensor;
  }

  const IValue& argument_with(const AliasInfo& aliasing) const {
    for (size_t index = 0; index < given.size(); index++) {
      auto other = op.schema().arguments()[index].alias_info();
      if (other && *other == aliasing) {
        return given[index];
      }
    }
    TORCH_CHECK(false, "Simulated CUDA cannot run ", op.schema().name());
  }
};

// These change only sizes and strides, so their CPU versions take CUDA tensors as they are.
const std::set<std::string> RESHAPING{
    "aten::_reshape_alias", "aten::as_strided", "aten::is_set_to",
    "aten::resize_",        "aten::set_",       "aten::unfold",
    "aten::view",           "aten::view_as_complex", "aten::view_as_real"};

void run_any_operator(const OperatorHandle& op, Stack* stack) {
  auto& name = op.schema().name();
  auto first = stack->end() - op.schema().arguments().size();
  if (RESHAPING.count(name)) {
    auto tensor = first->toTensor();
    OnCard on_card(tensor.device());
    if (name == "aten::resize_" && tensor.numel() > 0) {  // It copies the old contents.
      drain(current_stream(current_card));
    }
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    return;
  }
  Stack given(first, stack->end());
  stack->erase(first, stack->end());
  if (name == "aten::record_stream") {  // No block is reused while a job needs it.
    return;
  }
  check_context();
  Launch launch(op, std::move(given));
  launch.run();
  for (size_t index = 0; index < op.schema().returns().size(); index++) {
    stack->push_back(launch.result(index));
  }
}

}  // namespace simulated
