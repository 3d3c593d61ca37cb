// Stand-ins for NVIDIA's driver, cuBLASLt, NCCL and NVRTC. They pose as a machine with eight H100s, compute nothing, and
// write each call as a line of JSON to $STAND_IN_FOLDER/calls.jsonl. Everything that is read from a device is zero.
//
// One library is installed under each of the real ones' names. With STAND_IN_HANG set, no NCCL call ever finishes, and
// ncclCommAbort wakes those who wait for it and then hangs too.

#include <cuda.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DEVICES = 8, MOST_PARAMETERS = 64 };

struct CUctx_st { int device; };
struct CUstream_st { long id; int device; };
struct CUevent_st { long id; int device; atomic_long syncs_at_record; };
struct CUfunc_st { char name[200]; int parameters; char kinds[MOST_PARAMETERS]; };

static struct CUctx_st contexts[DEVICES] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
static __thread CUcontext current;
static atomic_long next_id = 1;
// How often the host has waited for each device. A device makes progress only then, which is the slowest that it may be.
static atomic_long syncs[DEVICES];
static atomic_int nccl_was_called[DEVICES], nccl_was_aborted[DEVICES];

static FILE *open_in_folder(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), name);
  return fopen(path, "w");
}

// `format` gives the fields of a JSON object, with ' for ".
static void record(const char *format, ...) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static FILE *file;
  char line[8192];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  for (char *quote = line; (quote = strchr(quote, '\''));) *quote = '"';
  pthread_mutex_lock(&lock);
  if (!file) file = open_in_folder("calls.jsonl");
  fprintf(file, "{%s}\n", line);
  fflush(file);
  pthread_mutex_unlock(&lock);
}

static int is_stuck(int device) {
  return getenv("STAND_IN_HANG") && nccl_was_called[device];
}

static void wait_for(int device) {
  while (is_stuck(device) && !nccl_was_aborted[device]) usleep(1000);
  syncs[device]++;
}

#define NEEDS_CONTEXT if (!current) return CUDA_ERROR_INVALID_CONTEXT

// The driver: devices and contexts.

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuGetErrorName(CUresult error, const char **name) { *name = "a stand-in's error"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
// The real NVRTC asks for this, to reach the driver's cache of kernels.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int len, CUdevice device) { snprintf(name, len, "Stand-in for an H100"); return 0; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { memset(uuid, device + 1, sizeof *uuid); return 0; }
CUresult cuDeviceGetPCIBusId(char *id, int len, CUdevice device) { snprintf(id, len, "0000:0%d:00.0", device); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = 80ull << 30; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = &contexts[device]; return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; return 0; }
CUresult cuCtxSynchronize(void) { NEEDS_CONTEXT; wait_for(current->device); return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 << 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: *value = 64; break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *value = INT32_MAX; break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: *value = 65535; break;
    default: *value = 0;
  }
  return 0;
}

// The driver: memory. Device memory is address space that cannot be touched, and is never handed out twice.

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  NEEDS_CONTEXT;
  *address = (CUdeviceptr)mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  record("'call':'allocate','device':%d,'address':%llu,'bytes':%zu", current->device, *address, bytes);
  return 0;
}

CUresult cuMemFree(CUdeviceptr address) { record("'call':'free','address':%llu", address); return 0; }
CUresult cuMemAllocHost(void **pointer, size_t bytes) { return posix_memalign(pointer, 4096, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : 0; }
CUresult cuMemFreeHost(void *pointer) { free(pointer); return 0; }

static CUresult copy(CUdeviceptr from, CUdeviceptr to, size_t bytes, CUstream stream) {
  record("'call':'copy','stream':%ld,'from':%llu,'to':%llu,'bytes':%zu", stream->id, from, to, bytes);
  return 0;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) { return copy(0, to, bytes, stream); }
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return copy(from, to, bytes, stream); }

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  memset(to, 0, bytes);
  return copy(from, 0, bytes, stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream) {
  size_t last_row = rows->Height - 1;
  if (rows->dstMemoryType == CU_MEMORYTYPE_DEVICE)
    return copy(0, rows->dstDevice, last_row * rows->dstPitch + rows->WidthInBytes, stream);
  memset(rows->dstHost, 0, last_row * rows->dstPitch + rows->WidthInBytes);
  return copy(rows->srcDevice, 0, last_row * rows->srcPitch + rows->WidthInBytes, stream);
}

