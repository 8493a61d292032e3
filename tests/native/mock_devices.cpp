// Makes torch believe in eight devices of a type that nothing else here uses.
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {
class EightDevices : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::XLA> {
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
};
}  // namespace

C10_REGISTER_GUARD_IMPL(XLA, EightDevices);
