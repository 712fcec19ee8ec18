// The device as torch sees it. Its memory is the host's, so CPU kernels can run on it.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "order.h"

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kType, 0);

// While one lives, this thread's operators are the simulator's own business: nothing observes or differentiates them.
class Inside {
 public:
  Inside() { pause_host_time(); }
  ~Inside() { resume_host_time(); }

 private:
  at::DisableRecordFunctionGuard unobserved_;
  c10::impl::ExcludeDispatchKeyGuard plain_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
};

at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
// A CPU tensor on the same memory. It keeps the bytes valid, but not the allocation.
at::Tensor on_host(const at::Tensor& tensor);
// Adds nothing for an empty tensor, or one in pageable memory.
void add_use(std::vector<Use>& uses, const at::Tensor& tensor, bool written);

// Makes the operators of this namespace that have a CPU kernel, and no kernel here yet, run on the device.
void adopt_operators(const std::string& name_space);
// For code that goes through raw pointers, which no operator shows.
void declare_access(const std::string& name, const std::vector<at::Tensor>& read,
                    const std::vector<at::Tensor>& written);

}  // namespace sim