// The driver: streams and events.

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  NEEDS_CONTEXT;
  *stream = malloc(sizeof **stream);
  **stream = (struct CUstream_st){next_id++, current->device};
  record("'call':'create_stream','stream':%ld,'device':%d", (*stream)->id, current->device);
  return 0;
}

CUresult cuStreamDestroy(CUstream stream) { return 0; }

CUresult cuStreamSynchronize(CUstream stream) {
  wait_for(stream->device);
  record("'call':'host_waits_for_stream','stream':%ld", stream->id);
  return 0;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  record("'call':'stream_waits','stream':%ld,'event':%ld", stream->id, event->id);
  return 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  NEEDS_CONTEXT;
  *event = malloc(sizeof **event);
  **event = (struct CUevent_st){next_id++, current->device, 0};
  return 0;
}

CUresult cuEventDestroy(CUevent event) { free(event); return 0; }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) { *milliseconds = 0; return 0; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
  event->syncs_at_record = syncs[event->device];
  record("'call':'record','stream':%ld,'event':%ld", stream->id, event->id);
  return 0;
}

CUresult cuEventSynchronize(CUevent event) {
  wait_for(event->device);
  record("'call':'host_waits_for_event','event':%ld", event->id);
  return 0;
}

CUresult cuEventQuery(CUevent event) {
  if (is_stuck(event->device) || syncs[event->device] == event->syncs_at_record) return CUDA_ERROR_NOT_READY;
  record("'call':'host_waits_for_event','event':%ld", event->id);
  return 0;
}

// The driver: kernels. A module is its PTX, which is also saved as NUMBER.ptx.

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
  char name[32];
  snprintf(name, sizeof name, "%ld.ptx", next_id++);
  FILE *file = open_in_folder(name);
  fputs(ptx, file);
  fclose(file);
  *module = (CUmodule)strdup(ptx);
  return 0;
}

