// The parts of torch's CUDA runtime that its C++ calls: for futures, autograd and DDP's reducer.
// Each is passed on to `runtime.py`. A stream's id is its handle in the GPU double.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

namespace {

// In the order of CALLS in runtime.py.
enum Call {
  COUNT, GET_DEVICE, SET_DEVICE, NEW_STREAM, STREAM_DONE, SYNCHRONIZE_STREAM, NEW_EVENT,
  DESTROY_EVENT, RECORD, WAIT_EVENT, EVENT_DONE, SYNCHRONIZE_EVENT, ALLOCATE, FREE, RECORD_STREAM,
};

int64_t (*python)(int, int64_t, int64_t, int64_t);
thread_local StreamId current[64];

int64_t ask(Call call, int64_t a = 0, int64_t b = 0, int64_t c = 0) {
  int64_t answer = python ? python(call, a, b, c) : 0;
  TORCH_CHECK(answer >= 0, "the GPU double refused call ", call);
  return answer;
}

Device gpu(int64_t index) { return Device(kCUDA, index); }
int64_t index_of(Device device) { return device.has_index() ? device.index() : ask(GET_DEVICE); }
Stream stream(Device device, StreamId id) {
  return Stream(Stream::UNSAFE, gpu(index_of(device)), id);
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return ask(COUNT); }
  Device getDevice() const override { return gpu(ask(GET_DEVICE)); }
  Device exchangeDevice(Device device) const override {
    return gpu(ask(SET_DEVICE, index_of(device)));
  }
  void setDevice(Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { exchangeDevice(device); }

  Stream getStream(Device d) const override { return stream(d, current[index_of(d)]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override {
    return stream(d, ask(NEW_STREAM, index_of(d)));
  }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device(), std::exchange(current[s.device_index()], s.id()));
  }
  bool queryStream(const Stream& s) const override {
    return ask(STREAM_DONE, s.id(), s.device_index());
  }
  void synchronizeStream(const Stream& s) const override {
    ask(SYNCHRONIZE_STREAM, s.id(), s.device_index());
  }

  void record(void** event, const Stream& s, DeviceIndex, EventFlag) const override {
    if (!*event)
      *event = (void*)ask(NEW_EVENT, 0, s.device_index());
    ask(RECORD, (int64_t)*event, s.device_index(), s.id());
  }
  void block(void* event, const Stream& s) const override {
    if (event)
      ask(WAIT_EVENT, (int64_t)event, s.device_index(), s.id());
  }
  bool queryEvent(void* event) const override { return !event || ask(EVENT_DONE, (int64_t)event); }
  void synchronizeEvent(void* event) const override {
    if (event)
      ask(SYNCHRONIZE_EVENT, (int64_t)event);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    ask(DESTROY_EVENT, (int64_t)event);
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& s) const override {
    ask(RECORD_STREAM, (int64_t)data.get(), s.id());
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
  DeviceIndex deviceCount() const override { return ask(COUNT); }
  DeviceIndex getCurrentDevice() const override { return ask(GET_DEVICE); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void connect_python(decltype(python) function) { python = function; }

// Gives a meta tensor memory on the current stream of a GPU.
extern "C" void materialize(TensorImpl* tensor, int device) {
  size_t size = tensor->storage().nbytes();
  void* address = size ? (void*)ask(ALLOCATE, size, device, current[device]) : nullptr;
  DataPtr data(address, address, [](void* freed) { ask(FREE, (int64_t)freed); }, gpu(device));
  tensor->_change_backend_component_keys(gpu(device));
  tensor->set_storage_keep_dtype(Storage(Storage::use_byte_size_t(), size, std::move(data)));
}
