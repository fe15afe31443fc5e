/* Loading the cubin into each context that needs it, and launching. */

typedef struct {
    const char *symbol;
    int threads, shared_bytes, resident, cluster, dependent, cooperative;
} td_kernel;

/* What is kept for one context. It is never freed, because a captured graph may still use it. */
typedef struct td_context {
    struct td_context *next;
    unsigned long long id; /* A context's handle can be used again after it is destroyed, but not its id. */
    int sm_count;
    CUfunction functions[TD_KERNELS + 1];
    CUmemoryPool pool;
    CUdeviceptr placeholder; /* A real address for the tensor map of an array without elements. */
} td_context;

static _Atomic(td_context *) td_contexts;
static atomic_flag td_loading = ATOMIC_FLAG_INIT;

/* One call. Once `status` holds a failure, later steps do nothing. */
typedef struct {
    CUresult status;
    CUstream stream;
    const td_kernel *kernels;
    td_context *context;
    bool pushed;
    bool is_first_phase; /* Phases may load before they wait, so the first must not overlap what came before it. */
} td_call;

static inline CUresult td_make_pool(td_context *context, CUdevice device) {
    CUmemPoolProps properties;
    memset(&properties, 0, sizeof properties);
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device;
    TD_TRY(TD_DRIVER(cuMemPoolCreate, &context->pool, &properties));
    /* A pool keeps nothing by default, so every call would map new pages. */
    cuuint64_t kept = TD_POOL_KEPT_BYTES;
    return TD_DRIVER(cuMemPoolSetAttribute, context->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
}

static inline CUresult td_prepare(td_context *context, CUmodule module, const td_kernel *kernels, bool pooled) {
    CUdevice device;
    TD_TRY(TD_DRIVER(cuCtxGetDevice, &device));
    TD_TRY(TD_DRIVER(cuDeviceGetAttribute, &context->sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    for (CUfunction *function = context->functions; kernels->symbol; function++, kernels++) {
        TD_TRY(TD_DRIVER(cuModuleGetFunction, function, module, kernels->symbol));
        TD_TRY(TD_DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         kernels->shared_bytes));
        if (kernels->cluster > 8)
            TD_TRY(TD_DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    }
    TD_TRY(TD_DRIVER(cuMemAlloc, &context->placeholder, 256));
    return pooled ? td_make_pool(context, device) : CUDA_SUCCESS;
}

static inline CUresult td_load(td_call *call, unsigned long long id, const void *cubin, bool pooled) {
    td_context *context = calloc(1, sizeof *context);
    if (!context) return td_driver("calloc", CUDA_ERROR_OUT_OF_MEMORY);
    /* Allocating would otherwise break a graph capture in progress. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUmodule module = NULL;
    CUresult status = TD_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
    if (status == CUDA_SUCCESS) {
        status = TD_DRIVER(cuModuleLoadData, &module, cubin);
        if (status == CUDA_SUCCESS && (status = td_prepare(context, module, call->kernels, pooled)) != CUDA_SUCCESS) {
            if (context->pool) cuMemPoolDestroy(context->pool);
            if (context->placeholder) cuMemFree(context->placeholder);
            cuModuleUnload(module);
        }
        cuThreadExchangeStreamCaptureMode(&mode);
    }
    if (status != CUDA_SUCCESS) {
        free(context);
        return status;
    }
    context->id = id;
    context->next = atomic_load(&td_contexts);
    atomic_store(&td_contexts, context);
    call->context = context;
    return CUDA_SUCCESS;
}

static inline td_context *td_find(unsigned long long id) {
    td_context *context = atomic_load(&td_contexts);
    while (context && context->id != id) context = context->next;
    return context;
}

static inline CUresult td_enter(td_call *call, const void *cubin, bool pooled) {
    CUcontext wanted, current;
    unsigned long long id;
    TD_TRY(TD_DRIVER(cuStreamGetCtx, call->stream, &wanted));
    TD_TRY(TD_DRIVER(cuCtxGetCurrent, &current));
    if (current != wanted) {
        TD_TRY(TD_DRIVER(cuCtxPushCurrent, wanted));
        call->pushed = true;
    }
    TD_TRY(TD_DRIVER(cuCtxGetId, wanted, &id));
    if ((call->context = td_find(id))) return CUDA_SUCCESS;
    /* Only a context's first calls come here, and standard C has no mutex that needs no setting up. */
    while (atomic_flag_test_and_set(&td_loading))
        if ((call->context = td_find(id))) return CUDA_SUCCESS;
    const CUresult status = (call->context = td_find(id)) ? CUDA_SUCCESS : td_load(call, id, cubin, pooled);
    atomic_flag_clear(&td_loading);
    return status;
}

static inline td_call td_begin(CUstream stream, const void *cubin, const td_kernel *kernels, bool pooled) {
    td_call call = {CUDA_SUCCESS, stream, kernels, NULL, false, false};
    call.status = td_enter(&call, cubin, pooled);
    return call;
}

static inline CUresult td_end(td_call *call) {
    CUcontext popped;
    if (call->pushed) cuCtxPopCurrent(&popped);
    return call->status;
}

/* A workspace belongs to one call, so streams and replays of a graph never share one. */
static inline CUdeviceptr td_allocate(td_call *call, const int64_t *sizes, int rank, int element_bytes, bool zero) {
    if (call->status != CUDA_SUCCESS) return 0;
    const size_t bytes = (size_t)td_product(sizes, rank, element_bytes);
    CUdeviceptr address = 0;
    const CUmemoryPool pool = call->context->pool;
    if (bytes > (size_t)TD_MAX_BYTES)
        call->status = td_refuse("the kernel's scratch memory is larger than any memory");
    else
        call->status = TD_DRIVER(cuMemAllocFromPoolAsync, &address, bytes ? bytes : 1, pool, call->stream);
    if (call->status != CUDA_SUCCESS) return 0;
    if (zero && bytes) call->status = TD_DRIVER(cuMemsetD8Async, address, 0, bytes, call->stream);
    return address;
}

static inline void td_release(td_call *call, CUdeviceptr address) {
    const CUresult status = address ? TD_DRIVER(cuMemFreeAsync, address, call->stream) : CUDA_SUCCESS;
    if (call->status == CUDA_SUCCESS) call->status = status;
}

/* Any number of blocks covers the whole grid, as long as it makes whole clusters. */
static inline unsigned td_blocks(const td_call *call, int number, const int64_t *grid, int rank) {
    if (call->status != CUDA_SUCCESS) return 0;
    const td_kernel *kernel = &call->kernels[number];
    const int64_t most = kernel->resident ? (int64_t)kernel->resident * call->context->sm_count : INT32_MAX;
    const int64_t limit = most < kernel->cluster ? kernel->cluster : most - most % kernel->cluster;
    const int64_t iterations = td_product(grid, rank, 1);
    return (unsigned)(iterations < limit ? iterations : limit);
}

static inline uint64_t td_trips(int64_t start, int64_t stop, int64_t step) {
    if (step > 0 && start < stop) return ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    return step < 0 && start > stop ? ((uint64_t)start - (uint64_t)stop - 1) / (0 - (uint64_t)step) + 1 : 0;
}

typedef struct {
    int axis, box, step;
} td_side;

/* `sides` and `extents` go innermost first. TMA cannot encode an empty array, so an extent is at least 1. With `offset`,
 * two more dimensions let the kernel add any multiple of 16 bytes to the address. A view of `x` comes with its own strides,
 * in bytes. With `corners`, the lower and then the upper, it is an im2col map, whose box is its channels and pixels. */
static inline void td_map(td_call *call, CUtensorMap *map, const td_array *x, CUtensorMapDataType element,
                          CUtensorMapSwizzle swizzle, const td_side *sides, const int64_t *extents, int rank,
                          int offset, const int64_t *view_strides, int is_view, const int64_t *corners,
                          int corner_count) {
    if (call->status != CUDA_SUCCESS) return;
    cuuint64_t sizes[5], strides[6] = {(cuuint64_t)x->element_bytes};
    cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
    for (int at = 0; at < rank; at++) {
        const int axis = sides[at].axis;
        sizes[at] = extents[at] < 1 ? 1 : (cuuint64_t)extents[at];
        box[at] = (cuuint32_t)sides[at].box;
        steps[at] = (cuuint32_t)sides[at].step;
        if (at == 0) continue;
        if (is_view) {
            strides[at] = (cuuint64_t)view_strides[at - 1];
        } else if (x->shape[axis] > 1) {
            strides[at] = (cuuint64_t)(x->strides[axis] * x->element_bytes);
        } else if (offset) {
            strides[at] = 16;
        } else {
            /* No step is ever taken along this axis, but the driver checks its stride like any other. */
            const int64_t inner = (int64_t)sizes[at - 1], packed = td_product(&inner, 1, (int64_t)strides[at - 1]);
            const int64_t most = TD_MAX_MAP_STRIDE - 16;
            strides[at] = (cuuint64_t)(packed < most ? (packed + 15) / 16 * 16 : most);
        }
    }
    for (int digit = 0; digit < 2 * offset; digit++, rank++) {
        sizes[rank] = 1 << 30;
        box[rank] = 1;
        strides[rank] = (cuuint64_t)16 << 30 * digit;
    }
    const CUdeviceptr address = td_is_empty(x) ? call->context->placeholder : x->data;
    void *const start = (void *)(uintptr_t)address;
    if (corner_count) {
        int ends[6];
        for (int at = 0; at < corner_count; at++) ends[at] = (int)corners[at];
        call->status = TD_DRIVER(cuTensorMapEncodeIm2col, map, element, (cuuint32_t)rank, start, sizes, strides + 1, ends,
                                 ends + rank - 2, box[0], box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    } else {
        call->status = TD_DRIVER(cuTensorMapEncodeTiled, map, element, (cuuint32_t)rank, start, sizes, strides + 1, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    }
    /* On Blackwell the driver may promise the TMA unit more memory from the map's start than there is. */
    int64_t reach = 0;
    if (!td_is_empty(x)) {
        reach = x->element_bytes;
        for (int axis = 0; axis < x->rank; axis++) reach += (x->shape[axis] - 1) * x->strides[axis] * x->element_bytes;
    }
    if (TD_MISJUDGES_MAPS && (offset || reach < TD_BACKED_BYTES)) map->opaque[1] &= ~TD_BACKED_FLAG;
}

/* The driver copies as many bytes as a parameter has, so a little-endian 64-bit word serves every scalar. */
static inline void td_start(td_call *call, int number, unsigned blocks, void **parameters) {
    if (call->status != CUDA_SUCCESS) return;
    const td_kernel *kernel = &call->kernels[number];
    CUlaunchAttribute attribute;
    memset(&attribute, 0, sizeof attribute);
    if (kernel->cooperative) {
        attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        attribute.value.cooperative = 1;
    } else {
        attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
    }
    const bool is_used = kernel->cooperative || (kernel->dependent && !call->is_first_phase);
    CUlaunchConfig config = {
        .gridDimX = blocks, .gridDimY = 1, .gridDimZ = 1,
        .blockDimX = (unsigned)kernel->threads, .blockDimY = 1, .blockDimZ = 1,
        .sharedMemBytes = (unsigned)kernel->shared_bytes, .hStream = call->stream,
        .attrs = is_used ? &attribute : NULL, .numAttrs = is_used,
    };
    call->is_first_phase = false;
    /* Any number of blocks will do, so a context that has only some of the SMs gets fewer. */
    const CUfunction function = call->context->functions[number];
    CUresult status;
    while ((status = cuLaunchKernelEx(&config, function, parameters, NULL)) == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE &&
           config.gridDimX > 1)
        config.gridDimX /= 2;
    call->status = td_driver("cuLaunchKernelEx", status);
}
