// A strict stand-in for NVIDIA's driver, under the real cuda-bindings and pycuda.
//
// It refuses a wrong context, pointer, size or stream. Queued work runs only when its stream is
// synchronised, so a missing wait or a buffer reused too early gives wrong results.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace {
enum { OK = 0, VALUE = 1, MEMORY = 2, UNINITIALISED = 3, NO_DEVICE = 100, DEVICE = 101,
       CONTEXT = 201, HANDLE = 400, STATE = 401, CAPTURING = 900, SPOILED = 901 };

struct Context { int device, retains; };
using Work = std::vector<std::function<void()>>;
struct Block { size_t size; Context* owner; char* data; };
struct Stream { Context* owner; Work queued, recorded; bool capturing, spoiled; };
using Blocks = std::map<size_t, Block>;

const int DEVICES = 2;
Context contexts[DEVICES] = {{0, 0}, {1, 0}};
thread_local std::vector<Context*> stack;
std::recursive_mutex mutex;
Blocks device_blocks, pinned_blocks;
std::set<Stream*> streams;
std::set<Work*> graphs;
std::map<std::string, long> counters;
bool initialised;
size_t next_address = 1ull << 62;  // unmapped, so that touching it from the host crashes

Context* current() { return stack.empty() ? nullptr : stack.back(); }
int refuse(int status) { counters["refusals"]++; return status; }
bool usable(Stream* stream) { return streams.count(stream) && stream->owner == current(); }

char* find(Blocks& blocks, size_t address, size_t size) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  bool fits = address + size <= start + block.size && block.owner == current();
  return fits ? block.data + (address - start) : nullptr;
}

long busy_streams() {
  return std::count_if(streams.begin(), streams.end(), [](Stream* s) {
    return s->owner == current() && !s->queued.empty();
  });
}

int enqueue(Stream* stream, const Work& work) {
  if (!usable(stream)) return refuse(HANDLE);
  Work& list = stream->capturing ? stream->recorded : stream->queued;
  list.insert(list.end(), work.begin(), work.end());
  counters["busiest"] = std::max(counters["busiest"], busy_streams());
  return OK;
}

int copy(char* to, char* from, size_t size, Stream* stream) {
  if (!to || !from) return refuse(VALUE);
  return enqueue(stream, {[=] { memcpy(to, from, size); }});
}

int release(Blocks& blocks, size_t address) {
  auto found = blocks.find(address);
  if (found == blocks.end() || found->second.owner != current()) return refuse(VALUE);
  munmap(found->second.data, found->second.size);
  blocks.erase(found);
  return OK;
}

char* pages(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return static_cast<char*>(memset(data, 0xFF, size));  // NaN, if read before it is written
}
}  // namespace

#define LOCKED std::lock_guard<std::recursive_mutex> guard(mutex); counters[__func__]++
#define READY LOCKED; if (!initialised) return refuse(UNINITIALISED)
#define IN_CONTEXT READY; if (!current()) return refuse(CONTEXT)

extern "C" {
long standin_counter(const char* name) { LOCKED; return counters[name]; }
void standin_reset() { LOCKED; counters.clear(); }
long standin_live() {
  LOCKED;
  return device_blocks.size() + pinned_blocks.size() + streams.size() + graphs.size() +
         contexts[0].retains + contexts[1].retains + stack.size();
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return OK;
}
int cuGetErrorString(int, const char** text) { *text = "refused by the stand-in"; return OK; }
int cuGetErrorName(int, const char** text) { *text = "STANDIN_ERROR"; return OK; }
int cuInit(unsigned) { LOCKED; return getenv("STANDIN_NO_GPU") ? NO_DEVICE : (initialised = true, OK); }
static int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}
int cuDriverGetVersion(int* version) { *version = setting("STANDIN_CUDA", 13000); return OK; }
int cuDeviceGetCount(int* count) { READY; *count = DEVICES; return OK; }
int cuDeviceGet(int* device, int index) { READY; *device = index; return index < DEVICES ? OK : DEVICE; }
int cuDeviceGetName(char* name, int size, int device) {
  const char* chosen = getenv("STANDIN_GPU_NAME");
  snprintf(name, size, "%s %d", chosen ? chosen : "Stand-in", device);
  return OK;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16 ? setting("STANDIN_MULTIPROCESSORS", 16) : attribute == 75 ? 8 : 7;
  return attribute == 16 || attribute == 75 || attribute == 76 ? OK : VALUE;
}
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 8ull << 30; return OK; }

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  READY;
  *context = &contexts[device];
  contexts[device].retains++;
  return OK;
}
int cuDevicePrimaryCtxRelease_v2(int device) {
  READY;
  return contexts[device].retains ? (contexts[device].retains--, OK) : refuse(CONTEXT);
}
int cuCtxPushCurrent_v2(Context* context) {
  READY;
  return context && context->retains ? (stack.push_back(context), OK) : refuse(CONTEXT);
}
int cuCtxPopCurrent_v2(Context** context) {
  IN_CONTEXT;
  if (context) *context = current();
  stack.pop_back();
  return OK;
}
int cuCtxGetCurrent(Context** context) { *context = current(); return OK; }
int cuCtxGetDevice(int* device) { IN_CONTEXT; *device = current()->device; return OK; }

