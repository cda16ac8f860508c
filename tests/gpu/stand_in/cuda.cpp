// As much of CUDA as PyTorch needs to train. Copies are real, and kernels compute nothing.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <string>

#include "stream.h"

namespace {

struct Event {
  Stream* stream = nullptr;
  size_t position = 0;
  Graph* capture = nullptr;
};

// They are never freed, since PyTorch calls in while the process exits.
auto& streams = *new std::deque<Stream>(1);
auto& streams_mutex = *new std::mutex;
std::vector<const void*>& sleep_kernels() {
  static auto& kernels = *new std::vector<const void*>;
  return kernels;
}

std::atomic<Graph*> open_capture;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local int device;
thread_local cudaStream_t next_launch;

std::vector<Stream*> all_streams() {
  std::lock_guard lock(streams_mutex);
  std::vector<Stream*> all;
  for (Stream& each : streams) all.push_back(&each);
  return all;
}

// CUDA would spoil the capture. This ends the process, so that no test can miss it.
void refuse_during_capture(const char* call) {
  if (open_capture && capture_mode == cudaStreamCaptureModeGlobal) {
    fprintf(stderr, "stand-in: %s was called during a graph capture\n", call);
    abort();
  }
}

template <class T, class Value>
cudaError_t give(T* place, Value value) {
  if (place) *place = (T)value;
  return cudaSuccess;
}

cudaError_t on(cudaStream_t stream, Task task) {
  Stream::of(stream).add(task);
  return cudaSuccess;
}

}  // namespace

// The default stream has the handles 0 to 2.
Stream& Stream::of(cudaStream_t handle) {
  static Stream& standard = streams.front();
  return size_t(handle) > 2 ? *(Stream*)handle : standard;
}

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  std::string visible = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
  return give(count, std::count(visible.begin(), visible.end(), ',') + !visible.empty());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int index) {
  *found = {.name = "stand-in"};
  found->major = 9;
  found->pciBusID = 0x20 - index;  // CUDA's order need not be that of the bus.
  found->totalGlobalMem = 1L << 34;
  found->sharedMemPerBlock = 48 * 1024;
  found->warpSize = found->multiProcessorCount = 32;
  found->maxThreadsPerBlock = found->maxThreadsPerMultiProcessor = 1024;
  std::fill_n(found->maxThreadsDim, 3, 1024);
  std::fill_n(found->maxGridSize, 3, 65535);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  for (Stream* each : all_streams()) each->wait_for(each->end());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) { return give(&device, index); }
cudaError_t cudaGetDevice(int* index) { return give(index, device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return give(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// The driver

int cuCtxGetCurrent(void** context) { return give(context, &device); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return give(flags, 0), give(is_active, 1); }

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  return give(result, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Memory

cudaError_t cudaMalloc(void** memory, size_t size) { return give(memory, aligned_alloc(512, (size | 511) + 1)); }
cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) { return cudaMalloc(memory, size); }
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return getenv("STAND_IN_NO_PINS") ? cudaErrorMemoryAllocation : cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaFree(void* memory) { return cudaDeviceSynchronize(), free(memory), cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) { return give(unused, 1L << 34), give(total, 1L << 34); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) { return *found = {}, cudaSuccess; }

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return on(stream, [=] { memset(target, value, size); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  // A copy to the host takes a microsecond for each byte beyond STAND_IN_SLOW_BYTES, if that is set.
  const char* slow = kind == cudaMemcpyDeviceToHost ? getenv("STAND_IN_SLOW_BYTES") : nullptr;
  std::chrono::microseconds time(slow ? std::max(long(size) - atol(slow), 0L) : 0);
  if (kind != cudaMemcpyHostToDevice) return on(stream, [=] { std::this_thread::sleep_for(time), memmove(target, source, size); });
  return on(stream, [target, staged = std::string((char*)source, size)] { staged.copy((char*)target, staged.size()); });
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, size, kind, nullptr), cudaStreamSynchronize(nullptr);
}

// Kernels. Only that of torch.cuda._sleep does anything: it takes a nanosecond for each cycle.

void __cudaRegisterFunction(void*, const void* kernel, void*, const char* name) {
  if (strstr(name, "spin_kernel")) sleep_kernels().push_back(kernel);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  bool sleeps = std::count(sleep_kernels().begin(), sleep_kernels().end(), kernel);
  std::chrono::nanoseconds time(sleeps ? *(int64_t*)arguments[0] : 0);
  return on(stream, [time] { std::this_thread::sleep_for(time); });
}

cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

int __cudaGetKernel(void** kernel, void* function) { return give(kernel, function); }
int __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return give(&next_launch, stream); }
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) { return give(stream, next_launch); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return cudaSuccess; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) { return on(stream, [=] { call(data); }); }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 1);
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  std::lock_guard lock(streams_mutex);
  return give(stream, &streams.emplace_back());
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return give(least, 0), give(most, -1); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Stream::of(stream).wait_for(Stream::of(stream).end());
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  refuse_during_capture(__func__);
  return Stream::of(stream).has_reached(Stream::of(stream).end()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new Event); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return give(event, new Event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete (Event*)event, cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t, cudaEvent_t) { return give(time, 0); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  Stream& stream = Stream::of(handle);
  return give((Event*)event, (Event{&stream, stream.end(), stream.capture}));
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  refuse_during_capture(__func__);
  Event event = *(Event*)handle;
  return !event.stream || event.stream->has_reached(event.position) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  if (Event event = *(Event*)handle; event.stream) event.stream->wait_for(event.position);
  return cudaSuccess;
}

// A stream that waits for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = *(Event*)handle;
  if (event.capture && event.capture == open_capture) return give(&Stream::of(stream).capture, event.capture);
  return on(stream, [event]() mutable { cudaEventSynchronize((cudaEvent_t)&event); });
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return give(&Stream::of(stream).capture, open_capture = new Graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  for (Stream* each : all_streams()) each->capture = nullptr;
  return give(graph, open_capture.exchange(nullptr));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, Stream::of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* nodes) {
  Graph* capture = Stream::of(stream).capture;
  return give(id, capture), give(graph, capture), give(nodes, 0), cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (Task& each : *(Graph*)graph) on(stream, each);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, capture_mode), cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) { return give(made, graph); }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { return give(count, ((Graph*)graph)->size()); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* data, cudaHostFn_t, unsigned, unsigned) { return give(made, data); }
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }

// cuBLAS, and the loading of kernels

int cublasCreate_v2(void** handle) { return give(handle, new char); }
int cublasGetMathMode(void*, int* mode) { return give(mode, 0); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { return give(found, 1); }

#define DOES_NOTHING(name) int name() { return 0; }
DOES_NOTHING(__cudaRegisterFatBinary) DOES_NOTHING(__cudaRegisterFatBinaryEnd) DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterVar) DOES_NOTHING(cublasDestroy_v2) DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetStream_v2) DOES_NOTHING(cublasSetWorkspace_v2) DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasGemmEx) DOES_NOTHING(cublasLtCreate) DOES_NOTHING(cublasLtMatmul)
}
