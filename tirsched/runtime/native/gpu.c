// The host runtime of a GPU kernel, in the process that built it and in an exported library.
//
// The driver is opened when the kernel is first called, so the library loads anywhere. A call is
// bracketed by tirsched_begin and tirsched_end. After a failure the steps between them do nothing,
// and tirsched_end raises.
//
// "driver.h" binds this file to one vendor, and "kernels.h" to one program.
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

// From tvm-ffi, which whoever calls us has loaded.
void *TVMFFIEnvGetStream(int32_t device_type, int32_t device);
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

typedef struct {
  const char *name;
  unsigned dynamic_shared_bytes;
} Kernel;

#include "kernels.h"  // kernels[], KERNEL_COUNT, most_extents[], MOST_THREADS, ARCH and IMAGE_FILE

__asm__(".pushsection .rodata\n.balign 64\ntirsched_image:\n.incbin \"" IMAGE_FILE
        "\"\n.byte 0\n.popsection");
extern const char tirsched_image[] __attribute__((visibility("hidden")));

enum { MOST_DEVICES = 64 };

typedef struct {
  atomic_int is_ready;
  void *context;
  void *functions[KERNEL_COUNT + 1];
} Device;

static Device devices[MOST_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local struct {
  Device *device;  // set while its context is current
  void *stream;
  const char *error_kind;
  char error[400];
} call;

static void fail(const char *kind, const char *format, ...) {
  if (call.error_kind) return;
  call.error_kind = kind;
  va_list args;
  va_start(args, format);
  vsnprintf(call.error, sizeof call.error, format, args);
  va_end(args);
}

static int failed(int status, const char *doing);

// The table `driver`, DEVICE_TYPE, OUT_OF_MEMORY, and the functions open_driver, error_text,
// current_device, enter_device, leave_device and load_kernels.
#include "driver.h"

static int failed(int status, const char *doing) {
  if (status)
    fail(status == OUT_OF_MEMORY ? "MemoryError" : "RuntimeError", "%s failed: %s", doing,
         error_text(status));
  return status;
}

// `index` is the device that holds the arguments, or -1 for the current one.
int tirsched_begin(int index) {
  static atomic_int is_open;
  call.error_kind = NULL;
  call.device = NULL;
  if (!is_open) {
    pthread_mutex_lock(&loading);
    if (!is_open) is_open = open_driver();
    pthread_mutex_unlock(&loading);
    if (!is_open) return 0;
  }
  if (index < 0) index = current_device();
  if (index >= MOST_DEVICES) {
    fail("ValueError", "the device's index must be below %d", MOST_DEVICES);
    return 0;
  }
  Device *device = &devices[index];
  int is_first = !device->is_ready;
  if (is_first) pthread_mutex_lock(&loading);
  if (enter_device(device, index)) {
    call.device = device;
    if (!device->is_ready) device->is_ready = load_kernels(device, index);
  }
  if (is_first) pthread_mutex_unlock(&loading);
  call.stream = TVMFFIEnvGetStream(DEVICE_TYPE, index);
  return 0;
}

int tirsched_end(void) {
  if (call.device) leave_device();
  if (!call.error_kind) return 0;
  TVMFFIErrorSetRaisedFromCStr(call.error_kind, call.error);
  return -1;
}

// Ordered on the stream, so it needs no synchronisation and can be captured in a graph.
void *tirsched_allocate(int64_t bytes) {
  void *memory = NULL;
  if (call.error_kind || !bytes) return NULL;
  return failed(driver.allocate(&memory, bytes, call.stream), "allocating GPU memory") ? NULL
                                                                                       : memory;
}

int tirsched_release(void *memory) {
  return memory && failed(driver.release(memory, call.stream), "freeing GPU memory");
}

// The address of an argument on the device: its own, or that of a copy.
void *tirsched_acquire(void *data, int64_t bytes, int is_on_host) {
  if (!is_on_host) return data;
  void *copy = tirsched_allocate(bytes);
  if (copy) failed(driver.upload(copy, data, bytes, call.stream), "copying to the GPU");
  return copy;
}

static void download(void *data, void *copy, int64_t bytes) {
  if (call.error_kind || failed(driver.synchronize(call.stream), "running the kernel")) return;
  if (bytes && !failed(driver.download(data, copy, bytes, call.stream), "copying from the GPU"))
    failed(driver.synchronize(call.stream), "copying from the GPU");
}

int tirsched_return(void *data, void *copy, int64_t bytes, int is_on_host, int is_written) {
  if (!is_on_host) return 0;
  download(data, copy, is_written ? bytes : 0);
  return tirsched_release(copy);
}

// A cell that decides which kernels are launched, or how.
uint64_t tirsched_peek(void *cell, int bytes) {
  uint64_t bits = 0;
  download(&bits, cell, bytes);
  return bits;
}

// `extents` holds the grid's x, y and z, and then the thread block's.
int tirsched_launch(int kernel, const int64_t *extents, void **args) {
  static const char *axes[] = {"blockIdx.x",  "blockIdx.y",  "blockIdx.z",
                               "threadIdx.x", "threadIdx.y", "threadIdx.z"};
  for (int i = 0; i < 6; i++)
    if (extents[i] < 1) return 0;
  for (int i = 0; i < 6; i++)
    if (extents[i] > most_extents[i])
      fail("ValueError", "these sizes make %s %lld long, and the limit is %lld", axes[i],
           (long long)extents[i], (long long)most_extents[i]);
  if (call.error_kind) return 0;
  if (extents[3] * extents[4] * extents[5] > MOST_THREADS) {
    fail("ValueError", "these sizes need more than %d threads in a block", MOST_THREADS);
    return 0;
  }
  return failed(driver.launch(call.device->functions[kernel], extents[0], extents[1], extents[2],
                              extents[3], extents[4], extents[5],
                              kernels[kernel].dynamic_shared_bytes, call.stream, args, NULL),
                "launching the kernel");
}