int cuMemAlloc_v2(size_t* address, size_t size) {
  IN_CONTEXT;
  if (size > 8ull << 30) return MEMORY;
  device_blocks[*address = next_address] = {size, current(), pages(size)};
  next_address += (size / 256 + 2) * 256;
  return OK;
}
int cuMemHostAlloc(char** address, size_t size, unsigned) {
  IN_CONTEXT;
  *address = pages(size);
  pinned_blocks[size_t(*address)] = {size, current(), *address};
  return OK;
}
int cuMemFree_v2(size_t address) { IN_CONTEXT; return release(device_blocks, address); }
int cuMemFreeHost(void* address) { IN_CONTEXT; return release(pinned_blocks, size_t(address)); }

int cuStreamCreate(Stream** stream, unsigned flags) {
  IN_CONTEXT;
  if (flags != 1) return refuse(VALUE);  // a blocking stream would wait on the application's work
  streams.insert(*stream = new Stream{current(), {}, {}, false, false});
  return OK;
}
int cuStreamDestroy_v2(Stream* stream) {
  IN_CONTEXT;
  if (!usable(stream) || !stream->queued.empty()) return refuse(HANDLE);
  streams.erase(stream);
  delete stream;
  return OK;
}
int cuStreamSynchronize(Stream* stream) {
  Work work;
  {
    IN_CONTEXT;
    if (!usable(stream)) return refuse(HANDLE);
    if (stream->capturing) return stream->spoiled = true, CAPTURING;
    work.swap(stream->queued);
  }
  for (auto& step : work) step();  // unlocked: a host function may wait for Python
  return OK;
}
int cuMemcpyHtoDAsync_v2(size_t to, void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(find(device_blocks, to, size), find(pinned_blocks, size_t(from), size), size, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, size_t from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(find(pinned_blocks, size_t(to), size), find(device_blocks, from, size), size, stream);
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  IN_CONTEXT;
  return enqueue(stream, {[=] { function(argument); }});
}

int cuStreamIsCapturing(Stream* stream, int* status) {
  IN_CONTEXT;
  return usable(stream) ? (*status = stream->capturing, OK) : refuse(HANDLE);
}
int cuStreamBeginCapture_v2(Stream* stream, int mode) {
  IN_CONTEXT;
  // The global mode would make CUDA calls fail in the application's other threads.
  if (!usable(stream) || stream->capturing || mode == 0) return refuse(STATE);
  stream->capturing = true;
  stream->spoiled = false;
  stream->recorded.clear();
  return OK;
}
int cuStreamEndCapture(Stream* stream, Work** graph) {
  IN_CONTEXT;
  if (!usable(stream) || !stream->capturing) return refuse(STATE);
  stream->capturing = false;
  if (stream->spoiled) return *graph = nullptr, SPOILED;
  graphs.insert(*graph = new Work(stream->recorded));
  return OK;
}
int cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) {
  IN_CONTEXT;
  return graphs.count(graph) ? (graphs.insert(*executable = new Work(*graph)), OK) : refuse(VALUE);
}
int cuGraphLaunch(Work* executable, Stream* stream) {
  IN_CONTEXT;
  return graphs.count(executable) ? enqueue(stream, *executable) : refuse(VALUE);
}
int cuGraphDestroy(Work* graph) { IN_CONTEXT; return graphs.erase(graph) ? (delete graph, OK) : refuse(VALUE); }
int cuGraphExecDestroy(Work* executable) { return cuGraphDestroy(executable); }
}