// Each parameter is of the kind `w` for a pointer, `r` for one that is known to be only read, or `-` for a scalar.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  const char *at = strstr((const char *)module, ".entry"), *end = strchr(at, ')');
  *function = calloc(1, sizeof **function);
  snprintf((*function)->name, sizeof (*function)->name, "%s", name);
  while ((at = strstr(at + 1, ".param ")) && at < end) {
    char kind = !strncmp(at, ".param .u64 const", 17) ? 'r' : !strncmp(at, ".param .u64", 11) ? 'w' : '-';
    (*function)->kinds[(*function)->parameters++] = kind;
  }
  return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return 0; }

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                        unsigned depth, unsigned shared_bytes, CUstream stream, void **parameters, void **extra) {
  NEEDS_CONTEXT;
  if (!x || !y || !z || y > 65535 || z > 65535 || width * height * depth > 1024 || shared_bytes > 227 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  char pointers[4096] = "", *end = pointers;
  for (int at = 0; at < function->parameters; at++)
    if (function->kinds[at] != '-')
      end += sprintf(end, "%s[%llu,%s]", end == pointers ? "" : ",", *(CUdeviceptr *)parameters[at],
                     function->kinds[at] == 'w' ? "true" : "false");
  record("'call':'launch','stream':%ld,'kernel':'%s','pointers':[%s]", stream->id, function->name, pointers);
  return 0;
}

// NVRTC, for tests that need no real compiler: the PTX of a program is only the list of its kernel's parameters.

int nvrtcCreateProgram(char **program, const char *source) {
  const char *at = strchr(strstr(strstr(source, "__global__"), "__launch_bounds__"), ')');
  at = strchr(at, '(');
  char *end = *program = malloc(MOST_PARAMETERS * 32);
  end += sprintf(end, ".entry kernel(\n");
  while (*at != ')') {
    at += 1 + strspn(at + 1, " \t\n");
    size_t len = strcspn(at, ",)");
    const char *star = memchr(at, '*', len), *constant = strstr(at, "const");
    end += sprintf(end, ".param %s\n", !star ? ".b8" : constant && constant < star ? ".u64 const" : ".u64");
    at += len;
  }
  strcpy(end, ")\n");
  return 0;
}

int nvrtcCompileProgram(char *program) { return 0; }
int nvrtcGetPTXSize(char *program, size_t *size) { *size = strlen(program) + 1; return 0; }
int nvrtcGetPTX(char *program, char *ptx) { strcpy(ptx, program); return 0; }

// cuBLASLt. The numbers of attributes and types are those of cublasLt.h and library_types.h.

typedef struct { int type; uint64_t rows, columns; int64_t leading; } Layout;
typedef struct { int compute_type; int32_t transposes[2]; } Operation;
typedef struct { uint64_t workspace; uint32_t reduction_schemes; } Preference;
typedef struct { Preference preference; uint64_t unused[6]; size_t workspace; int state; float waves; int reserved[4]; } Heuristic;
enum { INVALID_VALUE = 7 };

static int set(void *field, size_t field_size, const void *value, size_t size) {
  if (size != field_size) return INVALID_VALUE;
  memcpy(field, value, size);
  return 0;
}

int cublasLtCreate(CUcontext *handle) { *handle = current; return current ? 0 : INVALID_VALUE; }
int cublasLtMatmulPreferenceDestroy(Preference *preference) { free(preference); return 0; }

int cublasLtMatmulPreferenceCreate(Preference **preference) {
  *preference = malloc(sizeof **preference);
  **preference = (Preference){0, 7};
  return 0;
}

int cublasLtMatmulPreferenceSetAttribute(Preference *preference, int attribute, const void *value, size_t size) {
  if (attribute == 1) return set(&preference->workspace, 8, value, size);
  return attribute == 3 ? set(&preference->reduction_schemes, 4, value, size) : INVALID_VALUE;
}

int cublasLtMatrixLayoutCreate(Layout **layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
  *layout = malloc(sizeof **layout);
  **layout = (Layout){type, rows, columns, leading};
  return 0;
}

int cublasLtMatmulDescCreate(Operation **operation, int compute_type, int scale_type) {
  *operation = calloc(1, sizeof **operation);
  (*operation)->compute_type = compute_type;
  return 0;
}

int cublasLtMatmulDescSetAttribute(Operation *operation, int attribute, const void *value, size_t size) {
  return attribute == 3 || attribute == 4 ? set(&operation->transposes[attribute - 3], 4, value, size) : INVALID_VALUE;
}

// The algorithm that this finds is the preference that it was asked with.
int cublasLtMatmulAlgoGetHeuristic(CUcontext handle, Operation *operation, Layout *a, Layout *b, Layout *c, Layout *d,
                                   Preference *preference, int wanted, Heuristic *results, int *found) {
  *results = (Heuristic){.preference = *preference, .workspace = preference->workspace};
  *found = 1;
  return 0;
}

static const char *matrix(char *text, const void *address, Layout *layout, int transposed) {
  sprintf(text, "{'address':%zu,'dtype':%d,'rows':%lu,'columns':%lu,'leading':%ld,'transposed':%s}", (size_t)address,
          layout->type, layout->rows, layout->columns, layout->leading, transposed ? "true" : "false");
  return text;
}

int cublasLtMatmul(CUcontext handle, Operation *operation, const float *alpha, const void *a, Layout *a_layout,
                   const void *b, Layout *b_layout, const float *beta, const void *c, Layout *c_layout, void *d,
                   Layout *d_layout, const Preference *algorithm, void *workspace, size_t workspace_bytes, CUstream stream) {
  if (handle != current || stream->device != current->device || workspace_bytes < algorithm->workspace) return INVALID_VALUE;
  char texts[4][200];
  record("'call':'matmul','stream':%ld,'a':%s,'b':%s,'c':%s,'d':%s,'alpha':%f,'beta':%f,'compute_type':%d,"
         "'reduction_schemes':%u,'workspace':[%zu,%zu]",
         stream->id, matrix(texts[0], a, a_layout, operation->transposes[0]),
         matrix(texts[1], b, b_layout, operation->transposes[1]), matrix(texts[2], c, c_layout, 0),
         matrix(texts[3], d, d_layout, 0), *alpha, *beta, operation->compute_type, algorithm->reduction_schemes,
         (size_t)workspace, workspace_bytes);
  return 0;
}

// NCCL. The numbers of types and operations are those of nccl.h.

typedef struct { long id; char unused[120]; } UniqueId;
typedef struct { long id; int rank, ranks, device; } Comm;
enum { INVALID_USAGE = 5 };
static __thread int open_groups;
static __thread long groups_started;

const char *ncclGetErrorString(int error) { return "the stand-in refused a call"; }
int ncclGetUniqueId(UniqueId *id) { *id = (UniqueId){next_id++}; return 0; }
int ncclGroupStart(void) { groups_started += !open_groups++; return 0; }
int ncclGroupEnd(void) { return open_groups-- ? 0 : INVALID_USAGE; }
int ncclCommGetAsyncError(Comm *comm, int *error) { *error = 0; return 0; }

int ncclCommInitRank(Comm **comm, int ranks, UniqueId id, int rank) {
  if (!current || rank >= ranks) return INVALID_USAGE;
  *comm = malloc(sizeof **comm);
  **comm = (Comm){id.id, rank, ranks, current->device};
  record("'call':'connect','comm':%ld", id.id);
  return 0;
}

int ncclCommAbort(Comm *comm) {
  record("'call':'abort','comm':%ld", comm->id);
  nccl_was_aborted[comm->device] = 1;
  while (getenv("STAND_IN_HANG")) pause();
  return 0;
}

static int nccl(const char *operation, const void *input, void *output, size_t count, int type, int reduction, int peer,
                Comm *comm, CUstream stream) {
  int value_bytes = type == 7 ? 4 : type == 9 ? 2 : 0;
  if (!value_bytes || reduction != 0 || peer >= comm->ranks || stream->device != comm->device) return INVALID_USAGE;
  nccl_was_called[comm->device] = 1;
  record("'call':'nccl','stream':%ld,'operation':'%s','comm':%ld,'rank':%d,'ranks':%d,'peer':%d,'input':%zu,'output':%zu,"
         "'count':%zu,'value_bytes':%d,'group':%ld",
         stream->id, operation, comm->id, comm->rank, comm->ranks, peer, (size_t)input, (size_t)output, count, value_bytes,
         open_groups ? groups_started : 0);
  return 0;
}

int ncclAllReduce(const void *input, void *output, size_t count, int type, int reduction, Comm *comm, CUstream stream) {
  return nccl("all_reduce", input, output, count, type, reduction, 0, comm, stream);
}

int ncclReduceScatter(const void *input, void *output, size_t count, int type, int reduction, Comm *comm, CUstream stream) {
  return nccl("reduce_scatter", input, output, count, type, reduction, 0, comm, stream);
}

int ncclAllGather(const void *input, void *output, size_t count, int type, Comm *comm, CUstream stream) {
  return nccl("all_gather", input, output, count, type, 0, 0, comm, stream);
}

int ncclSend(const void *input, size_t count, int type, int peer, Comm *comm, CUstream stream) {
  return nccl("send", input, NULL, count, type, 0, peer, comm, stream);
}

int ncclRecv(void *output, size_t count, int type, int peer, Comm *comm, CUstream stream) {
  return nccl("receive", NULL, output, count, type, 0, peer, comm, stream);
}
